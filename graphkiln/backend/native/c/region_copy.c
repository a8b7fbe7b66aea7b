// A strided copy, of which Transpose, Slice, Concat, Pad and their like are made.
#include <string.h>

#include "cut.h"
#include "region.h"

// A transposition uses this many floats of each cache line before it moves on.
#define STRIP 16
#define LONG_FILL 32

typedef uint32_t Four __attribute__((vector_size(16), aligned(1), may_alias));

// The last two axes of a copy. Strides count bytes.
typedef struct {
    const char *source;
    char *target;
    int64_t rows;
    int64_t columns;
    int64_t source_row;
    int64_t source_column;
    int64_t target_row;
    int64_t target_column;
} Matrix;

INLINE void copy_elements(Matrix m, size_t width) {
    if (m.columns < 4 && m.rows > m.columns) { // The inner loop should be the long one.
        m = (Matrix){m.source,        m.target,     m.columns,       m.rows,
                     m.source_column, m.source_row, m.target_column, m.target_row};
    }
    for (int64_t row = 0; row < m.rows; row++) {
        const char *const from = m.source + (row * m.source_row);
        char *const to = m.target + (row * m.target_row);
#pragma unroll 4
        for (int64_t column = 0; column < m.columns; column++) {
            memcpy(to + (column * m.target_column), from + (column * m.source_column), width);
        }
    }
}

static Matrix part_of(Matrix m, int64_t row, int64_t rows, int64_t column, int64_t columns) {
    m.source += (row * m.source_row) + (column * m.source_column);
    m.target += (row * m.target_row) + (column * m.target_column);
    m.rows = rows;
    m.columns = columns;
    return m;
}

INLINE void transpose_four(const char *from, int64_t from_stride, char *to, int64_t to_stride) {
    const Four a = *(const Four *)from;
    const Four b = *(const Four *)(from + from_stride);
    const Four c = *(const Four *)(from + (2 * from_stride));
    const Four d = *(const Four *)(from + (3 * from_stride));
    const Four ab_low = __builtin_shufflevector(a, b, 0, 4, 1, 5);
    const Four ab_high = __builtin_shufflevector(a, b, 2, 6, 3, 7);
    const Four cd_low = __builtin_shufflevector(c, d, 0, 4, 1, 5);
    const Four cd_high = __builtin_shufflevector(c, d, 2, 6, 3, 7);
    *(Four *)to = __builtin_shufflevector(ab_low, cd_low, 0, 1, 4, 5);
    *(Four *)(to + to_stride) = __builtin_shufflevector(ab_low, cd_low, 2, 3, 6, 7);
    *(Four *)(to + (2 * to_stride)) = __builtin_shufflevector(ab_high, cd_high, 0, 1, 4, 5);
    *(Four *)(to + (3 * to_stride)) = __builtin_shufflevector(ab_high, cd_high, 2, 3, 6, 7);
}

// Elements of four bytes, which lie side by side down the source's columns.
static void transpose(Matrix m) {
    const int64_t rows = m.rows / 4 * 4;
    const int64_t columns = rows ? m.columns / 4 * 4 : 0;
    for (int64_t first = 0; first < columns; first += STRIP) {
        const int64_t last = smaller(first + STRIP, columns);
        for (int64_t row = 0; row < rows; row += 4) {
            for (int64_t column = first; column < last; column += 4) {
                transpose_four(m.source + (row * 4) + (column * m.source_column), m.source_column,
                               m.target + (row * m.target_row) + (column * 4), m.target_row);
            }
        }
    }
    if (rows && columns < m.columns) {
        copy_elements(part_of(m, 0, rows, columns, m.columns - columns), 4);
    }
    if (rows < m.rows) {
        copy_elements(part_of(m, rows, m.rows - rows, 0, m.columns), 4);
    }
}

// Each row is one element many times.
static void fill(Matrix m, int64_t width) {
    const int64_t bytes = m.columns * width;
    for (int64_t row = 0; row < m.rows; row++) {
        char *const to = m.target + (row * m.target_row);
        memcpy(to, m.source + (row * m.source_row), (size_t)width);
        for (int64_t done = width; done < bytes; done *= 2) {
            memcpy(to + done, to, (size_t)smaller(done, bytes - done));
        }
    }
}

static void copy_matrix(Matrix m, int64_t width) {
    const bool is_dense = m.target_column == width;
    if (is_dense && m.source_column == width && m.columns > 4) {
        for (int64_t row = 0; row < m.rows; row++) {
            memcpy(m.target + (row * m.target_row), m.source + (row * m.source_row),
                   (size_t)(m.columns * width));
        }
    } else if (is_dense && m.source_column == 0 && m.columns >= LONG_FILL) {
        fill(m, width);
    } else if (is_dense && width == 4 && m.source_row == width) {
        transpose(m);
    } else if (width == 4) {
        copy_elements(m, 4);
    } else if (width == 8) {
        copy_elements(m, 8);
    } else if (width == 2) {
        copy_elements(m, 2);
    } else {
        copy_elements(m, 1);
    }
}

// The axes of a copy from the last to the first, as few as can be and at least two.
typedef struct {
    const Copy *copy;
    int rank;
    int64_t sizes[MAX_RANK];
    int64_t from[MAX_RANK];
    int64_t to[MAX_RANK];
    // Those of all matrices together.
    int64_t rows;
    int64_t task_rows;
    int64_t task_columns;
    int64_t column_tasks;
} Work;

static Error copy_block(const void *shared, int64_t number) {
    const Work *const work = shared;
    const int64_t column = number % work->column_tasks * work->task_columns;
    const int64_t columns = smaller(work->task_columns, work->sizes[0] - column);
    int64_t row = number / work->column_tasks * work->task_rows;
    const int64_t end = smaller(row + work->task_rows, work->rows);
    while (row < end) {
        Matrix m = {.source = work->copy->source,
                    .target = work->copy->target,
                    .source_row = work->from[1],
                    .source_column = work->from[0],
                    .target_row = work->to[1],
                    .target_column = work->to[0]};
        int64_t rest = row / work->sizes[1];
        for (int axis = 2; axis < work->rank; axis++) {
            m.source += rest % work->sizes[axis] * work->from[axis];
            m.target += rest % work->sizes[axis] * work->to[axis];
            rest /= work->sizes[axis];
        }
        const int64_t first = row % work->sizes[1];
        const int64_t rows = smaller(end - row, work->sizes[1] - first);
        copy_matrix(part_of(m, first, rows, column, columns), work->copy->width);
        row += rows;
    }
    return NULL;
}

static void swap(int64_t *list, int a, int b) {
    const int64_t first = list[a];
    list[a] = list[b];
    list[b] = first;
}

Error run_copy(Call *call, const Copy *copy) {
    const int64_t width = copy->width;
    if (width <= 0) {
        return BAD_PROGRAM;
    }
    Work work = {.copy = copy, .sizes = {1, 1}, .rows = 1};
    for (int axis = copy->rank - 1; axis >= 0; axis--) {
        const int64_t size = copy->shape[axis];
        const int64_t from = copy->source_strides[axis] * width;
        const int64_t to = copy->target_strides[axis] * width;
        const int last = work.rank - 1;
        if (size == 0) {
            return NULL;
        }
        if (last >= 0 && from == work.from[last] * work.sizes[last] &&
            to == work.to[last] * work.sizes[last]) {
            work.sizes[last] *= size;
        } else if (size > 1) {
            work.sizes[work.rank] = size;
            work.from[work.rank] = from;
            work.to[work.rank++] = to;
        }
    }
    for (int axis = 1; axis < work.rank; axis++) {
        work.rows *= work.sizes[axis];
        // The rows of a matrix run along the axis on which the source's elements are neighbours.
        if (work.from[axis] == width && work.from[0] != width) {
            swap(work.sizes, 1, axis);
            swap(work.from, 1, axis);
            swap(work.to, 1, axis);
        }
    }
    const int64_t least_rows = work.from[1] == width ? smaller(STRIP, work.rows) : 1;
    const int64_t bytes = task_bytes(call, work.rows * work.sizes[0] * width);
    work.task_columns = smaller(work.sizes[0], bytes / (width * least_rows));
    work.task_rows = bytes / (width * least_rows * work.task_columns) * least_rows;
    work.column_tasks = divide_upwards(work.sizes[0], work.task_columns);
    return run_tasks(call, copy_block, &work,
                     divide_upwards(work.rows, work.task_rows) * work.column_tasks);
}
