// Attention that never stores its scores.
//
// A task is a block of queries of one head. It packs a slice of the keys and values, and takes each
// tile of queries through both matmuls while the tile's scores are in the first-level cache. Each
// row keeps its greatest score so far, and rescales its sums when a later slice has a greater one.
#include <stdlib.h>

#include "tile.h"

#ifndef BLOCK_ROWS
#define BLOCK_ROWS 384
#endif
#ifndef SLICE_KEYS
#define SLICE_KEYS 512
#endif
#define TASK_WORK (1 << 18)

typedef struct {
    const Attention *attention;
    int64_t row_blocks;
    int64_t batches_per_task;
} Work;

// One task's scratch space. Its block's tile holds the weighted sums of the values.
typedef struct {
    Block block;
    float *keys;
    float *values;
    float *scores;
    float *queries;
    float peaks[BLOCK_ROWS];
    float totals[BLOCK_ROWS];
} Head;

static void scale_row(float *row, int64_t width, f32v factor) {
    for (int64_t column = 0; column < width; column += LANES) {
        store_all(row + column, load_all(row + column) * factor);
    }
}

// Turns a tile's scores into weights. It takes the rows side by side, as each step waits for the
// last.
INLINE void weigh_rows(Head *head, float *scores, int64_t first, int rows, int64_t keys,
                       bool is_first_slice) {
    const int64_t width = whole_panels(keys);
    f32v peaks[TILE_ROWS];
    f32v totals[TILE_ROWS];
#pragma unroll
    for (int row = 0; row < rows; row++) {
        for (int64_t key = keys / LANES * LANES; key < width; key += LANES) {
            float *const tail = scores + (row * width) + key;
            store_all(tail,
                      choose(LANE_NUMBERS < (int32_t)(keys - key), load_all(tail), (f32v)-INF));
        }
        // A finite floor keeps a slice that is all -inf from giving NaN.
        peaks[row] = is_first_slice ? -__FLT_MAX__ : head->peaks[first + row];
        totals[row] = 0;
    }
    for (int64_t key = 0; key < width; key += LANES) {
#pragma unroll
        for (int row = 0; row < rows; row++) {
            peaks[row] = above(load_all(scores + (row * width) + key), peaks[row]);
        }
    }
#pragma unroll
    for (int row = 0; row < rows; row++) {
        peaks[row] = greatest_of_lanes(peaks[row]);
    }
    for (int64_t key = 0; key < width; key += LANES) {
#pragma unroll
        for (int row = 0; row < rows; row++) {
            float *const place = scores + (row * width) + key;
            const f32v weight = attention_weight(load_all(place) - peaks[row]);
            store_all(place, weight);
            totals[row] += weight;
        }
    }
#pragma unroll
    for (int row = 0; row < rows; row++) {
        float total = sum_of_lanes(totals[row])[0];
        if (!is_first_slice) {
            const int64_t stride = head->block.tile_stride;
            const f32v shrink = attention_weight(head->peaks[first + row] - peaks[row]);
            scale_row(head->block.tile + ((first + row) * stride), stride, shrink);
            total += head->totals[first + row] * shrink[0];
        }
        head->peaks[first + row] = peaks[row][0];
        head->totals[first + row] = total;
    }
}

static void weigh(Head *head, int64_t first, int64_t rows, int64_t keys, bool is_first_slice) {
    int64_t row = 0;
    for (; row + 3 <= rows; row += 3) {
        weigh_rows(head, head->scores + (row * whole_panels(keys)), first + row, 3, keys,
                   is_first_slice);
    }
    for (; row < rows; row++) {
        weigh_rows(head, head->scores + (row * whole_panels(keys)), first + row, 1, keys,
                   is_first_slice);
    }
}

// `tile` is for the first TILE_COLUMNS of `columns`.
static void multiply_across(Tile tile, int64_t rows, int64_t columns) {
    tile.panel_stride = tile.depth * PANEL;
    tile.ahead = (uintptr_t)tile.left;
    const float *const right = tile.right;
    float *const result = tile.result;
    for (int64_t column = 0; column < columns; column += TILE_COLUMNS) {
        tile.right = right + (column * tile.depth);
        tile.result = result + column;
        multiply_tile(&tile, rows, smaller(TILE_COLUMNS, columns - column));
    }
}

static Error attend_to_slice(const Work *work, Head *head, int64_t key, int64_t keys) {
    const Attention *const attention = work->attention;
    const Block block = head->block;
    const int64_t depth = attention->depth;
    const int64_t rows = block.row_end - block.row;
    const int64_t tiles = divide_upwards(rows, TILE_ROWS);
    const Block of_keys = {block.batch, 0, depth, key, key + keys, head->keys, 0};
    const Block of_values = {block.batch, key, key + keys, 0, attention->columns, head->values, 0};
    TRY(fetch_panels(attention->frame, attention->key, of_keys));
    TRY(fetch_panels(attention->frame, attention->value, of_values));
    for (int64_t each = 0, row = 0; each < tiles; each++) {
        const int64_t row_end = part_start(rows, tiles, each + 1);
        const Tile scoring = {.left = head->queries + (row * depth),
                              .left_stride = depth,
                              .right = head->keys,
                              .depth = depth,
                              .result = head->scores,
                              .result_stride = whole_panels(keys)};
        multiply_across(scoring, row_end - row, keys);
        if (attention->scores) {
            const Block scored = {block.batch, block.row + row, block.row + row_end, key,
                                  key + keys,  head->scores,    whole_panels(keys)};
            TRY(attention->scores(attention->frame, &scored));
        }
        weigh(head, row, row_end - row, keys, key == 0);
        const Tile mixing = {.left = head->scores,
                             .left_stride = whole_panels(keys),
                             .right = head->values,
                             .depth = keys,
                             .result = block.tile + (row * block.tile_stride),
                             .result_stride = block.tile_stride,
                             .accumulates = key > 0};
        multiply_across(mixing, row_end - row, attention->columns);
        row = row_end;
    }
    return NULL;
}

// What weights of zero give: zero, but NaN in a column whose values are not all finite.
static Error mix_nothing(const Work *work, const Head *head, float *sums) {
    const Attention *const attention = work->attention;
    __builtin_memset(sums, 0, (size_t)head->block.tile_stride * sizeof(float));
    __builtin_memset(head->scores, 0, (size_t)smaller(SLICE_KEYS, attention->keys) * sizeof(float));
    for (int64_t key = 0; key < attention->keys; key += SLICE_KEYS) {
        const int64_t keys = smaller(SLICE_KEYS, attention->keys - key);
        const Block of_values = {head->block.batch,  key,          key + keys, 0,
                                 attention->columns, head->values, 0};
        TRY(fetch_panels(attention->frame, attention->value, of_values));
        const Tile mixing = {.left = head->scores,
                             .right = head->values,
                             .depth = keys,
                             .result = sums,
                             .accumulates = true};
        multiply_across(mixing, 1, attention->columns);
    }
    return NULL;
}

static Error attend(const Work *work, Head *head) {
    const Attention *const attention = work->attention;
    const Block block = head->block;
    const Block of_queries = {block.batch,      block.row,     block.row_end,   0,
                              attention->depth, head->queries, attention->depth};
    if (attention->keys > 0) {
        TRY(fetch_rows(attention->frame, attention->query, of_queries));
    }
    for (int64_t key = 0; key < attention->keys; key += SLICE_KEYS) {
        TRY(attend_to_slice(work, head, key, smaller(SLICE_KEYS, attention->keys - key)));
    }
    const float *of_nothing = NULL;
    for (int64_t row = 0; row < block.row_end - block.row; row++) {
        float *const sums = block.tile + (row * block.tile_stride);
        // The total is 0 if all scores are -inf, and NaN if any is NaN or +inf.
        if (attention->keys > 0 && (!attention->is_guarded || head->totals[row] > 0)) {
            scale_row(sums, block.tile_stride, 1.0F / head->totals[row]);
        } else if (of_nothing) {
            __builtin_memcpy(sums, of_nothing, (size_t)block.tile_stride * sizeof(float));
        } else {
            TRY(mix_nothing(work, head, sums));
            of_nothing = sums;
        }
    }
    return attention->epilogue(attention->frame, &block);
}

static Error attend_in_blocks(const void *shared, int64_t number) {
    const Work *const work = shared;
    const Attention *const attention = work->attention;
    const int64_t row_block = number % work->row_blocks;
    Head head;
    head.block = (Block){.batch = number / work->row_blocks * work->batches_per_task,
                         .row = part_start(attention->rows, work->row_blocks, row_block),
                         .row_end = part_start(attention->rows, work->row_blocks, row_block + 1),
                         .column_end = attention->columns,
                         .tile_stride = whole_panels(attention->columns)};
    const int64_t rows = head.block.row_end - head.block.row;
    const int64_t keys = whole_panels(smaller(SLICE_KEYS, attention->keys));
    const int64_t width = head.block.tile_stride;
    head.block.tile =
        allocate_floats(((rows + keys) * (attention->depth + width)) + (TILE_ROWS * keys));
    if (!head.block.tile) {
        return OUT_OF_MEMORY;
    }
    head.keys = head.block.tile + (rows * width);
    head.values = head.keys + (keys * attention->depth);
    head.scores = head.values + (keys * width);
    head.queries = head.scores + (TILE_ROWS * keys);
    const int64_t batch_end =
        smaller(head.block.batch + work->batches_per_task, attention->batches);
    Error error = NULL;
    for (; head.block.batch < batch_end && !error; head.block.batch++) {
        error = attend(work, &head);
    }
    free(head.block.tile);
    return error;
}

Error run_attention(Call *call, const Attention *attention) {
    if (attention->batches == 0 || attention->rows == 0 || attention->columns == 0) {
        return NULL;
    }
    if (attention->depth > INT32_MAX || attention->columns > INT32_MAX) {
        return OUT_OF_MEMORY;
    }
    const int64_t each = smaller(attention->rows + TILE_ROWS, TASK_WORK) *
                         smaller(attention->keys + PANEL, TASK_WORK) *
                         smaller(attention->depth + attention->columns, TASK_WORK);
    const Work work = {attention, divide_upwards(attention->rows, BLOCK_ROWS),
                       divide_upwards(TASK_WORK, each)};
    const int64_t groups = divide_upwards(attention->batches, work.batches_per_task);
    return run_tasks(call, attend_in_blocks, &work, groups * work.row_blocks);
}
