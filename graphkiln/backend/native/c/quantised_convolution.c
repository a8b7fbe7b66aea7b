// A convolution of bytes, as the integer matmul of its windows.
//
// Each row of a band is the window of one result. A patch is some bands of one image and group.
// With many patches, a task prepares one and multiplies it with all of the weights. Otherwise all
// are prepared first, and a task multiplies one with a strip.
#include "cut.h"
#include "quantised_bands.h"

// A patch should stay in the second-level cache, but have enough rows to hide reading the weights.
#define PATCH_BYTES (3 << 16)
#define LEAST_PATCH_BANDS 11
#define MOST_PATCH_BANDS 22
// With this many patches for each thread, they finish together.
#define MANY_PATCHES 4
// With fewer columns or a lesser depth, planning runs costs more than they gain.
#define RUN_COLUMNS 48
#define RUN_DEPTH 64
// Neighbouring bands are alike. After one that has no runs, this many over the columns do not try.
#define RETRY_COLUMNS 512
// A task brings this many pixels of a planar input into order.
#define REORDERED_PIXELS 4096

typedef struct {
    const Qconv *qconv;
    const uint8_t *input;
    // As it is stored.
    uint8_t zero;
    BandLayout layout;
    // These are of one image and group.
    int64_t channels;
    int64_t columns;
    int64_t pixels;
    int64_t band_count;
    int64_t patches;
    int64_t strips;
    // Those of all images and groups, if they are prepared first.
    Band *bands;
} Work;

// Bands from `first` up to `end` of one image and group. `matrix` counts through both.
typedef struct {
    int64_t matrix;
    int64_t first;
    int64_t end;
} Patch;

static Patch patch_at(const Work *work, int64_t number) {
    const int64_t own = number % work->patches;
    return (Patch){number / work->patches, part_start(work->band_count, work->patches, own),
                   part_start(work->band_count, work->patches, own + 1)};
}

// All that finding a window takes. As a copy, no store of a byte can be taken to change it.
typedef struct {
    const uint8_t *image;
    const uint8_t *end;
    Axis down;
    Axis across;
    int64_t channels;
    // From one pixel to the next.
    int64_t step;
    uint8_t zero;
} Source;

INLINE const uint8_t *pixel_at(const Source *source, int64_t y, int64_t x) {
    return source->image + (((y * source->across.size) + x) * source->step);
}

// Adds the window that begins at `top` and `left`.
INLINE void append_window(RowWriter *writer, const Source *source, int64_t top, int64_t left) {
    const Axis *const down = &source->down;
    const Axis *const across = &source->across;
    const int64_t length = across->taps * source->channels;
    const bool is_one_piece =
        left >= 0 && left + across->taps <= across->size &&
        (across->taps == 1 || across->dilation * source->step == source->channels);
    for (int64_t row = 0, y = top; row < down->taps; row++, y += down->dilation) {
        if (y < 0 || y >= down->size) {
            append_copies(writer, source->zero, length);
        } else if (is_one_piece) {
            append(writer, pixel_at(source, y, left), length, source->end);
        } else {
            for (int64_t tap = 0, x = left; tap < across->taps; tap++, x += across->dilation) {
                if (x < 0 || x >= across->size) {
                    append_copies(writer, source->zero, source->channels);
                } else {
                    append(writer, pixel_at(source, y, x), source->channels, source->end);
                }
            }
        }
    }
}

static Source source_of(const Work *work, int64_t matrix) {
    const Qconv *const qconv = work->qconv;
    const int64_t size = qconv->height.size * qconv->width.size * qconv->channels;
    const int64_t start =
        (matrix / qconv->groups * size) + (matrix % qconv->groups * work->channels);
    // An empty image may have no memory at all, and its windows are all padding.
    return (Source){size ? work->input + start : &work->zero,
                    size ? work->input + (qconv->images * size) : &work->zero,
                    qconv->height,
                    qconv->width,
                    work->channels,
                    qconv->channels,
                    work->zero};
}

// Makes the bands of `patch`. They are those from `slot` on, of `count` that are at `bands`.
static void prepare(const Work *work, Patch patch, Band *bands, int64_t count, int64_t slot) {
    const Source source = source_of(work, patch.matrix);
    const int64_t depth = work->layout.depth;
    const bool is_signed = work->qconv->is_signed;
    int64_t y = patch.first * BAND_ROWS / source.across.results;
    int64_t x = patch.first * BAND_ROWS % source.across.results;
#ifdef __x86_64__
    const WeightBounds *const bounds =
        (const WeightBounds *)work->qconv->bounds + (patch.matrix % work->qconv->groups);
    const bool may_gain = work->columns >= RUN_COLUMNS && depth >= RUN_DEPTH;
    int64_t next_try = may_gain ? patch.first : patch.end;
#endif
    for (int64_t number = patch.first; number < patch.end; number++, slot++) {
        const int64_t height = smaller(work->pixels - (number * BAND_ROWS), BAND_ROWS);
        Band *const band = open_band(&work->layout, bands, count, slot, height);
        for (int64_t row = 0; row < height; row++) {
            RowWriter writer = begin_row(band, row, depth, is_signed);
            append_window(&writer, &source, (y * source.down.stride) - source.down.before,
                          (x * source.across.stride) - source.across.before);
            end_row(band, row, depth, &writer);
            if (++x == source.across.results) {
                x = 0;
                y++;
            }
        }
#ifdef __x86_64__
        if (!band->method && number < next_try) {
            choose_plain_method(band, depth, bounds);
        } else if (!band->method) {
            choose_method(band, depth, bounds);
            next_try =
                band->method == RUNS_METHOD ? 0 : number + (RETRY_COLUMNS / work->columns) + 1;
        }
#endif
    }
}

INLINE Error finish(const Qconv *qconv, const Block *block) {
    if (!qconv->is_by_rows) {
        return qconv->epilogue(qconv->frame, block);
    }
    Block part = *block;
    const int64_t width = qconv->width.results;
    for (; part.row < block->row_end; part.row = part.row_end) {
        part.row_end = smaller(block->row_end, ((part.row / width) + 1) * width);
        part.tile = block->tile + ((part.row - block->row) * block->tile_stride);
        TRY(qconv->epilogue(qconv->frame, &part));
    }
    return NULL;
}

// `band` is the patch's first.
static Error multiply_strip(const Work *work, Patch patch, const Band *band, int64_t strip) {
    const Qconv *const qconv = work->qconv;
    const int64_t group = patch.matrix % qconv->groups;
    const int64_t own = group * work->strips;
    const int64_t strip_bytes = padded_depth(work->layout.depth) * STRIP_COLUMNS;
    const int32_t *const terms = qconv->column_terms + ((own + strip) * 2 * STRIP_COLUMNS);
    const int32_t zero = qconv->is_signed ? work->zero ^ 128 : work->zero;
    _Alignas(CACHE_LINE) int32_t sums[BAND_ROWS * STRIP_COLUMNS];
    // The bands share the prefetching of the next strip.
    const int64_t step =
        smaller(CACHE_LINE, divide_upwards(STRIP_COLUMNS * QUAD, patch.end - patch.first));
    IntegerTile tile = {
        .right = qconv->weights + ((own + strip) * strip_bytes),
        .quads = padded_depth(work->layout.depth) / QUAD,
        .spare_quads = (padded_depth(work->layout.depth) - work->layout.depth) /
                       (UNROLLED_QUADS * QUAD) * UNROLLED_QUADS,
        .sums = sums,
        .columns = smaller(STRIP_COLUMNS, work->columns - (strip * STRIP_COLUMNS)),
        .ahead = (uintptr_t)(qconv->weights + ((own + ((strip + 1) % work->strips)) * strip_bytes)),
        .ahead_step = (uintptr_t)step};
    Block block = {.batch = patch.matrix / qconv->groups,
                   .column = (group * work->columns) + (strip * STRIP_COLUMNS),
                   .tile = (float *)sums,
                   .tile_stride = STRIP_COLUMNS};
    block.column_end = block.column + tile.columns;
    for (int64_t number = patch.first; number < patch.end; number++, band++) {
        block.row = number * BAND_ROWS;
        block.row_end = block.row + band->height;
        tile.left = band->left;
        tile.left_stride = band->left_stride;
        tile.run_quads = band->run_quads;
        tile.starts = band->starts;
        if (qconv->prefetch_epilogue) {
            qconv->prefetch_epilogue(qconv->frame, &block);
        }
        start_sums(&tile, band, terms, zero);
        band->method[band->height - 1](&tile);
        TRY(finish(qconv, &block));
        tile.ahead += (uintptr_t)(step * tile.quads);
    }
    return NULL;
}

static Error do_patch(const void *shared, int64_t number) {
    const Work *const work = shared;
    const Patch patch = patch_at(work, number);
    const int64_t count = patch.end - patch.first;
    Band *const bands = allocate_bands(&work->layout, count);
    if (!bands) {
        return OUT_OF_MEMORY;
    }
    prepare(work, patch, bands, count, 0);
    Error error = NULL;
    for (int64_t strip = 0; strip < work->strips && !error; strip++) {
        error = multiply_strip(work, patch, bands, strip);
    }
    release_scratch(bands);
    return error;
}

static int64_t all_bands(const Work *work) {
    return work->qconv->images * work->qconv->groups * work->band_count;
}

static Error prepare_first(const void *shared, int64_t slot) {
    const Work *const work = shared;
    const int64_t number = slot % work->band_count;
    prepare(work, (Patch){slot / work->band_count, number, number + 1}, work->bands,
            all_bands(work), slot);
    return NULL;
}

static Error multiply_prepared(const void *shared, int64_t number) {
    const Work *const work = shared;
    const Patch patch = patch_at(work, number / work->strips);
    const Band *const first = work->bands + (patch.matrix * work->band_count) + patch.first;
    return multiply_strip(work, patch, first, number % work->strips);
}

static Cut cut_into_patches(const Call *call, const Work *work) {
    const int64_t fitting = larger(PATCH_BYTES / work->layout.bytes, LEAST_PATCH_BANDS);
    const double depth = (double)work->layout.depth;
    return cut_product(call, &(Product){.batches = work->qconv->images * work->qconv->groups,
                                        .rows = work->pixels,
                                        .columns = work->columns,
                                        .most_rows = smaller(fitting, MOST_PATCH_BANDS) * BAND_ROWS,
                                        .most_columns = STRIP_COLUMNS,
                                        .least_columns = STRIP_COLUMNS,
                                        .element_cycles = depth * MULTIPLY_CYCLES / 2,
                                        .row_cycles = depth * READ_CYCLES / QUAD,
                                        .column_cycles = depth * READ_CYCLES / QUAD});
}

static Error convolve(Call *call, const Qconv *qconv, const uint8_t *input) {
    Work work = {.qconv = qconv,
                 .input = input,
                 .zero = qconv->zero ? *(const uint8_t *)qconv->zero : 0,
                 .channels = qconv->channels / qconv->groups,
                 .columns = qconv->columns / qconv->groups,
                 .pixels = qconv->height.results * qconv->width.results};
    const int64_t depth = qconv->height.taps * qconv->width.taps * work.channels;
    work.layout = band_layout(dot_product_method(), depth);
    work.band_count = divide_upwards(work.pixels, BAND_ROWS);
    work.strips = divide_upwards(work.columns, STRIP_COLUMNS);
    Cut cut = cut_into_patches(call, &work);
    work.patches = cut.row_blocks;
    const int64_t patches = cut.batches * work.patches;
    if (cut.threads == 1 || patches >= MANY_PATCHES * cut.threads || work.strips == 1) {
        cut.tasks = patches;
        return run_cut(call, &cut, do_patch, &work);
    }
    work.bands = allocate_bands(&work.layout, all_bands(&work));
    Error error = work.bands ? NULL : OUT_OF_MEMORY;
    error = error ? error : run_tasks(call, prepare_first, &work, all_bands(&work));
    error = error ? error : run_tasks(call, multiply_prepared, &work, patches * work.strips);
    release_scratch(work.bands);
    return error;
}

typedef struct {
    const uint8_t *planes;
    uint8_t *ordered;
    int64_t channels;
    int64_t pixels;
    int64_t parts;
} Reordering;

static Error reorder(const void *shared, int64_t number) {
    const Reordering work = *(const Reordering *)shared;
    const int64_t image = number / work.parts * work.pixels * work.channels;
    const int64_t first = number % work.parts * REORDERED_PIXELS;
    const int64_t end = smaller(first + REORDERED_PIXELS, work.pixels);
    for (int64_t start = first; start < end; start += CACHE_LINE) {
        const int64_t stop = smaller(start + CACHE_LINE, end);
        for (int64_t channel = 0; channel < work.channels; channel++) {
            const uint8_t *const from = work.planes + image + (channel * work.pixels);
            uint8_t *const to = work.ordered + image + channel;
#pragma unroll 4
            for (int64_t pixel = start; pixel < stop; pixel++) {
                to[pixel * work.channels] = from[pixel];
            }
        }
    }
    return NULL;
}

Error run_qconv(Call *call, const Qconv *qconv) {
    if (qconv->images == 0 || qconv->height.results == 0 || qconv->width.results == 0) {
        return NULL;
    }
    const int64_t pixels = qconv->height.size * qconv->width.size;
    if (!qconv->is_planar || pixels == 0) {
        return convolve(call, qconv, qconv->input);
    }
    const Reordering work = {qconv->input, take_scratch(qconv->images * pixels * qconv->channels),
                             qconv->channels, pixels, divide_upwards(pixels, REORDERED_PIXELS)};
    Error error = work.ordered ? NULL : OUT_OF_MEMORY;
    error = error ? error : run_tasks(call, reorder, &work, qconv->images * work.parts);
    error = error ? error : convolve(call, qconv, work.ordered);
    release_scratch(work.ordered);
    return error;
}
