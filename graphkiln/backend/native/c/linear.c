// A matmul with weights that were packed at compile time.
//
// A task is a block of rows by TILE_COLUMNS columns. It goes through the depth in slices, so that a
// slice of the weights stays in the second-level cache while every tile of rows uses it. Meanwhile
// the tiles prefetch the next slice, so the weights arrive from memory behind the arithmetic.
#include <stdlib.h>

#include "tile.h"

#define BLOCK_ROWS 258
#ifndef SLICE_DEPTH
#define SLICE_DEPTH 512
#endif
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

// Each tile prefetches its share of one of the panels of the slice that starts at `slice`.
static void aim_prefetch(Tile *tile, uintptr_t slice, int64_t number, int64_t tiles) {
    const int64_t panels = TILE_COLUMNS / PANEL;
    const int64_t shares = tiles < panels ? 1 : tiles / panels;
    const int64_t step = divide_upwards(CACHE_LINE, shares);
    const int64_t share = smaller(number / panels, shares - 1);
    tile->ahead =
        slice + (uintptr_t)((number % panels * tile->panel_stride * (int64_t)sizeof(float)) +
                            (share * step * tile->depth));
    tile->ahead_step = (uintptr_t)step;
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
    const int64_t slices = divide_upwards(depth, SLICE_DEPTH);
    const int64_t slice_depth = whole_panels(divide_upwards(depth, slices));
    const float *const weights = linear->weights + (column * depth);
    const float *const next_block =
        column_end < linear->columns ? weights + (TILE_COLUMNS * depth) : linear->weights;
    _Alignas(CACHE_LINE) float sums[BLOCK_ROWS * TILE_COLUMNS];

    for (int64_t k = 0; k < depth; k += slice_depth) {
        const bool is_last = k + slice_depth >= depth;
        const float *const next = is_last ? next_block : weights + ((k + slice_depth) * PANEL);
        Tile tile = {.left_stride = depth,
                     .right = weights + (k * PANEL),
                     .panel_stride = depth * PANEL,
                     .depth = smaller(slice_depth, depth - k),
                     .result_stride = TILE_COLUMNS,
                     .accumulates = k > 0};
        for (int64_t each = 0, row = 0; each < tiles; each++) {
            const int64_t row_end = part_start(rows, tiles, each + 1);
            tile.left = work->left + ((first + row) * depth) + k;
            tile.result = slices == 1 ? sums : sums + (row * TILE_COLUMNS);
            aim_prefetch(&tile, (uintptr_t)next, each, tiles);
            multiply_tile(&tile, row_end - row, column_end - column);
            if (is_last) {
                const int64_t top = work->first_row + first;
                const Block done = {0,          top + row,   top + row_end, column,
                                    column_end, tile.result, TILE_COLUMNS};
                TRY(linear->epilogue(linear->frame, &done));
            }
            row = row_end;
        }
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
