// A batch of matmuls whose operands are both computed at run time.
//
// A task is one block of the result, in as many matrices as make it worth a thread's while. It
// packs the slices of the operands that it needs into scratch space of its own.
#include "cut.h"
#include "tile.h"

#define BLOCK_ROWS 192
#define BLOCK_COLUMNS 256
#define SLICE_DEPTH 256

typedef struct {
    const Matmul *matmul;
    Cut cut;
} Work;

static Error multiply_block(const Work *work, Block block, float *left, float *right) {
    const Matmul *const matmul = work->matmul;
    const int64_t rows = block.row_end - block.row;
    const int64_t columns = block.column_end - block.column;
    const int64_t tiles = divide_upwards(rows, TILE_ROWS);
    // With no depth at all, one empty slice writes the zeros.
    for (int64_t k = 0; k == 0 || k < matmul->depth; k += SLICE_DEPTH) {
        const int64_t depth = smaller(SLICE_DEPTH, matmul->depth - k);
        const Block of_left = {block.batch, block.row, block.row_end, k, k + depth, left, depth};
        const Block of_right = {block.batch,      k,     k + depth, block.column,
                                block.column_end, right, 0};
        TRY(fetch_rows(matmul->frame, matmul->left, of_left));
        TRY(fetch_panels(matmul->frame, matmul->right, of_right));
        for (int64_t column = 0; column < columns; column += TILE_COLUMNS) {
            for (int64_t each = 0, row = 0; each < tiles; each++) {
                const int64_t row_end = part_start(rows, tiles, each + 1);
                const Tile tile = {.left = left + (row * depth),
                                   .left_stride = depth,
                                   .right = right + (column * depth),
                                   .panel_stride = depth * PANEL,
                                   .depth = depth,
                                   .result = block.tile + (row * block.tile_stride) + column,
                                   .result_stride = block.tile_stride,
                                   .accumulates = k > 0,
                                   .ahead = (uintptr_t)right};
                multiply_tile(&tile, row_end - row, smaller(TILE_COLUMNS, columns - column));
                row = row_end;
            }
        }
    }
    return matmul->epilogue(matmul->frame, &block);
}

static Error multiply_blocks(const void *shared, int64_t number) {
    const Work *const work = shared;
    const Matmul *const matmul = work->matmul;
    Block block = block_of_task(&work->cut, number);
    block.tile_stride = whole_panels(block.column_end - block.column);
    const int64_t rows = block.row_end - block.row;
    const int64_t depth = smaller(SLICE_DEPTH, matmul->depth);
    block.tile = allocate_floats(((rows + depth) * block.tile_stride) + (rows * depth));
    if (!block.tile) {
        return OUT_OF_MEMORY;
    }
    float *const right = block.tile + (rows * block.tile_stride);
    float *const left = right + (depth * block.tile_stride);
    const int64_t batch_end = smaller(block.batch + work->cut.task_batches, matmul->batches);
    Error error = NULL;
    for (; block.batch < batch_end && !error; block.batch++) {
        error = multiply_block(work, block, left, right);
    }
    release_scratch(block.tile);
    return error;
}

Error run_matmul(Call *call, const Matmul *matmul) {
    if (matmul->batches == 0 || matmul->rows == 0 || matmul->columns == 0) {
        return NULL;
    }
    // The epilogue takes about as long as a panel's depth.
    const double depth = (double)matmul->depth + PANEL;
    const Work work = {matmul,
                       cut_product(call, &(Product){.batches = matmul->batches,
                                                    .rows = matmul->rows,
                                                    .columns = matmul->columns,
                                                    .most_rows = BLOCK_ROWS,
                                                    .most_columns = BLOCK_COLUMNS,
                                                    .least_columns = LEAST_COLUMNS,
                                                    .element_cycles = depth * MULTIPLY_CYCLES,
                                                    .row_cycles = depth * PACK_CYCLES,
                                                    .column_cycles = depth * PACK_CYCLES})};
    return run_cut(call, &work.cut, multiply_blocks, &work);
}
