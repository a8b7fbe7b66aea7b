// Exact sums of bytes on an x86 without VNNI.
//
// `vpmaddubsw` multiplies bytes and adds the products in pairs, in 16 bits, where they saturate.
// Widening each result takes a second multiplication, and so half of the speed. Neither happens
// here:
//
//  - A row is taken round its own mean, and clamped so that no pair can saturate. What the clamp
//    cuts off is a short list of outliers, which are multiplied one by one.
//  - The pairs are added in 16 bits for a whole run of quads, and may wrap. Each sum starts at
//    -centre * sum(a), so it ends as sum(a * (w - centre)) modulo 2^16. By Cauchy-Schwarz that is
//    at most |a| |w - centre|. A band takes the longest runs for which this stays below 2^15.
//
// A band with many outliers, or with large values throughout, widens every pair instead.
#include "quantised_integers.h"

#ifdef __x86_64__

// The bytes of the shortest run.
#define SHORT_RUN (UNROLLED_QUADS * QUAD)

typedef int8_t Bytes __attribute__((ext_vector_type(DEPTH_STEP), may_alias, aligned(1)));
typedef int16_t Halves __attribute__((ext_vector_type(DEPTH_STEP / 2)));
typedef int32_t Words __attribute__((ext_vector_type(DEPTH_STEP / 4)));
typedef char Chars __attribute__((vector_size(DEPTH_STEP)));
typedef int8_t RunBytes __attribute__((ext_vector_type(SHORT_RUN), may_alias, aligned(1)));
typedef int16_t RunHalves __attribute__((ext_vector_type(SHORT_RUN / 2)));
typedef int32_t RunWords __attribute__((ext_vector_type(SHORT_RUN / 4)));
typedef char RunChars __attribute__((vector_size(SHORT_RUN)));

// The greatest sums of squares in any run. The first and the second pair of each quad have a 16-bit
// sum each, so they are counted apart: in the even and the odd lanes.
typedef struct {
    Words of_shortest;
    // Two lanes for each of the other lengths.
    Words of_longer;
} Peaks;

// Raises `peaks` to cover a clamped row.
static void measure(Peaks *peaks, const Bytes *row, int64_t steps) {
    const Words last_step_of_run = {0, 0, 1, 1, 3, 3, 7, 7};
    Words sums = 0;
    for (int64_t step = 0; step < steps; step++) {
        const Chars size = BITS(Chars, __builtin_elementwise_abs(row[step]));
        const Words pairs = BITS(Words, __builtin_ia32_pmaddubsw256(size, size));
        const Words firsts = pairs & UINT16_MAX;
        const Words seconds = pairs >> 16;
        const Words quads = __builtin_shufflevector(firsts, seconds, 0, 8, 1, 9, 4, 12, 5, 13) +
                            __builtin_shufflevector(firsts, seconds, 2, 10, 3, 11, 6, 14, 7, 15);
        const Words runs = quads + quads.s23016745;
        sums = (sums & ((last_step_of_run & (int32_t)step) != 0)) + runs + runs.s45670123;
        peaks->of_shortest = __builtin_elementwise_max(peaks->of_shortest, runs);
        peaks->of_longer = __builtin_elementwise_max(peaks->of_longer, sums);
    }
}

// In quads. It is 0 if not even the shortest is safe.
static int64_t longest_run(const Peaks *peaks, const WeightBounds *bounds) {
    for (int length = RUN_LENGTHS - 1; length > 0; length--) {
        const int32_t most = bounds->most_squares[length];
        if (peaks->of_longer[(2 * length) - 2] <= most &&
            peaks->of_longer[(2 * length) - 1] <= most) {
            return UNROLLED_QUADS << length;
        }
    }
    return __builtin_reduce_max(peaks->of_shortest) <= bounds->most_squares[0] ? UNROLLED_QUADS : 0;
}

// Writes `given - mean` to `clamped`, and lists the outliers. Returns the end of the list, or null
// if it would pass `room_end`.
static Outlier *clamp(const Bytes *given, Bytes *clamped, int64_t depth, int8_t mean, int8_t limit,
                      Outlier *next, const Outlier *room_end) {
    const Bytes places = {0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15,
                          16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31};
    for (int64_t step = 0, start = 0; start < depth; step++, start += DEPTH_STEP) {
        const Bytes is_inside = BITS(Bytes, places < (int8_t)smaller(depth - start, DEPTH_STEP));
        const Bytes centred = __builtin_elementwise_sub_sat(given[step], (Bytes)mean);
        const Bytes kept = __builtin_elementwise_min(
            __builtin_elementwise_max(centred, (Bytes)(int8_t)-limit), (Bytes)limit);
        clamped[step] = kept & is_inside;
        const Bytes is_cut = BITS(Bytes, kept + mean != given[step]) & is_inside;
        for (uint32_t cut = (uint32_t)__builtin_ia32_pmovmskb256(BITS(Chars, is_cut)); cut;
             cut &= cut - 1) {
            if (next == room_end) {
                return NULL;
            }
            const int64_t place = start + __builtin_ctz(cut);
            const int32_t excess =
                ((const int8_t *)given)[place] - mean - ((const int8_t *)clamped)[place];
            *next++ = (Outlier){(int32_t)place, excess};
        }
    }
    return next;
}

// Fills a row's column of `starts`.
static void start_runs(int32_t *starts, const RunBytes *row, int64_t quads, int64_t run_quads,
                       int32_t centre) {
    for (int64_t rest = quads; rest > 0; rest -= run_quads, starts += BAND_ROWS) {
        RunHalves sums = 0;
        for (int64_t left = smaller(rest, run_quads); left > 0; left -= UNROLLED_QUADS) {
            sums +=
                __builtin_ia32_pmaddubsw128(BITS(RunChars, (RunBytes)1), BITS(RunChars, *row++));
        }
        sums += sums.s45670123;
        sums += sums.s23016745;
        *starts = BITS(RunWords, sums * (int16_t)-centre)[0];
    }
}

// Leaves the band as it was if it returns false.
static bool plan_runs(Band *band, int64_t depth, const WeightBounds *bounds) {
    const int64_t padded = padded_depth(depth);
    // Two weights of 255 times 64 fit into 16 bits. So does a pair of squares of 127.
    const int8_t limit = bounds->is_narrow ? INT8_MAX : 64;
    const Outlier *const room_end = band->outliers + (band->height * depth / OUTLIER_SHARE);
    Outlier *next = band->outliers;
    Row rows[BAND_ROWS];
    Peaks peaks = {0};
    for (int64_t number = 0; number < band->height; number++) {
        uint8_t *const row = band->left + (number * band->left_stride);
        const int32_t given_total = band->rows[number].total;
        const int8_t mean = (int8_t)__builtin_roundevenf((float)given_total / (float)depth);
        const Outlier *own = next;
        next =
            clamp((const Bytes *)row, (Bytes *)(row + padded), depth, mean, limit, next, room_end);
        if (!next) {
            return false;
        }
        measure(&peaks, (const Bytes *)(row + padded), padded / DEPTH_STEP);
        const int32_t total = given_total - (mean * (int32_t)depth);
        int32_t kept = total;
        for (; own < next; own++) {
            kept -= own->excess;
        }
        rows[number] = (Row){LEFT_CENTRE + mean, total, bounds->centre * kept,
                             (int32_t)(next - band->outliers)};
    }
    const int64_t run_quads = longest_run(&peaks, bounds);
    if (run_quads == 0) {
        return false;
    }
    band->left += padded;
    band->run_quads = run_quads;
    for (int64_t number = 0; number < band->height; number++) {
        band->rows[number] = rows[number];
        start_runs(band->starts + number,
                   (const RunBytes *)(band->left + (number * band->left_stride)), padded / QUAD,
                   run_quads, bounds->centre);
    }
    return true;
}

// In place, from the end.
static void widen(uint8_t *row, int64_t depth) {
    for (int64_t start = padded_depth(depth) - SHORT_RUN; start >= 0; start -= SHORT_RUN) {
        const RunBytes bytes = *(const RunBytes *)(row + start);
        const Halves halves = CONVERT(Halves, bytes.s021346578a9bcedf);
        __builtin_memcpy(row + (2 * start), &halves, sizeof halves);
    }
}

void choose_plain_method(Band *band, int64_t depth, const WeightBounds *bounds) {
    if (bounds->is_narrow) {
        band->method = NARROW_METHOD;
    } else {
        band->method = WIDENED_METHOD;
        for (int64_t number = 0; number < band->height; number++) {
            widen(band->left + (number * band->left_stride), depth);
        }
    }
}

void choose_method(Band *band, int64_t depth, const WeightBounds *bounds) {
    if (plan_runs(band, depth, bounds)) {
        band->method = RUNS_METHOD;
    } else {
        choose_plain_method(band, depth, bounds);
    }
}

#endif
