// Attention that never stores its scores.
//
// A task is a block of queries of one head. It packs a slice of the keys and values, and takes each
// tile of queries through both matmuls while the tile's scores are in the first-level cache. Each
// row keeps its greatest score so far, and rescales its sums when a later slice has a greater one.
#include "attention.h"
#include "cut.h"

#define BLOCK_ROWS 768
// Turning a score into a weight takes as long as this many multiplications.
#define WEIGHING 32

typedef struct {
    const Attention *attention;
    const Rounding *rounding;
    Cut cut;
} Work;

// One task's scratch space. Its block's tile holds the weighted sums of the values.
typedef struct {
    Block block;
    float *keys;
    float *values;
    float *scores;
    float *queries;
    // The room of `Rounding`.
    void *rounded;
    // For each row, a power of two by which its weights are multiplied.
    float headrooms[BLOCK_ROWS];
    float peaks[BLOCK_ROWS];
    float totals[BLOCK_ROWS];
} Head;

static void scale_row(float *row, int64_t width, f32v factor) {
    for (int64_t column = 0; column < width; column += LANES) {
        store_all(row + column, load_all(row + column) * factor);
    }
}

// The greatest of a row's scores and `floor`. The spare columns of its last panel become -inf.
INLINE float find_peak(float *scores, int64_t keys, float floor) {
    const int64_t width = whole_panels(keys);
    f32v peaks[2] = {floor, floor};
    int64_t key = 0;
    for (; key + (2 * LANES) <= keys; key += 2 * LANES) {
        peaks[0] = above(load_all(scores + key), peaks[0]);
        peaks[1] = above(load_all(scores + key + LANES), peaks[1]);
    }
    for (; key < width; key += LANES) {
        const boolv is_key = LANE_NUMBERS < (int32_t)(keys - key);
        const f32v score = choose(is_key, load_all(scores + key), (f32v)-INF);
        store_all(scores + key, score);
        peaks[0] = above(score, peaks[0]);
    }
    return greatest_of_lanes(above(peaks[0], peaks[1]))[0];
}

// Turns a tile's scores into weights. All peaks come first, so that no row waits for its own.
static void weigh(Head *head, int64_t first, int64_t rows, int64_t keys, bool is_first_slice) {
    const int64_t width = whole_panels(keys);
    float peaks[TILE_ROWS];
    for (int64_t row = 0; row < rows; row++) {
        // A finite floor keeps a slice that is all -inf from giving NaN.
        const float floor = is_first_slice ? -__FLT_MAX__ : head->peaks[first + row];
        peaks[row] = find_peak(head->scores + (row * width), keys, floor);
    }
    for (int64_t row = 0; row < rows; row++) {
        float *const scores = head->scores + (row * width);
        const f32v peak = peaks[row];
        f32v totals = 0;
#pragma unroll 2
        for (int64_t key = 0; key < width; key += LANES) {
            const f32v weight = attention_weight(load_all(scores + key) - peak);
            store_all(scores + key, weight);
            totals += weight;
        }
        const float headroom = head->headrooms[first + row];
        float total = sum_of_lanes(totals)[0] * headroom;
        if (headroom != 1) {
            scale_row(scores, width, headroom);
        }
        if (!is_first_slice) {
            const int64_t stride = head->block.tile_stride;
            const f32v shrink = attention_weight(head->peaks[first + row] - peak);
            scale_row(head->block.tile + ((first + row) * stride), stride, shrink);
            total += head->totals[first + row] * shrink[0];
        }
        head->peaks[first + row] = peaks[row];
        head->totals[first + row] = total;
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

static void prefetch_operand(const void *frame, Operand operand, Block block) {
    if (operand.prefetch && block.row < block.row_end && block.column < block.column_end) {
        const Block turned = {
            block.batch, block.column, block.column_end, block.row, block.row_end, NULL, 0};
        operand.prefetch(frame, operand.is_transposed ? &turned : &block);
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
    const Rounding *const rounding = work->rounding;
    if (rounding) {
        rounding->take_slice(head->rounded, head->keys, head->values, keys);
    }
    // Each tile prefetches a share of what this thread is likely to need next.
    const bool is_last = key + keys == attention->keys;
    const bool ends_batch = is_last && block.row_end == attention->rows;
    const int64_t next_batch = smaller(block.batch + ends_batch, attention->batches - 1);
    const int64_t next_row = ends_batch ? 0 : block.row_end;
    const int64_t next_key = is_last ? 0 : key + keys;
    const int64_t next_end = smaller(next_key + SLICE_KEYS, attention->keys);
    const int64_t share = divide_upwards(next_end - next_key, tiles);
    for (int64_t each = 0, row = 0; each < tiles; each++) {
        const int64_t row_end =
            rounding ? smaller(row + TILE_ROWS, rows) : part_start(rows, tiles, each + 1);
        const int64_t from = next_key + (each * share);
        const int64_t to = smaller(from + share, next_end);
        prefetch_operand(attention->frame, attention->key,
                         (Block){next_batch, 0, depth, from, to, NULL, 0});
        const Tile scoring = {.left = head->queries + (row * depth),
                              .left_stride = depth,
                              .right = head->keys,
                              .depth = depth,
                              .result = head->scores,
                              .result_stride = whole_panels(keys)};
        rounding ? rounding->score(head->rounded, scoring, row, row_end - row)
                 : multiply_across(scoring, row_end - row, keys);
        if (attention->scores) {
            const Block scored = {block.batch, block.row + row, block.row + row_end, key,
                                  key + keys,  head->scores,    whole_panels(keys)};
            TRY(attention->scores(attention->frame, &scored));
        }
        if (is_last) {
            const Block next = {
                next_batch, next_row + row, smaller(next_row + row_end, attention->rows),
                0,          depth,          NULL,
                0};
            const Block own = {
                block.batch, block.row + row, block.row + row_end, 0, attention->columns, NULL, 0};
            prefetch_operand(attention->frame, attention->query, next);
            prefetch_operand(attention->frame, (Operand){.prefetch = attention->prefetch_epilogue},
                             own);
        }
        weigh(head, row, row_end - row, keys, key == 0);
        prefetch_operand(attention->frame, attention->value,
                         (Block){next_batch, from, to, 0, attention->columns, NULL, 0});
        const Tile mixing = {.left = head->scores,
                             .left_stride = whole_panels(keys),
                             .right = head->values,
                             .depth = keys,
                             .result = block.tile + (row * block.tile_stride),
                             .result_stride = block.tile_stride,
                             .accumulates = key > 0};
        rounding ? rounding->mix(head->rounded, mixing, row_end - row)
                 : multiply_across(mixing, row_end - row, attention->columns);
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

static Error attend_to_slices(const Work *work, Head *head) {
    for (int64_t key = 0; key < work->attention->keys; key += SLICE_KEYS) {
        TRY(attend_to_slice(work, head, key, smaller(SLICE_KEYS, work->attention->keys - key)));
    }
    return NULL;
}

static bool are_finite(const float *sums, int64_t count) {
    boolv is_finite = -1;
    for (int64_t i = 0; i < count; i += LANES) {
        is_finite &= magnitude(load_all(sums + i)) < INF;
    }
    return lanes_of(is_finite) == ALL_LANES;
}

// A row's weights add up to as much as there are keys, so a sum can overflow where the average does
// not. Then they are made to add up to less than 1. That can change the last bits of a row, so the
// others of its block are left as they are.
static Error mend_overflows(const Work *work, Head *head) {
    const Block block = head->block;
    const int bits = 64 - __builtin_clzll((uint64_t)work->attention->keys);
    for (int64_t row = 0; row < block.row_end - block.row; row++) {
        if (!are_finite(block.tile + (row * block.tile_stride), block.tile_stride)) {
            head->headrooms[row] = power_of_two(-bits)[0];
        }
    }
    return attend_to_slices(work, head);
}

static Error attend(const Work *work, Head *head) {
    const Attention *const attention = work->attention;
    const Block block = head->block;
    const Block of_queries = {block.batch,      block.row,     block.row_end,   0,
                              attention->depth, head->queries, attention->depth};
    if (attention->keys > 0) {
        TRY(fetch_rows(attention->frame, attention->query, of_queries));
        if (work->rounding) {
            work->rounding->take_queries(head->rounded, attention, head->queries,
                                         block.row_end - block.row);
        }
        for (int64_t row = 0; row < block.row_end - block.row; row++) {
            head->headrooms[row] = 1;
        }
        TRY(attend_to_slices(work, head));
        if (!are_finite(block.tile, (block.row_end - block.row) * block.tile_stride)) {
            TRY(mend_overflows(work, head));
        }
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
    Head head;
    head.block = block_of_task(&work->cut, number);
    head.block.tile_stride = whole_panels(attention->columns);
    const int64_t rows = head.block.row_end - head.block.row;
    const int64_t keys = whole_panels(smaller(SLICE_KEYS, attention->keys));
    const int64_t width = head.block.tile_stride;
    const int64_t floats =
        whole_panels(((rows + keys) * (attention->depth + width)) + (TILE_ROWS * keys));
    head.block.tile =
        allocate_floats(floats + (work->rounding ? work->rounding->room(attention, rows) : 0));
    if (!head.block.tile) {
        return OUT_OF_MEMORY;
    }
    head.keys = head.block.tile + (rows * width);
    head.values = head.keys + (keys * attention->depth);
    head.scores = head.values + (keys * width);
    head.queries = head.scores + (TILE_ROWS * keys);
    head.rounded = head.block.tile + floats;
    const int64_t batch_end =
        smaller(head.block.batch + work->cut.task_batches, attention->batches);
    Error error = NULL;
    for (; head.block.batch < batch_end && !error; head.block.batch++) {
        error = attend(work, &head);
    }
    release_scratch(head.block.tile);
    return error;
}

Error attend_with(Call *call, const Attention *attention, const Rounding *rounding) {
    if (attention->batches == 0 || attention->rows == 0 || attention->columns == 0) {
        return NULL;
    }
    if (attention->depth > INT32_MAX || attention->columns > INT32_MAX) {
        return OUT_OF_MEMORY;
    }
    // A block has all columns, or its scores would be computed twice.
    const double keys = (double)attention->keys + PANEL;
    const double width = (double)(attention->depth + attention->columns);
    const double per_column = keys / (double)whole_panels(attention->columns);
    const Product product = {.batches = attention->batches,
                             .rows = attention->rows,
                             .columns = attention->columns,
                             .most_rows = BLOCK_ROWS,
                             .most_columns = attention->columns,
                             .least_columns = attention->columns,
                             .row_cycles = keys * (width + WEIGHING) * MULTIPLY_CYCLES,
                             .column_cycles = per_column * width * PACK_CYCLES};
    const Work work = {attention, rounding, cut_product(call, &product)};
    return run_cut(call, &work.cut, attend_in_blocks, &work);
}

Error run_attention(Call *call, const Attention *attention) {
    return attend_with(call, attention, NULL);
}
