// Convolves as the formula says, and does the pointwise half of a separable convolution.
#include "filter.h"

static const Sweep POINT = {.taps = 1, .stride = 1, .dilation = 1, .spread = 1, .kernel = 1};

// How many of the kernel's taps the results of one phase have. They are the window's last.
static int64_t taps_in_phase(const Sweep *sweep, int64_t phase) {
    return sweep->spread == 1 ? sweep->taps : divide_upwards(sweep->kernel - phase, sweep->spread);
}

typedef struct {
    const Job *job;
    const Sweep *down;
    const Sweep *across;
    Band band;
    // If given, the band and `group_channels` are in words.
    const Reduction *reduction;
    // From channel to channel, if those are first.
    int64_t plane;
    int64_t group_channels;
    int64_t group_columns;
    // Of the weights for one column.
    int64_t depth;
    // From result to result in a row, in `sums`.
    int64_t stride;
    int64_t tiles_in_step;
    float *sums;
} Layer;

static Taps taps_of(const Layer *layer, int64_t row_phase, int64_t phase) {
    const int64_t rows = taps_in_phase(layer->down, row_phase);
    const int64_t runs = taps_in_phase(layer->across, phase);
    const int64_t row_step = layer->band.row_stride * layer->down->dilation;
    if (layer->plane) {
        return (Taps){0, layer->group_channels, layer->plane, rows, row_step, runs};
    }
    const int64_t run_step = layer->band.pixel_stride * layer->across->dilation;
    const int64_t offset =
        ((layer->down->taps - rows) * row_step) + ((layer->across->taps - runs) * run_step);
    const Taps taps = {offset, rows, row_step, runs, run_step, layer->group_channels};
    return layer->reduction ? taps : joined(taps);
}

// Groups go in order, as each writes over the spare lanes of the one before it.
INLINE void convolve_groups(const Layer *layer, WindowTile *tile, const Places *places,
                            Range columns, int64_t first_tap, float *result) {
    const Convolution *const given = layer->job->given;
    const int64_t count = given->groups == 1 ? columns.end - columns.first : layer->group_columns;
    const int64_t offset = tile->taps.offset;
    const int64_t first_group = given->groups == 1 ? 0 : columns.first / count;
    tile->taps.offset += first_group * layer->group_channels;
    for (int64_t group = 0; group * count < columns.end - columns.first; group++) {
        const int64_t column = columns.first + (group * count);
        tile->bias = given->bias + column;
        tile->result = result + (group * count);
        tile->residual = tile->is_cold && given->residual
                             ? given->residual + (tile->result - given->output)
                             : NULL;
        if (given->is_narrow) {
            tile->weights = given->weights + (column * layer->depth) + first_tap;
            convolve_narrow_tile(tile, places, count);
        } else {
            const int64_t packed =
                given->groups == 1 ? column : (first_group + group) * whole_panels(count);
            tile->weights = given->weights + (packed * layer->depth) + (first_tap * PANEL);
            layer->reduction ? layer->reduction->convolve(layer->reduction, tile, places, count)
                             : convolve_tile(tile, places, count);
        }
        tile->taps.offset += layer->group_channels;
    }
    tile->taps.offset = offset;
}

static Error multiply_block(const Layer *layer, Patch patch, Range columns, Lookahead *next) {
    const Job *const job = layer->job;
    const Convolution *const given = job->given;
    const int64_t spread = layer->across->spread;
    const bool has_phases = spread * layer->down->spread > 1;
    const Band steps = {layer->band.at, layer->band.row_stride * layer->down->stride,
                        layer->band.pixel_stride * layer->across->stride};
    Walk walk = walk_through(steps, patch.rows, patch.width, layer->tiles_in_step);
    const int64_t following = columns.end < given->columns ? columns.end : 0;
    const bool streams = job->block_columns < given->columns;
    WindowTile tile = {.taps = taps_of(layer, 0, 0),
                       .weights_stride = layer->depth * (given->is_narrow ? 1 : PANEL),
                       .ahead = (uintptr_t)(given->weights + (following * layer->depth)),
                       .ahead_step =
                           streams ? prefetch_step(walk.steps * layer->tiles_in_step) : 0};
    Block block = {patch.image, 0, 0, columns.first, columns.end, layer->sums, layer->stride};
    for (Places places; next_places(&walk, &places);) {
        if (next->step) {
            look_ahead(job, next);
        }
        float *const output = output_of(job, patch, &places);
        tile.is_cold = output != NULL;
        tile.clamp = output ? given->clamp : (Clamp){0};
        tile.result_stride = output ? given->columns : layer->stride * spread;
        if (output) {
            convolve_groups(layer, &tile, &places, columns, 0, output + columns.first);
            continue;
        }
        int64_t first_tap = 0;
        for (int64_t row_phase = 0; row_phase < layer->down->spread; row_phase++) {
            if (given->prefetch_epilogue) {
                finish_places(job, patch, &places, row_phase, &block, prefetch_block);
            }
            for (int64_t phase = 0; phase < spread; phase++) {
                if (has_phases) {
                    tile.taps = taps_of(layer, row_phase, phase);
                }
                float *const result = layer->sums + (phase * layer->stride);
                convolve_groups(layer, &tile, &places, columns, first_tap, result);
                first_tap += tile.taps.rows * tile.taps.runs * tile.taps.length;
            }
            TRY(finish_places(job, patch, &places, row_phase, &block, finish_block));
        }
    }
    return NULL;
}

static Error multiply_band(Layer layer, Patch patch, Range columns, Lookahead *next) {
    const Convolution *const given = layer.job->given;
    const Sweep *const down = layer.down;
    const Sweep *const across = layer.across;
    const int64_t widest = smaller(layer.job->block_columns, columns.end - columns.first);
    layer.group_channels =
        layer.reduction ? layer.reduction->words : given->channels / given->groups;
    layer.group_columns = given->columns / given->groups;
    layer.stride = widest;
    layer.depth = down->kernel * across->kernel * layer.group_channels;
    if (!given->is_narrow) {
        layer.stride = whole_panels(widest) + (given->groups > 1 ? PANEL : 0);
    }
    const int64_t sums = layer.job->skips_epilogue ? 0 : across->spread * widest;
    layer.tiles_in_step =
        tiles_in_step(down->taps * across->taps * across->spread * layer.group_channels *
                          smaller(widest, layer.group_columns),
                      (down->taps * across->stride * layer.group_channels) + sums);
    // Single tiles would have five rows, which take as long as six in reduced precision.
    layer.tiles_in_step = larger(layer.tiles_in_step, layer.reduction ? 2 : 1);
    const int64_t step = layer.tiles_in_step * TILE_ROWS;
    Scratch scratch;
    layer.sums = take_floats(&scratch, step * across->spread * layer.stride);
    pace(next, divide_upwards(patch.rows * patch.width, step) *
                   divide_upwards(columns.end - columns.first, widest));
    Error error = layer.sums ? NULL : OUT_OF_MEMORY;
    for (int64_t first = columns.first; first < columns.end && !error; first += widest) {
        error = multiply_block(&layer, patch, (Range){first, smaller(first + widest, columns.end)},
                               next);
    }
    release_scratch(scratch.large);
    return error;
}

// The same for a band of `pixels` that is still in float32, and is rounded first if need be.
static Error multiply_pixels(Layer layer, Patch pixels, Patch patch, Range columns,
                             Lookahead *next) {
    const Reduction *const reduction = layer.reduction = layer.job->given->reduction;
    if (!reduction) {
        return multiply_band(layer, patch, columns, next);
    }
    Band band = layer.band;
    // A pointwise convolution with a stride leaves most pixels out.
    if (layer.down->kernel * layer.across->kernel * layer.down->spread * layer.across->spread ==
        1) {
        band.row_stride *= layer.down->stride;
        band.pixel_stride *= layer.across->stride;
        layer.down = layer.across = &POINT;
        pixels = patch;
    }
    Scratch scratch;
    float *const words = take_floats(&scratch, pixels.rows * pixels.width * reduction->words);
    if (!words) {
        return OUT_OF_MEMORY;
    }
    layer.band = (Band){words, pixels.width * reduction->words, reduction->words};
    const int64_t joint = band.row_stride == pixels.width * band.pixel_stride ? pixels.rows : 1;
    for (int64_t y = 0; y < pixels.rows; y += joint) {
        reduction->round_rows(reduction,
                              (Rows){band.at + (y * band.row_stride), band.pixel_stride,
                                     words + (y * layer.band.row_stride), joint * pixels.width});
    }
    const Error error = multiply_band(layer, patch, columns, next);
    release_scratch(scratch.large);
    return error;
}

static int64_t room_for_band(const Job *job, int64_t rows, int64_t width) {
    const Patch pixels = covered(job, (Patch){.rows = rows, .width = width});
    return pixels.rows * pixels.width * job->given->channels;
}

static Error prepare_band(const Job *job, Patch patch, Range channels, float *prepared) {
    const Patch pixels = covered(job, patch);
    Band band;
    if (find_stored(job, pixels, &band)) {
        return NULL;
    }
    return fetch_pixels(job, pixels, channels, prepared + channels.first, job->given->channels, 0);
}

static Error multiply_directly(const Job *job, Patch patch, Range columns, const float *prepared,
                               Lookahead *next) {
    const Patch pixels = covered(job, patch);
    Band band = {prepared, pixels.width * job->given->channels, job->given->channels};
    find_stored(job, pixels, &band);
    return multiply_pixels(
        (Layer){.job = job, .down = &job->down, .across = &job->across, .band = band}, pixels,
        patch, columns, next);
}

const Method DIRECT = {room_for_band, prepare_band, multiply_directly};

static bool is_in_planes(const Job *job, Patch pixels) {
    const Patch inside = clipped(job, pixels);
    return job->given->planes && inside.rows == pixels.rows && inside.width == pixels.width;
}

static Error prepare_planar(const Job *job, Patch patch, Range, float *prepared) {
    const Patch pixels = covered(job, patch);
    return is_in_planes(job, pixels) ? NULL : fetch_planes(job, pixels, prepared);
}

static Error multiply_planar(const Job *job, Patch patch, Range columns, const float *prepared,
                             Lookahead *next) {
    const Patch pixels = covered(job, patch);
    Layer layer = {.job = job,
                   .down = &job->down,
                   .across = &job->across,
                   .band = {prepared, pixels.width, 1},
                   .plane = pixels.rows * pixels.width};
    if (is_in_planes(job, pixels)) {
        layer.plane = job->down.size * job->across.size;
        layer.band.row_stride = job->across.size;
        layer.band.at = job->given->planes + (pixels.image * job->given->channels * layer.plane) +
                        (pixels.top * job->across.size) + pixels.left;
    }
    return multiply_band(layer, patch, columns, next);
}

const Method PLANAR = {room_for_band, prepare_planar, multiply_planar};

static int64_t room_for_filtered(const Job *job, int64_t rows, int64_t width) {
    return rows * width * whole_panels(job->given->channels);
}

static Error multiply_filtered(const Job *job, Patch patch, Range columns, const float *prepared,
                               Lookahead *next) {
    const int64_t stride = whole_panels(job->given->channels);
    const Band band = {prepared, patch.width * stride, stride};
    return multiply_pixels((Layer){.job = job, .down = &POINT, .across = &POINT, .band = band},
                           patch, patch, columns, next);
}

const Method SEPARABLE = {room_for_filtered, filter_patch, multiply_filtered};
