// The mean and the variance of images whose channels are last.
#include "convolution.h"
#include "cut.h"
#include "tile.h"

// A part has about this many floats. Within it, sums are floats; across parts, doubles. So the
// parts must not depend on the threads, and more of those get slices of a part's channels.
#define PART_FLOATS (1 << 15)
#define MOST_PART_PIXELS 256
#define ROWS_AT_ONCE 4

typedef struct {
    const float *x;
    int64_t pixels;
    int64_t channels;
    int64_t part_pixels;
    int64_t parts;
    int64_t slice_channels;
    int64_t slices;
    // For each image and channel: what is subtracted before squaring. Null for plain sums.
    const float *centres;
    const float *scales;
    // [image][part][channel], in whole panels.
    float *sums;
    // The channels of a group, and where each gets the group's mean.
    int64_t group;
    float *means;
    const GroupNorm *norm;
} Work;

static Work work_for(const Call *call, const float *x, int64_t images, int64_t pixels,
                     int64_t channels) {
    const int64_t part_pixels = smaller(divide_upwards(PART_FLOATS, channels), MOST_PART_PIXELS);
    const int64_t floats =
        task_bytes(call, images * pixels * channels * (int64_t)sizeof *x) / (int64_t)sizeof *x;
    const int64_t slices = larger(smaller(part_pixels, pixels) * channels / floats, 1);
    const int64_t slice_channels = whole_panels(divide_upwards(channels, slices));
    return (Work){.x = x,
                  .pixels = pixels,
                  .channels = channels,
                  .part_pixels = part_pixels,
                  .parts = divide_upwards(pixels, part_pixels),
                  .slice_channels = slice_channels,
                  .slices = divide_upwards(channels, slice_channels)};
}

// A task's image, pixels and channels.
static Block block_at(const Work *work, int64_t number) {
    const int64_t part = number / work->slices;
    const int64_t pixel = part % work->parts * work->part_pixels;
    const int64_t channel = number % work->slices * work->slice_channels;
    return (Block){.batch = part / work->parts,
                   .row = pixel,
                   .row_end = smaller(pixel + work->part_pixels, work->pixels),
                   .column = channel,
                   .column_end = smaller(channel + work->slice_channels, work->channels)};
}

INLINE void add_rows(const float *x, int64_t stride, int64_t channels, int64_t rows,
                     const float *centres, float *sums) {
    for (int64_t channel = 0; channel < channels; channel += LANES) {
        const lanes active = first_lanes(channels - channel);
        const f32v centre = centres ? load_part(centres + channel, active) : 0;
        f32v sum = 0;
#pragma unroll
        for (int64_t row = 0; row < rows; row++) {
            const f32v term = load_part(x + (row * stride) + channel, active) - centre;
            sum += centres ? term * term : term;
        }
        store_all(sums + channel, load_all(sums + channel) + sum);
    }
}

static Error add_part(const void *shared, int64_t number) {
    const Work *const work = shared;
    const Block block = block_at(work, number);
    const int64_t stride = work->channels;
    const int64_t channels = block.column_end - block.column;
    const float *const x = work->x + (block.batch * work->pixels * stride) + block.column;
    const float *const centres =
        work->centres ? work->centres + (block.batch * stride) + block.column : NULL;
    float *const sums = work->sums + (number / work->slices * whole_panels(stride)) + block.column;
    __builtin_memset(sums, 0, (size_t)whole_panels(channels) * sizeof(float));
    int64_t pixel = block.row;
    for (; pixel + ROWS_AT_ONCE <= block.row_end; pixel += ROWS_AT_ONCE) {
        if (centres) {
            add_rows(x + (pixel * stride), stride, channels, ROWS_AT_ONCE, centres, sums);
        } else {
            add_rows(x + (pixel * stride), stride, channels, ROWS_AT_ONCE, NULL, sums);
        }
    }
    for (; pixel < block.row_end; pixel++) {
        add_rows(x + (pixel * stride), stride, channels, 1, centres, sums);
    }
    return NULL;
}

// A row is an image, and each of its channels is a group.
static Error join_channels(const void *shared, const Block *block) {
    const Work *const work = shared;
    const int64_t stride = whole_panels(work->channels);
    const double share = work->parts ? 1 / (double)work->pixels : 0;
    for (int64_t image = block->row; image < block->row_end; image++) {
        for (int64_t channel = block->column; channel < block->column_end; channel += LANES) {
            f64v total = 0;
            for (int64_t part = image * work->parts; part < (image + 1) * work->parts; part++) {
                total += CONVERT(f64v, load_all(work->sums + (part * stride) + channel));
            }
            store_part(work->means + (image * work->channels) + channel,
                       CONVERT(f32v, total * share), first_lanes(work->channels - channel));
        }
    }
    return NULL;
}

// A row is one group of one image.
static Error join_groups(const void *shared, const Block *block) {
    const Work *const work = shared;
    const int64_t stride = whole_panels(work->channels);
    const double share = 1 / ((double)work->pixels * (double)work->group);
    for (int64_t row = block->row; row < block->row_end; row++) {
        const int64_t image = row * work->group / work->channels;
        const int64_t first = row * work->group % work->channels;
        double total = 0;
        for (int64_t part = image * work->parts; part < (image + 1) * work->parts; part++) {
            for (int64_t channel = first; channel < first + work->group; channel++) {
                total += work->sums[(part * stride) + channel];
            }
        }
        for (int64_t channel = 0; channel < work->group; channel++) {
            work->means[(row * work->group) + channel] = (float)(total * share);
        }
    }
    return NULL;
}

// Gives each channel of each image the mean over its group, which has `size` channels. Only groups
// of one may have no pixels.
static Error find_means(Call *call, Work work, int64_t images, int64_t size, float *means) {
    work.sums = allocate_floats(images * work.parts * whole_panels(work.channels));
    work.group = size;
    work.means = means;
    if (!work.sums) {
        return OUT_OF_MEMORY;
    }
    const int64_t tasks = images * work.parts * work.slices;
    const int64_t cost = 3 * (work.parts + 1) * size;
    const Nest joining =
        size == 1 ? (Nest){&work, join_channels, images, work.channels, cost, false}
                  : (Nest){&work, join_groups, images * work.channels / size, 1, cost, false};
    Error error = tasks ? run_tasks(call, add_part, &work, tasks) : NULL;
    error = error ? error : run_nest(call, &joining);
    release_scratch(work.sums);
    return error;
}

Error run_means(Call *call, const Means *means) {
    if (means->images == 0 || means->channels == 0) {
        return NULL;
    }
    const Work work = work_for(call, means->x, means->images, means->pixels, means->channels);
    return find_means(call, work, means->images, 1, means->y);
}

static Error normalise_part(const void *shared, int64_t number) {
    const Work *const work = shared;
    const Block whole = block_at(work, number);
    const int64_t channels = work->channels;
    const int64_t image = whole.batch;
    _Alignas(CACHE_LINE) float tile[PANEL * TILE_COLUMNS];
    for (int64_t top = whole.row; top < whole.row_end;) {
        const int64_t row_end = (top / work->norm->row + 1) * work->norm->row;
        const int64_t bottom = smaller(top + PANEL, smaller(row_end, whole.row_end));
        for (int64_t left = whole.column; left < whole.column_end; left += TILE_COLUMNS) {
            const Block block = {
                image, top,         bottom, left, smaller(left + TILE_COLUMNS, whole.column_end),
                tile,  TILE_COLUMNS};
            for (int64_t channel = left; channel < block.column_end; channel += LANES) {
                const lanes active = first_lanes(channels - channel);
                const f32v centre = load_part(work->centres + (image * channels) + channel, active);
                const f32v scale = load_part(work->scales + (image * channels) + channel, active);
                for (int64_t pixel = top; pixel < block.row_end; pixel++) {
                    const float *const x = work->x + (((image * work->pixels) + pixel) * channels);
                    store_all(tile + ((pixel - top) * TILE_COLUMNS) + (channel - left),
                              (load_part(x + channel, active) - centre) * scale);
                }
            }
            TRY(work->norm->epilogue(work->norm->frame, &block));
        }
        top = bottom;
    }
    return NULL;
}

Error run_groupnorm(Call *call, const GroupNorm *norm) {
    const int64_t count = norm->images * norm->channels;
    if (count == 0 || norm->pixels == 0) {
        return NULL;
    }
    float *const centres = allocate_floats(2 * count);
    if (!centres) {
        return OUT_OF_MEMORY;
    }
    float *const scales = centres + count;
    const int64_t size = norm->channels / norm->groups;
    Work work = work_for(call, norm->x, norm->images, norm->pixels, norm->channels);
    Error error = find_means(call, work, norm->images, size, centres);
    work.centres = centres;
    error = error ? error : find_means(call, work, norm->images, size, scales);
    for (int64_t i = 0; i < count && !error; i++) {
        scales[i] = 1 / __builtin_sqrtf(scales[i] + norm->epsilon);
    }
    work.scales = scales;
    work.norm = norm;
    error = error ? error
                  : run_tasks(call, normalise_part, &work, norm->images * work.parts * work.slices);
    release_scratch(centres);
    return error;
}
