#include "cut.h"

#include "tile.h"

// Less work than this is done before another thread has joined in.
#define SHARED_CYCLES (1 << 15)
// Less than this does not pay for one more thread.
#define LEAST_TASK_CYCLES (1 << 12)
// Beside this much, handing out a task costs nothing.
#define MOST_TASK_CYCLES (1 << 15)
// Threads finish together only if each has several tasks.
#define TASKS_PER_THREAD 4
// Threads start at different times, so the last one ends this share of a task after the others.
#define LATENESS 0.25
#define CYCLES_TO_START_TASK 300

static int64_t threads_for(const Call *call, double total) {
    return total < SHARED_CYCLES
               ? 1
               : (int64_t)__builtin_fmin((double)thread_count(call), total / LEAST_TASK_CYCLES);
}

int64_t task_cycles(const Call *call, double total) {
    const int64_t threads = threads_for(call, total);
    const double share = total / (double)(TASKS_PER_THREAD * threads);
    return threads == 1 || share > MOST_TASK_CYCLES ? MOST_TASK_CYCLES
                                                    : larger((int64_t)share, LEAST_TASK_CYCLES);
}

static double block_cycles(const Product *product, int64_t rows, int64_t columns) {
    const double width = (double)whole_panels(smaller(columns, product->columns));
    return ((double)rows * ((width * product->element_cycles) + product->row_cycles)) +
           (width * product->column_cycles) + CYCLES_TO_START_TASK;
}

// `cut` with blocks of that many columns and, within the product's limits, of that many rows.
static Cut with_blocks(const Product *product, Cut cut, int64_t row_blocks, int64_t columns) {
    cut.row_blocks = smaller(larger(row_blocks, divide_upwards(cut.rows, product->most_rows)),
                             divide_upwards(cut.rows, TILE_ROWS));
    cut.block_columns = columns;
    cut.column_blocks = divide_upwards(cut.columns, columns);
    cut.tasks = divide_upwards(cut.batches, cut.task_batches) * cut.row_blocks * cut.column_blocks;
    return cut;
}

// The threads take the tasks in waves, of which the last may leave some of them idle.
static double cycles_to_finish(const Product *product, const Cut *cut) {
    const int64_t tiles = divide_upwards(divide_upwards(cut->rows, TILE_ROWS), cut->row_blocks);
    return ((double)divide_upwards(cut->tasks, cut->threads) + LATENESS) *
           block_cycles(product, smaller(tiles * TILE_ROWS, cut->rows), cut->block_columns);
}

Cut cut_product(const Call *call, const Product *product) {
    const double each = block_cycles(product, product->rows, product->columns);
    const double total = each * (double)product->batches;
    Cut best = {.batches = product->batches,
                .rows = product->rows,
                .columns = product->columns,
                .task_batches = 1 + (int64_t)((double)task_cycles(call, total) / each),
                .threads = threads_for(call, total),
                .is_shared = total >= SHARED_CYCLES};
    best = with_blocks(product, best, 1, product->most_columns);
    if (best.threads == 1 || best.task_batches > 1 || best.tasks == 0) {
        return best;
    }
    double least = cycles_to_finish(product, &best);
    for (int64_t columns = product->most_columns; columns >= product->least_columns; columns /= 2) {
        const Cut coarsest = with_blocks(product, best, 1, columns);
        const int64_t across = coarsest.tasks / coarsest.row_blocks;
        const int64_t fewest = divide_upwards(coarsest.tasks, best.threads);
        // For each number of waves, the finest cut that has no more.
        for (int64_t waves = fewest; waves < fewest + TASKS_PER_THREAD; waves++) {
            const Cut cut = with_blocks(product, best, waves * best.threads / across, columns);
            const double cycles = cycles_to_finish(product, &cut);
            if (cycles < least) {
                least = cycles;
                best = cut;
            }
        }
    }
    return best;
}

Block block_of_task(const Cut *cut, int64_t number) {
    const int64_t band = number / cut->column_blocks;
    const int64_t row_block = band % cut->row_blocks;
    const int64_t tiles = divide_upwards(cut->rows, TILE_ROWS);
    const int64_t column = number % cut->column_blocks * cut->block_columns;
    return (Block){
        .batch = band / cut->row_blocks * cut->task_batches,
        .row = part_start(cut->rows, tiles, part_start(tiles, cut->row_blocks, row_block)),
        .row_end = part_start(cut->rows, tiles, part_start(tiles, cut->row_blocks, row_block + 1)),
        .column = column,
        .column_end = smaller(column + cut->block_columns, cut->columns)};
}

Error run_cut(Call *call, const Cut *cut, Task task, const void *work) {
    if (cut->is_shared) {
        return run_tasks(call, task, work, cut->tasks);
    }
    for (int64_t number = 0; number < cut->tasks; number++) {
        TRY(task(work, number));
    }
    return NULL;
}
