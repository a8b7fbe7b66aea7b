// Softmax and normalisation: kernels that go over each row several times.
#include "library.h"

// Sums are taken in floats over this many elements, and in a double beyond.
#define RUN 512

// Does a statement for each vector from `start` up to `end`, with `at` and `active` set. The whole
// vectors are a loop of their own, in which the compiler drops the masks.
#define FOR_VECTORS(start, end, ...)                                                               \
    do {                                                                                           \
        int64_t at = (start);                                                                      \
        for (const lanes active = ALL_LANES; at + LANES <= (end); at += LANES) {                   \
            __VA_ARGS__;                                                                           \
        }                                                                                          \
        if (at < (end)) {                                                                          \
            const lanes active = first_lanes((end) - at);                                          \
            __VA_ARGS__;                                                                           \
        }                                                                                          \
    } while (0)

INLINE f32v or_else(f32v x, lanes active, float other) {
    return choose(is_among(active), x, (f32v)other);
}

static void softmax_of_row(const float *x, float *y, int64_t columns, bool as_log) {
    f32v peak = -INF;
    FOR_VECTORS(0, columns, peak = above(or_else(load(x, at, active), active, -INF), peak));
    peak = greatest_of_lanes(peak);
    double total = 0;
    for (int64_t start = 0; start < columns; start += RUN) {
        f32v sum = 0;
        FOR_VECTORS(start, smaller(start + RUN, columns), {
            const f32v weight = vector_exp(load(x, at, active) - peak);
            store(y, at, weight, active);
            sum += or_else(weight, active, 0);
        });
        total += sum_of_lanes(sum)[0];
    }
    if (as_log) {
        const f32v shift = vector_log((float)total);
        FOR_VECTORS(0, columns, store(y, at, load(x, at, active) - peak - shift, active));
    } else {
        const f32v scale = (float)(1 / total);
        FOR_VECTORS(0, columns, store(y, at, load(y, at, active) * scale, active));
    }
}

static Error softmax_of_rows(const void *shared, const Block *block) {
    const Softmax *const rows = shared;
    for (int64_t row = block->row; row < block->row_end; row++) {
        const int64_t start = row * rows->columns;
        softmax_of_row(rows->x + start, rows->y + start, rows->columns, rows->as_log);
    }
    return NULL;
}

typedef struct {
    double mean;
    double mean_square;
} Moments;

// Of `x - centre`.
INLINE Moments moments(const float *x, int64_t columns, f32v centre) {
    Moments total = {0, 0};
    for (int64_t start = 0; start < columns; start += RUN) {
        const int64_t end = smaller(start + RUN, columns);
        // Two of each, so that an addition need not wait for the one before.
        f32v sums[2] = {0};
        f32v squares[2] = {0};
        FOR_VECTORS(start, end, {
            const f32v offset = or_else(load(x, at, active) - centre, active, 0);
            const f32v sum = sums[0] + offset;
            const f32v square = multiply_add(offset, offset, squares[0]);
            sums[0] = sums[1];
            squares[0] = squares[1];
            sums[1] = sum;
            squares[1] = square;
        });
        total.mean += sum_of_lanes(sums[0] + sums[1])[0];
        total.mean_square += sum_of_lanes(squares[0] + squares[1])[0];
    }
    return (Moments){total.mean / (double)columns, total.mean_square / (double)columns};
}

static void norm_of_row(const Norm *rows, const float *x, float *y) {
    const int64_t columns = rows->columns;
    Moments found = moments(x, columns, 0);
    float centre = 0;
    // Far from zero, the variance would be a small difference of large numbers. It is then taken
    // again round the mean, whose own rounding error the second mean makes good.
    if (rows->is_centred && !(4 * found.mean * found.mean < found.mean_square)) {
        centre = (float)found.mean;
        found = moments(x, columns, centre);
    }
    const double mean = rows->is_centred ? found.mean : 0;
    const double variance = found.mean_square - (mean * mean);
    const f32v scale = (float)(1 / __builtin_sqrt((variance < 0 ? 0 : variance) + rows->epsilon));
    const f32v rest = (float)mean;
    // The rows come from another core's cache, or from a level further out than this one's own.
    const int64_t ahead = 2 * columns;
    const float *const gain = rows->gain;
    const float *const bias = rows->bias;
    FOR_VECTORS(0, columns, {
        const f32v scaled = (load(x, at, active) - centre - rest) * scale * load(gain, at, active);
        prefetch(x, at + ahead);
        prefetch(y, at + ahead);
        store(y, at, bias ? scaled + load(bias, at, active) : scaled, active);
    });
}

static Error norm_of_rows(const void *shared, const Block *block) {
    const Norm *const rows = shared;
    for (int64_t row = block->row; row < block->row_end; row++) {
        norm_of_row(rows, rows->x + (row * rows->columns), rows->y + (row * rows->columns));
    }
    return NULL;
}

Error run_softmax(Call *call, const Softmax *softmax) {
    const int64_t cost = 60 + (20 * (softmax->columns / LANES));
    return run_nest(
        call, &(Nest){softmax, softmax_of_rows, softmax->rows, softmax->columns > 0, cost, false});
}

Error run_norm(Call *call, const Norm *norm) {
    const int64_t cost = 80 + (8 * (norm->columns / LANES));
    return run_nest(call, &(Nest){norm, norm_of_rows, norm->rows, norm->columns > 0, cost, false});
}
