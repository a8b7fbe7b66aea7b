// A matmul with weights that were packed at compile time.
//
// A task is a block of rows by TILE_COLUMNS columns. It goes through the depth in slices, so that a
// slice of the weights stays in the second-level cache while every tile of rows uses it. Meanwhile
// the tiles prefetch the next slice, so the weights arrive from memory behind the arithmetic.
#include <stdlib.h>

#include "tile.h"

#define BLOCK_ROWS 258
// Two slices, this one and the next, take 384 KiB. Cores with AVX2 alone have less cache.
#define SLICE_DEPTH (LANES == 16 ? 768 : 384)
#define BLOCK_PANELS (TILE_COLUMNS / PANEL)
// Below this many multiplications, waking a thread costs more than it gains.
#define PARALLEL_WORK (1 << 17)
// A prologue computes about this many floats at a time.
#define PROLOGUE_FLOATS (1 << 20)

// The rows from `first_row` on, whose left operand is at hand.
typedef struct {
    const Linear *linear;
    const float *left;
    int64_t first_row;
    int64_t rows;
    int64_t row_blocks;
    int64_t column_blocks;
} Work;

// A slice of a block's weights: `depth` rows of each of its panels.
typedef struct {
    const float *weights;
    int64_t depth;
} Slice;

// The slice of the block at `column` that starts at `k`.
static Slice slice_at(const Linear *linear, int64_t column, int64_t k) {
    const int64_t rest = linear->depth - k;
    const int64_t even = whole_panels(divide_upwards(rest, divide_upwards(rest, SLICE_DEPTH)));
    return (Slice){linear->weights + (column * linear->depth) + (k * PANEL), smaller(even, rest)};
}

static Error multiply_block(const void *shared, int64_t number) {
    const Work *const work = shared;
    const Linear *const linear = work->linear;
    const int64_t depth = linear->depth;
    const int64_t row_block = number / work->column_blocks;
    const int64_t first = part_start(work->rows, work->row_blocks, row_block);
    const int64_t rows = part_start(work->rows, work->row_blocks, row_block + 1) - first;
    const int64_t column = number % work->column_blocks * TILE_COLUMNS;
    const int64_t column_end = smaller(column + TILE_COLUMNS, linear->columns);
    const int64_t tiles = divide_upwards(rows, TILE_ROWS);
    const int64_t short_rows = rows / tiles;
    const int64_t tall_tiles = rows % tiles;
    // Each tile prefetches one of this many shares of a panel of the next slice.
    const int64_t shares = tiles < BLOCK_PANELS ? 1 : tiles / BLOCK_PANELS;
    _Alignas(CACHE_LINE) float sums[BLOCK_ROWS * TILE_COLUMNS];

    Slice slice = slice_at(linear, column, 0);
    for (int64_t k = 0; k < depth;) {
        const bool is_last = k + slice.depth == depth;
        const Slice next = is_last
                               ? slice_at(linear, column_end < linear->columns ? column_end : 0, 0)
                               : slice_at(linear, column, k + slice.depth);
        const int64_t step =
            smaller(CACHE_LINE, divide_upwards(next.depth * CACHE_LINE, shares * slice.depth));
        Tile tile = {.left_stride = depth,
                     .right = slice.weights,
                     .panel_stride = depth * PANEL,
                     .depth = slice.depth,
                     .result_stride = TILE_COLUMNS,
                     .accumulates = k > 0,
                     .ahead_step = (uintptr_t)step};
        for (int64_t each = 0, row = 0; each < tiles; each++) {
            const int64_t height = short_rows + (each < tall_tiles);
            const int64_t share = smaller(each / BLOCK_PANELS, shares - 1);
            tile.left = work->left + ((first + row) * depth) + k;
            tile.result = slice.depth == depth ? sums : sums + (row * TILE_COLUMNS);
            tile.ahead =
                (uintptr_t)next.weights + (uintptr_t)((each % BLOCK_PANELS * depth * CACHE_LINE) +
                                                      (share * step * slice.depth));
            const int64_t top = work->first_row + first + row;
            const Block block = {0,          top,         top + height, column,
                                 column_end, tile.result, TILE_COLUMNS};
            if (is_last && linear->prefetch_epilogue) {
                linear->prefetch_epilogue(linear->frame, &block);
            }
            multiply_tile(&tile, height, column_end - column);
            if (is_last) {
                TRY(linear->epilogue(linear->frame, &block));
            }
            row += height;
        }
        k += slice.depth;
        slice = next;
    }
    return NULL;
}

static Error multiply_rows(Call *call, Work work) {
    work.row_blocks = divide_upwards(work.rows, BLOCK_ROWS);
    work.column_blocks = divide_upwards(work.linear->columns, TILE_COLUMNS);
    const int64_t tasks = work.row_blocks * work.column_blocks;
    if (work.linear->depth * work.linear->columns >= PARALLEL_WORK / work.rows) {
        return run_tasks(call, multiply_block, &work, tasks);
    }
    for (int64_t number = 0; number < tasks; number++) {
        TRY(multiply_block(&work, number));
    }
    return NULL;
}

// Adapts the prologue to `run_nest`, which knows nothing of tiles.
static Error compute_left(const void *shared, const Block *block) {
    const Work *const work = shared;
    Block placed = *block;
    placed.row += work->first_row;
    placed.row_end += work->first_row;
    placed.tile_stride = work->linear->depth;
    placed.tile = (float *)work->left + (block->row * placed.tile_stride) + block->column;
    return work->linear->prologue(work->linear->frame, &placed);
}

Error run_linear(Call *call, const Linear *linear) {
    if (linear->rows == 0) {
        return NULL;
    }
    Work work = {.linear = linear, .left = linear->left, .rows = linear->rows};
    if (linear->is_in_place) {
        return multiply_rows(call, work);
    }
    const int64_t most_rows =
        divide_upwards(PROLOGUE_FLOATS / BLOCK_ROWS, linear->depth) * BLOCK_ROWS;
    const int64_t rounds = divide_upwards(linear->rows, most_rows);
    float *const left = allocate_floats(divide_upwards(linear->rows, rounds) * linear->depth);
    Error error = left ? NULL : OUT_OF_MEMORY;
    work.left = left;
    for (int64_t round = 0; round < rounds && !error; round++) {
        work.first_row = part_start(linear->rows, rounds, round);
        work.rows = part_start(linear->rows, rounds, round + 1) - work.first_row;
        error = run_nest(call, &(Nest){&work, compute_left, work.rows, linear->depth, 8, false});
        error = error ? error : multiply_rows(call, work);
    }
    free(left);
    return error;
}
