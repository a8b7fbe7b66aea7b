// Moves the pixels of a patch into and out of its buffers.
#include "patches.h"

INLINE int64_t clamped(int64_t x, int64_t least, int64_t most) {
    return x < least ? least : smaller(x, most);
}

float *take_floats(Scratch *scratch, int64_t count) {
    const int64_t bytes = count * (int64_t)sizeof(float);
    const bool is_small = bytes <= (int64_t)sizeof scratch->small;
    scratch->large = is_small ? NULL : take_scratch(bytes);
    return is_small ? scratch->small : scratch->large;
}

Patch clipped(const Job *job, Patch pixels) {
    const int64_t top = clamped(pixels.top, 0, job->down.size);
    const int64_t left = clamped(pixels.left, 0, job->across.size);
    return (Patch){pixels.image, top, left,
                   clamped(pixels.top + pixels.rows, top, job->down.size) - top,
                   clamped(pixels.left + pixels.width, left, job->across.size) - left};
}

static int64_t extent(const Sweep *sweep, int64_t places) {
    return ((places - 1) * sweep->stride) + ((sweep->taps - 1) * sweep->dilation) + 1;
}

Patch covered(const Job *job, Patch patch) {
    return (Patch){patch.image, (patch.top * job->down.stride) - job->down.before,
                   (patch.left * job->across.stride) - job->across.before,
                   extent(&job->down, patch.rows), extent(&job->across, patch.width)};
}

static const float *stored_at(const Job *job, int64_t image, int64_t y, int64_t x) {
    const int64_t pixel = (((image * job->down.size) + y) * job->across.size) + x;
    return job->given->stored + (pixel * job->given->channels);
}

bool find_stored(const Job *job, Patch pixels, Band *band) {
    if (!job->given->stored || pixels.top < 0 || pixels.top + pixels.rows > job->down.size ||
        pixels.left < 0 || pixels.left + pixels.width > job->across.size) {
        return false;
    }
    const int64_t channels = job->given->channels;
    *band = (Band){stored_at(job, pixels.image, pixels.top, pixels.left),
                   job->across.size * channels, channels};
    return true;
}

static void fill(float *to, int64_t pixels, int64_t stride, int64_t count, float value) {
    if (stride == count) {
        count *= pixels;
        pixels = 1;
    }
    for (int64_t pixel = 0; pixel < pixels; pixel++, to += stride) {
        int64_t i = 0;
        for (; i + LANES <= count; i += LANES) {
            store_all(to + i, value);
        }
        for (; i < count; i++) {
            to[i] = value;
        }
    }
}

static void copy(float *to, int64_t to_stride, const float *from, int64_t from_stride,
                 int64_t pixels, int64_t count) {
    if (to_stride == count && from_stride == count) {
        count *= pixels;
        pixels = 1;
    }
    for (int64_t pixel = 0; pixel < pixels; pixel++, to += to_stride, from += from_stride) {
        int64_t i = 0;
        for (; i + LANES <= count; i += LANES) {
            store_all(to + i, load_all(from + i));
        }
        for (; i < count; i++) {
            to[i] = from[i];
        }
    }
}

Error fetch_pixels(const Job *job, Patch pixels, Range channels, float *to, int64_t pixel_stride,
                   float padding) {
    const Convolution *const given = job->given;
    const int64_t count = channels.end - channels.first;
    const int64_t first = clamped(-pixels.left, 0, pixels.width);
    const int64_t end = clamped(job->across.size - pixels.left, first, pixels.width);
    for (int64_t y = pixels.top; y < pixels.top + pixels.rows; y++) {
        if (y < 0 || y >= job->down.size || first == end) {
            fill(to, pixels.width, pixel_stride, count, padding);
        } else {
            float *const inside = to + (first * pixel_stride);
            fill(to, first, pixel_stride, count, padding);
            if (given->stored) {
                const float *const from = stored_at(job, pixels.image, y, pixels.left + first);
                copy(inside, pixel_stride, from + channels.first, given->channels, end - first,
                     count);
            } else {
                const int64_t start = (y * job->across.size) + pixels.left;
                const Block block = {pixels.image, start + first, start + end, channels.first,
                                     channels.end, inside,        pixel_stride};
                TRY(fetch_rows(given->frame, given->input, block));
            }
            if (end < pixels.width) {
                fill(to + (end * pixel_stride), pixels.width - end, pixel_stride, count, padding);
            }
        }
        to += pixels.width * pixel_stride;
    }
    return NULL;
}

Error fetch_planes(const Job *job, Patch pixels, float *to) {
    const Convolution *const given = job->given;
    const Patch inside = clipped(job, pixels);
    const int64_t plane = pixels.rows * pixels.width;
    const int64_t image = job->down.size * job->across.size;
    if (inside.rows * inside.width < plane) {
        fill(to, given->channels, plane, plane, 0);
    }
    for (int64_t y = inside.top; y < inside.top + inside.rows && inside.width; y++) {
        float *const row = to + ((y - pixels.top) * pixels.width) + (inside.left - pixels.left);
        const int64_t first = (y * job->across.size) + inside.left;
        if (given->planes) {
            const float *const from = given->planes + (pixels.image * given->channels * image);
            copy(row, plane, from + first, image, given->channels, inside.width);
        } else {
            const Block block = {pixels.image, 0,    given->channels, first, first + inside.width,
                                 row,          plane};
            TRY(given->input.prologue(given->frame, &block));
        }
    }
    return NULL;
}

Lookahead lookahead_of(const Job *job, Patch patch) {
    const Operand *const input = &job->given->input;
    const Patch pixels = clipped(job, covered(job, patch));
    const bool can_prefetch = job->given->stored || (input->prefetch && !input->is_transposed);
    return (Lookahead){.pixels = can_prefetch && pixels.width ? pixels : (Patch){0}};
}

void look_ahead(const Job *job, Lookahead *next) {
    const Convolution *const given = job->given;
    const Patch *const pixels = &next->pixels;
    for (int64_t rest = next->step; rest > 0 && next->y < pixels->rows;) {
        const int64_t count = smaller(rest, pixels->width - next->x);
        const int64_t y = pixels->top + next->y;
        const int64_t x = pixels->left + next->x;
        if (given->stored) {
            const float *const first = stored_at(job, pixels->image, y, x);
            for (int64_t at = 0; at < count * given->channels; at += PANEL) {
                prefetch(first, at);
            }
        } else {
            const int64_t row = (y * job->across.size) + x;
            const Block block = {pixels->image, row, row + count, 0, given->channels, NULL, 0};
            given->input.prefetch(given->frame, &block);
        }
        rest -= count;
        next->x += count;
        if (next->x == pixels->width) {
            next->x = 0;
            next->y++;
        }
    }
}

Error finish_block(const Job *job, const Block *block) {
    const Convolution *const given = job->given;
    if (given->epilogue) {
        return given->epilogue(given->frame, block);
    }
    const int64_t pixel = (block->batch * job->down.results * job->across.results) + block->row;
    copy(given->output + (pixel * given->columns) + block->column, given->columns, block->tile,
         block->tile_stride, block->row_end - block->row, block->column_end - block->column);
    return NULL;
}

Error prefetch_block(const Job *job, const Block *block) {
    return job->given->prefetch_epilogue(job->given->frame, block);
}

Error finish_stretches(const Job *job, Patch patch, const Places *places, int64_t row_phase,
                       Block block, Finish finish) {
    const Sweep *const across = &job->across;
    float *tile = block.tile;
    for (int64_t rest = places->count, y = places->y, x = places->x; rest > 0; y++, x = 0) {
        const int64_t count = smaller(rest, patch.width - x);
        const int64_t row = ((patch.top + y) * job->down.spread) + row_phase - job->down.crop;
        const int64_t start = ((patch.left + x) * across->spread) - across->crop;
        const int64_t first = start < 0 ? 0 : start;
        const int64_t end = smaller(start + (count * across->spread), across->results);
        if (row >= 0 && row < job->down.results && first < end) {
            block.row = (row * across->results) + first;
            block.row_end = (row * across->results) + end;
            block.tile = tile + ((first - start) * block.tile_stride);
            TRY(finish(job, &block));
        }
        tile += count * across->spread * block.tile_stride;
        rest -= count;
    }
    return NULL;
}
