// Depthwise convolution with the usual kernels. Each pixel of a row is loaded once for all the
// windows that it is in, and the padding is skipped, so a stored input is read where it is.
#include "filter.h"

#define MOST_TAPS 7
// A tile takes whole cache lines, as pixels that are a power of two apart evict each other's.
#define PLACES (PANEL_VECTORS == 1 ? STRETCH : STRETCH / 2)

// PLACES places, and `vectors` of the panel that starts at `channel`.
INLINE void filter_panel(const Stretch *stretch, int64_t channel, int vectors, int taps, int stride,
                         bool is_inside) {
    const lanes active = LANES == 16 ? first_lanes(stretch->channels - channel) : ALL_LANES;
    const int64_t step = stretch->band.pixel_stride;
    const int64_t first = stretch->first;
    const int64_t end = stretch->end;
    const float *weights = stretch->weights + (channel / PANEL * stretch->panel_stride) +
                           (vectors == PANEL_VECTORS ? 0 : channel % PANEL);
    f32v sums[PANEL_VECTORS * PLACES];
#pragma unroll
    for (int64_t i = 0; i < (int64_t)vectors * PLACES; i++) {
        sums[i] = load_all(stretch->bias + channel + (i / PLACES * LANES));
    }
    for (int64_t row = 0; row < stretch->rows; row++, weights += (int64_t)taps * PANEL) {
        int64_t offset = channel + (row * stretch->band.row_stride);
#pragma unroll
        for (int pixel = 0; pixel < ((PLACES - 1) * stride) + taps; pixel++) {
            if (!is_inside && ((pixel < taps - 1 && pixel < first) || pixel >= end)) {
                continue;
            }
#pragma unroll
            for (int64_t v = 0; v < vectors; v++) {
                const f32v x = load_part(stretch->band.at + offset + (v * LANES), active);
#pragma unroll
                for (int place = 0; place < PLACES; place++) {
                    const int64_t tap = pixel - (place * stride);
                    if (tap >= 0 && tap < taps) {
                        f32v *const sum = &sums[(v * PLACES) + place];
                        *sum =
                            multiply_add(x, load_all(weights + (tap * PANEL) + (v * LANES)), *sum);
                    }
                }
            }
            offset += step;
            PIN_POINTER(offset);
        }
    }
    clamp_all(sums, vectors * PLACES, &stretch->clamp);
    float *result = stretch->result + channel;
#pragma unroll
    for (int64_t place = 0; place < PLACES; place++, result += stretch->result_stride) {
        if (is_inside || place < stretch->count) {
#pragma unroll
            for (int64_t v = 0; v < vectors; v++) {
                store_all(result + (v * LANES), sums[(v * PLACES) + place]);
            }
        }
    }
}

INLINE void filter_places(const Stretch *stretch, int taps, int stride, bool is_inside) {
    int64_t channel = 0;
    for (; channel + PANEL - LANES < stretch->channels; channel += PANEL) {
        filter_panel(stretch, channel, PANEL_VECTORS, taps, stride, is_inside);
    }
    for (; PANEL_VECTORS > 1 && channel < stretch->channels; channel += LANES) {
        filter_panel(stretch, channel, 1, taps, stride, is_inside);
    }
}

INLINE void filter_stretch(Stretch stretch, int taps, int stride) {
    const int64_t pixels = (int64_t)PLACES * stride;
    for (; stretch.count > 0; stretch.count -= PLACES) {
        if (stretch.first == 0 && stretch.end >= pixels - stride + taps) {
            filter_places(&stretch, taps, stride, true);
        } else {
            filter_places(&stretch, taps, stride, false);
        }
        stretch.band.at += larger(pixels - stretch.first, 0) * stretch.band.pixel_stride;
        stretch.first = larger(stretch.first - pixels, 0);
        stretch.end -= pixels;
        stretch.result += PLACES * stretch.result_stride;
    }
}

#define FOR_EACH_KERNEL(each) each(3, 1) each(3, 2) each(5, 1) each(5, 2) each(7, 1)

#define STRETCH_FUNCTION(taps, stride)                                                             \
    static void filter_##taps##_by_##stride(const Stretch *stretch) {                              \
        filter_stretch(*stretch, taps, stride);                                                    \
    }
#define STRETCH_NAME(taps, stride) [taps][(stride) - 1] = filter_##taps##_by_##stride,

FOR_EACH_KERNEL(STRETCH_FUNCTION)

static const StretchFunction FUNCTIONS[MOST_TAPS + 1][2] = {FOR_EACH_KERNEL(STRETCH_NAME)};

StretchFunction stretch_function(const Job *job) {
    const Sweep *const across = &job->across;
    const bool fills_lanes = LANES == 16 || job->given->channels % LANES == 0;
    const bool is_usual = across->taps <= MOST_TAPS && across->stride <= 2 &&
                          across->before < across->taps &&
                          across->dilation * job->down.dilation == 1;
    return job->given->filter.combination == WEIGHTED_SUM && fills_lanes && is_usual
               ? FUNCTIONS[across->taps][across->stride - 1]
               : NULL;
}
