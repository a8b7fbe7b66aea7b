// Sweeps the kernel library over sizes, against scalar loops in doubles.
//
// Each size goes through 0, 1, tails and the edges of the library's blocks while the others stay
// small. Every tensor is an allocation of its exact size, for the address sanitizer to guard.
#undef _FORTIFY_SOURCE // The emulated program is linked with musl, which lacks its functions.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "library.h"

#define COUNT(array) (int)(sizeof(array) / sizeof *(array))

static int64_t threads;

int64_t thread_count(const Call *) { return threads; }

// Backwards, as threads may take the tasks in any order.
Error run_tasks(Call *, Task task, const void *work, int64_t count) {
    while (count-- > 0) {
        TRY(task(work, count));
    }
    return NULL;
}

typedef struct {
    int64_t batches;
    int64_t rows;
    int64_t columns;
    float *data;
} Tensor;

static float *at(Tensor x, int64_t batch, int64_t row, int64_t column) {
    return x.data + (((batch * x.rows) + row) * x.columns) + column;
}

static Tensor filled(int64_t batches, int64_t rows, int64_t columns) {
    const Tensor x = {batches, rows, columns, malloc((size_t)(batches * rows * columns) * 4)};
    for (int64_t i = 0; i < batches * rows * columns; i++) {
        x.data[i] = ((float)(random() % 2001) / 1000) - 1;
    }
    return x;
}

typedef struct {
    Tensor operands[3];
    Tensor result;
    bool is_transposed;
} Frame;

static void free_frame(Frame *frame) {
    for (int i = 0; i < COUNT(frame->operands); i++) {
        free(frame->operands[i].data);
    }
    free(frame->result.data);
}

#define FOR_BLOCK(block)                                                                           \
    for (int64_t row = (block)->row; row < (block)->row_end; row++)                                \
        for (int64_t column = (block)->column; column < (block)->column_end; column++)

static float *in_tile(const Block *block, int64_t row, int64_t column) {
    return block->tile + ((row - block->row) * block->tile_stride) + column - block->column;
}

static Error fetch(const Frame *frame, const Block *block, int number) {
    const Tensor x = frame->operands[number];
    FOR_BLOCK(block) {
        *in_tile(block, row, column) = frame->is_transposed ? *at(x, block->batch, column, row)
                                                            : *at(x, block->batch, row, column);
    }
    return NULL;
}

static Error fetch_0(const void *frame, const Block *block) { return fetch(frame, block, 0); }
static Error fetch_1(const void *frame, const Block *block) { return fetch(frame, block, 1); }
static Error fetch_2(const void *frame, const Block *block) { return fetch(frame, block, 2); }

static Error keep(const void *frame, const Block *block) {
    FOR_BLOCK(block) {
        *at(((const Frame *)frame)->result, block->batch, row, column) =
            *in_tile(block, row, column);
    }
    return NULL;
}

static int64_t compared;

// `scale` is the size of the terms that `want` is made of.
static void expect(const char *what, Tensor result, float have, double want, double scale) {
    compared++;
    if (!(fabs(have - want) <= 1e-6 * scale)) {
        (void)fprintf(stderr, "%s to [%ld, %ld, %ld]: %.9g, not %.9g\n", what, result.batches,
                      result.rows, result.columns, have, want);
        exit(1);
    }
}

static void succeed(Error error) {
    if (error) {
        (void)fprintf(stderr, "%s\n", error);
        exit(1);
    }
}

static double dot(const Frame *frame, int64_t batch, int64_t row, int64_t column, double *scale) {
    double sum = 0;
    for (int64_t k = 0; k < frame->operands[0].columns; k++) {
        const double term = (double)*at(frame->operands[0], batch, row, k) *
                            *at(frame->operands[1], batch, k, column);
        sum += term;
        *scale += fabs(term);
    }
    return sum;
}

static void expect_matmul(const char *what, Frame *frame) {
    const Tensor y = frame->result;
    const Block whole = {.row_end = y.rows, .column_end = y.columns};
    for (int64_t batch = 0; batch < y.batches; batch++) {
        FOR_BLOCK(&whole) {
            double scale = 0;
            const double want = dot(frame, batch, row, column, &scale);
            expect(what, y, *at(y, batch, row, column), want, scale);
        }
    }
    free_frame(frame);
}

static void try_linear(int64_t rows, int64_t depth, int64_t columns, bool is_in_place) {
    const int64_t panels = divide_upwards(columns, PANEL);
    Frame frame = {
        {filled(1, rows, depth), filled(1, depth, columns), filled(panels, depth, PANEL)},
        filled(1, rows, columns),
        false};
    const Block weights = {.row_end = depth, .column_end = columns};
    FOR_BLOCK(&weights) {
        *at(frame.operands[2], column / PANEL, row, column % PANEL) =
            *at(frame.operands[1], 0, row, column);
    }
    succeed(run_linear(NULL,
                       &(Linear){&frame, rows, depth, columns, is_in_place, frame.operands[0].data,
                                 fetch_0, frame.operands[2].data, 0, keep, NULL, NULL, NULL}));
    expect_matmul("linear", &frame);
}

static void try_matmul(int64_t batches, int64_t rows, int64_t depth, int64_t columns, bool turned) {
    Frame frame = {{filled(batches, rows, depth), filled(batches, depth, columns)},
                   filled(batches, rows, columns),
                   turned};
    succeed(run_matmul(NULL, &(Matmul){&frame,
                                       batches,
                                       rows,
                                       depth,
                                       columns,
                                       {fetch_0, turned, NULL},
                                       {fetch_1, turned, NULL},
                                       keep}));
    expect_matmul("matmul", &frame);
}

// The scores rise along the keys, so that each slice of them has a new peak. Every third is hidden.
static double adjusted(double score, int64_t key) {
    return key % 3 == 1 ? -INFINITY : (score / 8) + ((double)key / 256);
}

static Error adjust(const void *, const Block *block) {
    FOR_BLOCK(block) {
        *in_tile(block, row, column) = (float)adjusted(*in_tile(block, row, column), column);
    }
    return NULL;
}

static void try_attention(const int64_t sizes[5], bool turned) {
    const int64_t batches = sizes[0];
    const int64_t rows = sizes[1];
    const int64_t depth = sizes[2];
    const int64_t keys = sizes[3];
    const int64_t columns = sizes[4];
    Frame frame = {{filled(batches, rows, depth), filled(batches, depth, keys),
                    filled(batches, keys, columns)},
                   filled(batches, rows, columns),
                   turned};
    succeed(run_attention(NULL, &(Attention){&frame,
                                             batches,
                                             rows,
                                             depth,
                                             keys,
                                             columns,
                                             {fetch_0, turned, NULL},
                                             {fetch_1, turned, NULL},
                                             {fetch_2, turned, NULL},
                                             adjust,
                                             turned,
                                             keep,
                                             NULL,
                                             NULL}));
    double *const weights = malloc((size_t)keys * sizeof(double));
    for (int64_t each = 0; each < batches * rows; each++) {
        double total = 0;
        double terms = 0;
        for (int64_t key = 0; key < keys; key++) {
            weights[key] = exp(adjusted(dot(&frame, each / rows, each % rows, key, &terms), key));
            total += weights[key];
        }
        // A score is rounded like any matmul's result, and its weight changes by that fraction.
        const double scale = 1 + (keys ? terms / (double)keys / 8 : 0);
        for (int64_t column = 0; column < columns; column++) {
            double want = 0;
            for (int64_t key = 0; key < keys; key++) {
                want += weights[key] / total * *at(frame.operands[2], each / rows, key, column);
            }
            expect("attention", frame.result, *at(frame.result, 0, each, column), want, scale);
        }
    }
    free(weights);
    free_frame(&frame);
}

static void try_softmax(int64_t rows, int64_t columns, bool as_log) {
    Frame frame = {{filled(1, rows, columns)}, filled(1, rows, columns), false};
    const Tensor x = frame.operands[0];
    succeed(run_softmax(NULL, &(Softmax){x.data, frame.result.data, rows, columns, as_log}));
    for (int64_t row = 0; row < rows; row++) {
        double total = 0;
        for (int64_t column = 0; column < columns; column++) {
            total += exp(*at(x, 0, row, column));
        }
        for (int64_t column = 0; column < columns; column++) {
            const double want = exp(*at(x, 0, row, column)) / total;
            expect("softmax", x, *at(frame.result, 0, row, column), as_log ? log(want) : want,
                   as_log ? 1 - log(want) : want);
        }
    }
    free_frame(&frame);
}

// Odd rows lie far from zero.
static void try_norm(int64_t rows, int64_t columns, bool is_centred) {
    Frame frame = {{filled(1, rows, columns), filled(1, 1, columns), filled(1, 1, columns)},
                   filled(1, rows, columns),
                   false};
    const Tensor x = frame.operands[0];
    const float *const gain = frame.operands[1].data;
    const float *const bias = is_centred ? frame.operands[2].data : NULL;
    const Block whole = {.row_end = rows, .column_end = columns};
    FOR_BLOCK(&whole) { *at(x, 0, row, column) += (float)(row % 2 * 1000); }
    succeed(run_norm(
        NULL, &(Norm){x.data, gain, bias, frame.result.data, rows, columns, 1e-5F, is_centred}));
    for (int64_t row = 0; row < rows; row++) {
        double mean = 0;
        double variance = 0;
        for (int64_t column = 0; column < columns && is_centred; column++) {
            mean += *at(x, 0, row, column) / (double)columns;
        }
        for (int64_t column = 0; column < columns; column++) {
            variance += pow(*at(x, 0, row, column) - mean, 2) / (double)columns;
        }
        for (int64_t column = 0; column < columns; column++) {
            const double want =
                (*at(x, 0, row, column) - mean) / sqrt(variance + 1e-5F) * gain[column];
            expect("norm", x, *at(frame.result, 0, row, column), want + (bias ? bias[column] : 0),
                   1 + fabs(want));
        }
    }
    free_frame(&frame);
}

static const int64_t SIZES[] = {0,   1,   2,   3,   4,   5,   6,   7,   13,  15,  16,
                                17,  33,  48,  63,  64,  65,  129, 192, 193, 256, 257,
                                258, 259, 384, 385, 512, 513, 768, 769, 1555};

int main(void) {
    for (int i = 0; i < COUNT(SIZES); i++) {
        const int64_t n = SIZES[i];
        for (int way = 0; way < 2; way++) {
            threads = (i + way) % 2 ? 64 : 1;
            try_linear(n, 5, 19, way);
            try_linear(7, n + !n, 67, way);
            try_linear(7, 5, n + !n, way);
            for (int axis = 0; axis < 5; axis++) {
                int64_t sizes[] = {2, 7, 5, 6, 17};
                sizes[axis] = axis ? n : n % 200;
                try_attention(sizes, way);
                if (axis < 4) {
                    try_matmul(sizes[0], sizes[1], sizes[2], sizes[3], way);
                }
            }
            try_softmax(3, n, way);
            try_softmax(n, 3, way);
            try_norm(3, n, way);
            try_norm(n, 3, way);
        }
    }
    // Each tile's shape; several blocks in every direction; a prologue that takes several rounds.
    for (int64_t tile = 0; tile < 24; tile++) {
        try_linear(1 + (tile % 6), 9, PANEL * (1 + (tile / 6)), true);
    }
    threads = 1;
    try_linear(263, 775, 66, true);
    try_linear(530, 4100, 1, false);
    try_matmul(2, 194, 258, 17, true);
    try_attention((int64_t[]){1, 770, 3, 515, 2}, false);
    // Narrow and low blocks, for many threads.
    threads = 64;
    try_linear(29, 400, 83, false);
    try_matmul(2, 29, 260, 83, false);
    try_attention((int64_t[]){2, 29, 16, 300, 17}, true);
    printf("%ld\n", compared);
    return 0;
}
