#include "filter.h"

typedef struct {
    Taps taps;
    const float *weights;
    const float *bias;
    Clamp clamp;
    // What the sums of each place are divided by, for a mean.
    float counts[TILE_ROWS];
    float *result;
    int64_t result_stride;
} FilterTile;

// One panel of channels, or `vectors` of it. Only the last vector may have inactive lanes.
INLINE void filter_panel(const FilterTile *tile, const Places *places, int64_t channel,
                         Combination combination, int vectors, lanes active) {
    const Taps taps = tile->taps;
    const bool is_weighted = combination == WEIGHTED_SUM;
    const float *weights =
        is_weighted
            ? tile->weights + (channel / PANEL * PANEL * taps.rows * taps.runs) + (channel % PANEL)
            : NULL;
    const float *windows[TILE_ROWS];
    f32v sums[TILE_ROWS * PANEL_VECTORS];
#pragma unroll
    for (int64_t row = 0; row < TILE_ROWS; row++) {
        windows[row] = places->windows[row];
#pragma unroll
        for (int64_t v = 0; v < vectors; v++) {
            sums[(row * vectors) + v] = is_weighted ? load_all(tile->bias + channel + (v * LANES))
                                                    : (f32v)(combination == GREATEST ? -INF : 0);
        }
    }
    for (int64_t y = 0; y < taps.rows; y++) {
        int64_t k = channel + (y * taps.row_step);
        for (int64_t run = 0; run < taps.runs; run++, k += taps.run_step) {
            PIN_POINTER(k);
#pragma unroll
            for (int64_t v = 0; v < vectors; v++) {
                const f32v w = is_weighted ? load_all(weights + (v * LANES)) : 0;
#pragma unroll
                for (int64_t row = 0; row < TILE_ROWS; row++) {
                    const f32v x = load_part(windows[row] + k + (v * LANES), active);
                    const f32v sum = sums[(row * vectors) + v];
                    sums[(row * vectors) + v] = is_weighted               ? multiply_add(x, w, sum)
                                                : combination == GREATEST ? above(x, sum)
                                                                          : sum + x;
                    PIN_VECTOR(sums[(row * vectors) + v]);
                }
            }
            weights = is_weighted ? weights + PANEL : NULL;
        }
    }
    if (is_weighted) {
        clamp_all(sums, TILE_ROWS * vectors, &tile->clamp);
    }
    float *const result = tile->result + channel;
    const int64_t stride = tile->result_stride;
    const int64_t count = places->count;
#pragma unroll
    for (int64_t row = 0; row < TILE_ROWS; row++) {
        if (row < count) {
#pragma unroll
            for (int64_t v = 0; v < vectors; v++) {
                const f32v sum = sums[(row * vectors) + v];
                store_all(result + (row * stride) + (v * LANES),
                          combination == MEAN ? sum / tile->counts[row] : sum);
            }
        }
    }
}

INLINE void filter_tile(const FilterTile *tile, const Places *places, int64_t channels,
                        Combination combination) {
    int64_t channel = 0;
    for (; channel + PANEL <= channels; channel += PANEL) {
        filter_panel(tile, places, channel, combination, PANEL_VECTORS, ALL_LANES);
    }
    for (; channel < channels; channel += LANES) {
        filter_panel(tile, places, channel, combination, 1, first_lanes(channels - channel));
    }
}

// How many taps of the window at `place` are in the image.
static int64_t taps_inside(const Sweep *sweep, int64_t place) {
    int64_t count = 0;
    for (int64_t tap = 0; tap < sweep->taps; tap++) {
        const int64_t at = (place * sweep->stride) + (tap * sweep->dilation) - sweep->before;
        count += at >= 0 && at < sweep->size;
    }
    return count;
}

static void count_taps(const Job *job, Patch patch, const Places *places, float *counts) {
    const bool takes_padding = job->given->filter.combination == MEAN_WITH_PADDING;
    for (int64_t row = 0, y = places->y, x = places->x; row < places->count; row++) {
        counts[row] = (float)(takes_padding ? job->down.taps * job->across.taps
                                            : taps_inside(&job->down, patch.top + y) *
                                                  taps_inside(&job->across, patch.left + x));
        if (++x == patch.width) {
            x = 0;
            y++;
        }
    }
}

static Error finish_filtered(const Job *job, const Block *block) {
    return job->given->filter.epilogue(job->given->frame, block);
}

// `tile` has the results of `places`.
static Error hand_over(const Job *job, Patch patch, const Places *places, Range channels,
                       float *tile, int64_t stride, bool is_last) {
    Block block = {patch.image, 0, 0, channels.first, channels.end, tile, stride};
    if (is_last) {
        return finish_places(job, patch, places, 0, &block, finish_block);
    }
    return job->given->filter.epilogue
               ? finish_places(job, patch, places, 0, &block, finish_filtered)
               : NULL;
}

// Here and below, `scratch` has room for a tile of results, and then for the pixels.
static Error filter_by_stretches(const Job *job, StretchFunction function, Patch patch,
                                 Range channels, float *filtered, float *scratch) {
    const Convolution *const given = job->given;
    const int64_t count = channels.end - channels.first;
    const int64_t taps = job->across.taps;
    const Patch reach = covered(job, patch);
    const Patch pixels = clipped(job, reach);
    float *const fetched = scratch + (STRETCH * job->slice);
    Band band = {fetched, pixels.width * count, count};
    if (find_stored(job, pixels, &band)) {
        band.at += channels.first;
    } else {
        TRY(fetch_pixels(job, pixels, channels, fetched, count, 0));
    }
    Stretch stretch = {.band = band,
                       .channels = count,
                       .panel_stride = job->down.taps * taps * PANEL,
                       .bias = given->filter.bias + channels.first,
                       .clamp = given->filter.clamp};
    const float *const weights = given->filter.weights + (channels.first * job->down.taps * taps);
    const int64_t stride = whole_panels(given->channels);
    Places places;
    // Downwards first, so that the rows that windows share are still in the first-level cache.
    for (places.x = 0; places.x < patch.width; places.x += STRETCH) {
        const int64_t left = reach.left + (places.x * job->across.stride) - pixels.left;
        stretch.count = places.count = smaller(STRETCH, patch.width - places.x);
        stretch.first = larger(-left, 0);
        stretch.end =
            smaller(((places.count - 1) * job->across.stride) + taps, pixels.width - left);
        for (places.y = 0; places.y < patch.rows; places.y++) {
            const int64_t top = reach.top + (places.y * job->down.stride) - pixels.top;
            const int64_t above = smaller(larger(-top, 0), job->down.taps);
            const int64_t rows = smaller(job->down.taps, pixels.rows - top) - above;
            stretch.weights = weights + (above * taps * PANEL);
            stretch.rows = stretch.first < stretch.end ? rows : 0;
            if (stretch.rows > 0) {
                stretch.band.at = band.at + ((top + above) * band.row_stride) +
                                  ((left + stretch.first) * band.pixel_stride);
            }
            float *const output = filtered
                                      ? filtered + (((places.y * patch.width) + places.x) * stride)
                                      : output_of(job, patch, &places);
            stretch.result = output ? output + channels.first : scratch;
            stretch.result_stride = filtered ? stride : output ? given->columns : job->slice;
            function(&stretch);
            if (filtered || !output) {
                TRY(hand_over(job, patch, &places, channels, stretch.result, stretch.result_stride,
                              !filtered));
            }
        }
    }
    return NULL;
}

static Error filter_by_tiles(const Job *job, Patch patch, Range channels, float *filtered,
                             float *scratch) {
    const Filter *const filter = &job->given->filter;
    const int64_t count = channels.end - channels.first;
    const Patch pixels = covered(job, patch);
    float *const fetched = scratch + (STRETCH * job->slice);
    Band band = {fetched, pixels.width * count, count};
    if (find_stored(job, pixels, &band)) {
        band.at += channels.first;
    } else {
        const float padding = filter->combination == GREATEST ? -INF : 0;
        TRY(fetch_pixels(job, pixels, channels, fetched, count, padding));
    }
    FilterTile tile = {.taps = {0, job->down.taps, band.row_stride * job->down.dilation,
                                job->across.taps, band.pixel_stride * job->across.dilation, count},
                       .result = filtered ? filtered + channels.first : scratch,
                       .result_stride = filtered ? whole_panels(job->given->channels) : job->slice};
    if (filter->combination == WEIGHTED_SUM) {
        tile.weights = filter->weights + (channels.first * job->down.taps * job->across.taps);
        tile.bias = filter->bias + channels.first;
        tile.clamp = filter->clamp;
    }
    band.row_stride *= job->down.stride;
    band.pixel_stride *= job->across.stride;
    Walk walk = walk_through(band, patch.rows, patch.width, 1);
    for (Places places; next_places(&walk, &places);) {
        if (filter->combination == WEIGHTED_SUM) {
            filter_tile(&tile, &places, count, WEIGHTED_SUM);
        } else if (filter->combination == GREATEST) {
            filter_tile(&tile, &places, count, GREATEST);
        } else {
            count_taps(job, patch, &places, tile.counts);
            filter_tile(&tile, &places, count, MEAN);
        }
        TRY(hand_over(job, patch, &places, channels, tile.result, tile.result_stride, !filtered));
        tile.result += filtered ? places.count * tile.result_stride : 0;
    }
    return NULL;
}

Error filter_patch(const Job *job, Patch patch, Range channels, float *filtered) {
    const Patch pixels = covered(job, patch);
    const StretchFunction function = stretch_function(job);
    const int64_t fetched = function && job->given->stored ? 0 : pixels.rows * pixels.width;
    Scratch room;
    float *const scratch = take_floats(&room, (STRETCH + fetched) * job->slice);
    Error error = scratch ? NULL : OUT_OF_MEMORY;
    for (int64_t first = channels.first; first < channels.end && !error; first += job->slice) {
        const Range slice = {first, smaller(first + job->slice, channels.end)};
        error = function ? filter_by_stretches(job, function, patch, slice, filtered, scratch)
                         : filter_by_tiles(job, patch, slice, filtered, scratch);
    }
    release_scratch(room.large);
    return error;
}

static Error filter_columns(const Job *job, Patch patch, Range columns, const float *,
                            Lookahead *) {
    return filter_patch(job, patch, columns, NULL);
}

static int64_t room_for_slice(const Job *job, int64_t rows, int64_t width) {
    const Patch pixels = covered(job, (Patch){.rows = rows, .width = width});
    return pixels.rows * pixels.width * job->slice;
}

const Method FILTER = {room_for_slice, NULL, filter_columns};
