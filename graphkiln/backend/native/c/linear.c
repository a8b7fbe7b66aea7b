// A matmul with weights that were packed at compile time.
//
// A task is a block of rows by up to TILE_COLUMNS columns. It goes through the depth in slices, so
// that a slice of the weights stays in the second-level cache while every tile of rows uses it.
// Meanwhile the tiles prefetch the next slice, so the weights arrive behind the arithmetic.
//
// In reduced precision the left operand is rounded first, and the depth is counted in words. Narrow
// weights are widened a slice at a time, or for a few rows in the registers.
#include "cut.h"
#include "narrow.h"
#include "reduced_words.h"

#define BLOCK_ROWS 258
// Two slices, this one and the next, take 384 KiB. Cores with AVX2 alone have less cache.
#define SLICE_DEPTH (LANES == 16 ? 768 : 384)
// A prologue computes about this many floats at a time.
#define PROLOGUE_FLOATS (1 << 20)

// The rows from `first_row` on, whose left operand is at hand.
typedef struct {
    const Linear *linear;
    int64_t depth;
    const float *left;
    int64_t first_row;
    int64_t rows;
    Cut cut;
} Work;

// A slice of a block's weights: `depth` rows of each of its panels.
typedef struct {
    const float *weights;
    int64_t depth;
} Slice;

// The slice of the block at `column` that starts at `k`.
static Slice slice_at(const Work *work, int64_t column, int64_t k) {
    const Linear *const linear = work->linear;
    const int64_t unit = linear->reduction ? linear->reduction->part_words : PANEL;
    const int64_t rest = work->depth - k;
    const int64_t slices = divide_upwards(rest, SLICE_DEPTH + (linear->reduction ? unit : 0));
    const int64_t even = divide_upwards(rest, slices * unit) * unit;
    const int64_t start = linear->storage == AS_FLOAT32
                              ? (column * work->depth) + (k * PANEL)
                              : (((column / TILE_COLUMNS * work->depth) + k) * NARROW_ROW) +
                                    (column % TILE_COLUMNS / 2);
    return (Slice){(const float *)linear->weights + start, smaller(even, rest)};
}

// A step of decoding, which does little but wait for its weights.
static Error multiply_few_rows(const void *shared, int64_t number) {
    const Work *const work = shared;
    const Linear *const linear = work->linear;
    _Alignas(CACHE_LINE) float sums[FEW_ROWS * TILE_COLUMNS];
    Block block = block_of_task(&work->cut, number);
    for (int64_t k = 0; k < work->depth;) {
        const Slice slice = slice_at(work, block.column, k);
        const Tile tile = {.left = work->left + k,
                           .left_stride = work->depth,
                           .right = slice.weights,
                           .depth = slice.depth,
                           .result = sums,
                           .result_stride = TILE_COLUMNS,
                           .accumulates = k > 0};
        multiply_narrow_tile(&tile, linear->storage, work->rows, block.column_end - block.column);
        k += slice.depth;
    }
    block.row += work->first_row;
    block.row_end += work->first_row;
    block.tile = sums;
    block.tile_stride = TILE_COLUMNS;
    return linear->epilogue(linear->frame, &block);
}

// `wide` has room for a slice if the weights are narrow, and is null otherwise.
static Error multiply_slices(const Work *work, int64_t number, float *wide) {
    const Linear *const linear = work->linear;
    const Reduction *const reduction = linear->reduction;
    const int64_t depth = work->depth;
    const Block whole = block_of_task(&work->cut, number);
    const int64_t first = whole.row;
    const int64_t rows = whole.row_end - first;
    const int64_t column = whole.column;
    const int64_t column_end = whole.column_end;
    const int64_t panels = work->cut.block_columns / PANEL;
    const int64_t tiles = divide_upwards(rows, TILE_ROWS);
    // Heights go in steps of two in reduced precision.
    const int64_t unit = reduction ? 2 : 1;
    const int64_t short_rows = divide_upwards(rows, unit) / tiles * unit;
    const int64_t tall_tiles = divide_upwards(rows, unit) % tiles;
    // Each tile prefetches one of this many shares of a panel of the next slice.
    const int64_t shares = tiles < panels ? 1 : tiles / panels;
    // The next block is likely to be this thread's, unless each thread has only one.
    const int64_t next_column = column_end == linear->columns         ? 0
                                : work->cut.tasks > work->cut.threads ? column_end
                                                                      : column;
    const int64_t row_bytes = wide ? CACHE_LINE / 2 : CACHE_LINE;
    _Alignas(CACHE_LINE) float sums[BLOCK_ROWS * TILE_COLUMNS];

    Slice slice = slice_at(work, column, 0);
    for (int64_t k = 0; k < depth;) {
        const bool is_last = k + slice.depth == depth;
        const Slice next =
            is_last ? slice_at(work, next_column, 0) : slice_at(work, column, k + slice.depth);
        const int64_t step =
            smaller(CACHE_LINE, divide_upwards(next.depth * row_bytes, shares * slice.depth));
        Tile tile = {.left_stride = depth,
                     .right = slice.weights,
                     .panel_stride = depth * PANEL,
                     .depth = slice.depth,
                     .result_stride = TILE_COLUMNS,
                     .accumulates = k > 0,
                     .ahead_step = (uintptr_t)step};
        if (wide) {
            widen_panels(&tile, linear->storage, column_end - column, wide);
            tile.right = wide;
            tile.panel_stride = slice.depth * PANEL;
        }
        for (int64_t each = 0, row = 0; each < tiles; each++) {
            const int64_t height = smaller(short_rows + (each < tall_tiles ? unit : 0), rows - row);
            const int64_t share = smaller(each / panels, shares - 1);
            tile.left = work->left + ((first + row) * depth) + k;
            tile.result = slice.depth == depth ? sums : sums + (row * TILE_COLUMNS);
            tile.ahead = (uintptr_t)next.weights +
                         (uintptr_t)((each % panels * (wide ? next.depth : depth) * row_bytes) +
                                     (share * step * slice.depth));
            const int64_t top = work->first_row + first + row;
            const Block block = {0,          top,         top + height, column,
                                 column_end, tile.result, TILE_COLUMNS};
            if (is_last && linear->prefetch_epilogue) {
                linear->prefetch_epilogue(linear->frame, &block);
            }
            reduction ? reduction->multiply(reduction, &tile, height, column_end - column)
                      : multiply_tile(&tile, height, column_end - column);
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

static Error multiply_block(const void *shared, int64_t number) {
    const Work *const work = shared;
    if (work->linear->storage == AS_FLOAT32) {
        return multiply_slices(work, number, NULL);
    }
    float *const wide = allocate_floats(smaller(work->depth, SLICE_DEPTH) * TILE_COLUMNS);
    const Error error = wide ? multiply_slices(work, number, wide) : OUT_OF_MEMORY;
    release_scratch(wide);
    return error;
}

static Error multiply_rows(Call *call, Work work) {
    const double depth = (double)work.depth;
    const bool is_few = work.linear->storage != AS_FLOAT32 && work.rows <= FEW_ROWS;
    work.cut = cut_product(call, &(Product){.batches = 1,
                                            .rows = work.rows,
                                            .columns = work.linear->columns,
                                            .most_rows = BLOCK_ROWS,
                                            .most_columns = TILE_COLUMNS,
                                            .least_columns = is_few ? TILE_COLUMNS : LEAST_COLUMNS,
                                            .element_cycles = depth * MULTIPLY_CYCLES,
                                            .row_cycles = depth * READ_CYCLES,
                                            .column_cycles = depth * READ_CYCLES});
    return run_cut(call, &work.cut, is_few ? multiply_few_rows : multiply_block, &work);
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

// The same for whole rows, which are rounded a few at a time while they are in the cache.
static Error round_left(const void *shared, const Block *block) {
    const Work *const work = shared;
    const Linear *const linear = work->linear;
    const int64_t depth = linear->depth;
    float *const computed = linear->is_in_place ? NULL : allocate_floats(LANES * depth);
    Error error = linear->is_in_place || computed ? NULL : OUT_OF_MEMORY;
    for (int64_t row = block->row * LANES; row < block->row_end * LANES && !error; row += LANES) {
        const int64_t first = work->first_row + row;
        const Rows rows = {computed ? computed : linear->left + (first * depth), depth,
                           (float *)work->left + (row * work->depth),
                           smaller(LANES, work->rows - row)};
        if (computed) {
            const Block placed = {0, first, first + rows.count, 0, depth, computed, depth};
            error = linear->prologue(linear->frame, &placed);
        }
        if (!error) {
            linear->reduction->round_rows(linear->reduction, rows);
        }
    }
    release_scratch(computed);
    return error;
}

static Nest nest_of_left(const Work *work) {
    const int64_t depth = work->linear->depth;
    if (work->linear->reduction) {
        return (Nest){work, round_left, divide_upwards(work->rows, LANES), 1, 4 * depth, false};
    }
    return (Nest){work, compute_left, work->rows, depth, 8, false};
}

Error run_linear(Call *call, const Linear *linear) {
    if (linear->rows == 0) {
        return NULL;
    }
    Work work = {.linear = linear,
                 .depth = linear->reduction ? linear->reduction->words : linear->depth,
                 .left = linear->left,
                 .rows = linear->rows};
    if (linear->is_in_place && !linear->reduction) {
        return multiply_rows(call, work);
    }
    const int64_t most_rows = divide_upwards(PROLOGUE_FLOATS / BLOCK_ROWS, work.depth) * BLOCK_ROWS;
    const int64_t rounds = divide_upwards(linear->rows, most_rows);
    float *const left = allocate_floats(divide_upwards(linear->rows, rounds) * work.depth);
    Error error = left ? NULL : OUT_OF_MEMORY;
    work.left = left;
    for (int64_t round = 0; round < rounds && !error; round++) {
        work.first_row = part_start(linear->rows, rounds, round);
        work.rows = part_start(linear->rows, rounds, round + 1) - work.first_row;
        const Nest nest = nest_of_left(&work);
        error = run_nest(call, &nest);
        error = error ? error : multiply_rows(call, work);
    }
    release_scratch(left);
    return error;
}
