// Cuts a loop nest into blocks for the session's threads.
#include "cut.h"

#define STRIDED_COLUMNS 64

typedef struct {
    const Nest *nest;
    int64_t block_rows;
    int64_t block_columns;
    int64_t column_blocks;
} Work;

static Error run_block(const void *shared, int64_t number) {
    const Work *const work = shared;
    Block block = {.row = number / work->column_blocks * work->block_rows,
                   .column = number % work->column_blocks * work->block_columns};
    block.row_end = smaller(block.row + work->block_rows, work->nest->rows);
    block.column_end = smaller(block.column + work->block_columns, work->nest->columns);
    return work->nest->nest(work->nest->frame, &block);
}

Error run_nest(Call *call, const Nest *nest) {
    const int64_t rows = nest->rows;
    const int64_t columns = nest->columns;
    if (rows == 0 || columns == 0) {
        return NULL;
    }
    const int64_t cycles = task_cycles(call, (double)rows * (double)divide_upwards(columns, LANES) *
                                                 (double)nest->cost);
    const int64_t vectors = divide_upwards(cycles, smaller(nest->cost, cycles));
    // Blocks are whole cache lines wide, so that two threads seldom write to one.
    const int64_t widest = nest->is_strided && rows > 1
                               ? STRIDED_COLUMNS
                               : divide_upwards(vectors * LANES, PANEL) * PANEL;
    Work work = {.nest = nest};
    work.block_columns = smaller(columns, widest);
    work.block_rows = divide_upwards(vectors, divide_upwards(work.block_columns, LANES));
    work.column_blocks = divide_upwards(columns, work.block_columns);
    return run_tasks(call, run_block, &work,
                     divide_upwards(rows, work.block_rows) * work.column_blocks);
}
