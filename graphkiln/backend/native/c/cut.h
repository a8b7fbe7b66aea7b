// How work is cut into tasks for the session's threads.
//
// A kernel may only cut between elements of its result. Each is then computed by the same
// operations in the same order, however many threads there are.
#pragma once

#include "library.h"

// About the cycles that a task should take, of work that takes `total` and can be cut anywhere.
int64_t task_cycles(const Call *call, double total);

// The same in bytes, for work that does little but move `total` of them.
INLINE int64_t task_bytes(const Call *call, int64_t total) {
    const int64_t bytes_per_cycle = 4;
    return bytes_per_cycle * task_cycles(call, (double)total / (double)bytes_per_cycle);
}

// The result of a batch of matmuls, and the blocks of it that a kernel can take.
typedef struct {
    int64_t batches;
    int64_t rows;
    int64_t columns;
    // A multiple of TILE_ROWS.
    int64_t most_rows;
    // A block has `most_columns`, or that halved as long as `least_columns` remain.
    int64_t most_columns;
    int64_t least_columns;
    // About the cycles that a block takes for each of its elements, and to fetch the operands of
    // each of its rows and columns. Smaller blocks fetch more in all.
    double element_cycles;
    double row_cycles;
    double column_cycles;
} Product;

// A task is one block, in `task_batches` matrices.
typedef struct {
    int64_t batches;
    int64_t rows;
    int64_t columns;
    int64_t task_batches;
    int64_t row_blocks;
    int64_t block_columns;
    int64_t column_blocks;
    int64_t tasks;
    int64_t threads;
    // Whether the work is worth a parallel loop.
    bool is_shared;
} Cut;

// The cut with which the threads finish soonest. The product must have rows.
Cut cut_product(const Call *call, const Product *product);

// A task's block in the first of its matrices, without a tile. Rows are cut where
// `part_start` would cut all of them into tiles.
Block block_of_task(const Cut *cut, int64_t number);

Error run_cut(Call *call, const Cut *cut, Task task, const void *work);
