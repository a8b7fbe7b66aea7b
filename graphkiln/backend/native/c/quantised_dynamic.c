// DynamicQuantizeLinear: one pass for the range, and one that rounds.
#include "quantised.h"
#include "tile.h"

#define PART_FLOATS (1 << 14)
#define MAX_PARTS 256
#define UNROLLED 4

typedef struct {
    const Quantise *quantise;
    int64_t parts;
    float *lows;
    float *highs;
} Work;

// Parts begin on a cache line of the output.
static int64_t start_of(const Work *work, int64_t part) {
    const int64_t count = work->quantise->count;
    const int64_t lines = divide_upwards(count, CACHE_LINE);
    return smaller(part_start(lines, work->parts, part) * CACHE_LINE, count);
}

// The range includes 0, and leaves NaN out.
static Error find_range(const void *shared, int64_t part) {
    const Work *const work = shared;
    const float *const x = work->quantise->x;
    const int64_t end = start_of(work, part + 1);
    f32v lows[UNROLLED] = {0};
    f32v highs[UNROLLED] = {0};
    int64_t at = start_of(work, part);
    for (; at + (UNROLLED * LANES) <= end; at += UNROLLED * LANES) {
#pragma unroll
        for (int64_t v = 0; v < UNROLLED; v++) {
            const f32v some = load_all(x + at + (v * LANES));
            lows[v] = below(some, lows[v]);
            highs[v] = above(some, highs[v]);
        }
    }
    f32v low = below(below(lows[0], lows[1]), below(lows[2], lows[3]));
    f32v high = above(above(highs[0], highs[1]), above(highs[2], highs[3]));
    for (; at < end; at += LANES) {
        const f32v some = load_part(x + at, first_lanes(end - at));
        low = below(some, low);
        high = above(some, high);
    }
    work->lows[part] = -greatest_of_lanes(-low)[0];
    work->highs[part] = greatest_of_lanes(high)[0];
    return NULL;
}

// A product with the reciprocal would round some values to the other side.
INLINE u8v rounded(f32v x, f32v scale, i32v zero) {
    return CONVERT(u8v, quantise_steps(x / scale, zero, 0, UINT8_MAX));
}

static Error round_part(const void *shared, int64_t part) {
    const Work *const work = shared;
    const float *const x = work->quantise->x;
    uint8_t *const y = work->quantise->y;
    const f32v scale = *work->quantise->scale;
    const i32v zero = *work->quantise->zero;
    const int64_t end = start_of(work, part + 1);
    int64_t at = start_of(work, part);
    for (; at + LANES <= end; at += LANES) {
        store(y, at, rounded(load_all(x + at), scale, zero), ALL_LANES);
    }
    if (at < end) {
        const lanes active = first_lanes(end - at);
        store(y, at, rounded(load(x, at, active), scale, zero), active);
    }
    return NULL;
}

Error run_quantise(Call *call, const Quantise *quantise) {
    float lows[MAX_PARTS];
    float highs[MAX_PARTS];
    const int64_t parts = smaller((quantise->count / PART_FLOATS) + 1, MAX_PARTS);
    const Work work = {quantise, parts, lows, highs};
    TRY(run_tasks(call, find_range, &work, parts));
    float low = 0;
    float high = 0;
    for (int64_t part = 0; part < parts; part++) {
        low = lows[part] < low ? lows[part] : low;
        high = highs[part] > high ? highs[part] : high;
    }
    const float scale = high == low ? 1 : (high - low) / UINT8_MAX;
    // Where a range is infinite or all but empty, ONNX Runtime makes the greatest byte of the NaN.
    const f32v zero = below((f32v)(-low / scale), UINT8_MAX);
    *quantise->scale = scale;
    *quantise->zero = (uint8_t)quantise_steps(zero, 0, 0, UINT8_MAX)[0];
    return run_tasks(call, round_part, &work, parts);
}
