// How a layer's activations become bands, and how their sums begin.
//
// With activations `a` and weights `w`, the zero points come out of the sum:
//
//   sum((a - za) (w - zw)) = sum((a - centre) w) - zw sum(a - centre) + (centre - za) sum(w - zw)
#pragma once

#include "quantised_integers.h"

#define STRIP_VECTORS (STRIP_COLUMNS / LANES)

// What all bands of a layer have in common.
typedef struct {
    // Null if each band chooses its own.
    Method method;
    int64_t depth;
    int64_t left_stride;
    // Of all that one band points to.
    int64_t bytes;
} BandLayout;

INLINE int64_t whole_lines(int64_t bytes) { return divide_upwards(bytes, CACHE_LINE) * CACHE_LINE; }

INLINE int64_t starts_bytes(int64_t depth) {
    return padded_depth(depth) / QUAD / UNROLLED_QUADS * BAND_ROWS * (int64_t)sizeof(int32_t);
}

INLINE BandLayout band_layout(Method method, int64_t depth) {
    // An odd number of cache lines keeps the rows in different sets of the cache.
    const int64_t stride = whole_lines(padded_depth(depth) * (method ? 1 : 2)) | CACHE_LINE;
    const int64_t outliers = method ? 0 : BAND_ROWS * depth / OUTLIER_SHARE;
    const int64_t bytes =
        (BAND_ROWS * stride) + starts_bytes(depth) + (outliers * (int64_t)sizeof(Outlier));
    return (BandLayout){method, depth, stride, whole_lines(bytes)};
}

// `count` bands and after them all that they point to, or null. `release_scratch` takes both.
INLINE Band *allocate_bands(const BandLayout *layout, int64_t count) {
    int64_t bytes = 0;
    if (__builtin_mul_overflow(count, layout->bytes + whole_lines(sizeof(Band)), &bytes)) {
        return NULL;
    }
    return take_scratch(bytes);
}

// Gives one of `count` bands its memory. Each of its rows must then be filled.
INLINE Band *open_band(const BandLayout *layout, Band *bands, int64_t count, int64_t number,
                       int64_t height) {
    uint8_t *const left =
        (uint8_t *)bands + (count * whole_lines(sizeof(Band))) + (number * layout->bytes);
    uint8_t *const starts = left + (BAND_ROWS * layout->left_stride);
    Band *const band = &bands[number];
    band->method = layout->method;
    band->height = height;
    band->left = left;
    band->left_stride = layout->left_stride;
    band->run_quads = padded_depth(layout->depth) / QUAD;
    band->starts = (int32_t *)starts;
    band->outliers = (Outlier *)(starts + starts_bytes(layout->depth));
    return band;
}

#ifdef __AVX512BW__
#define STEP_BYTES 64
#define ADD_EIGHTS __builtin_ia32_psadbw512
#else
#define STEP_BYTES 32
#define ADD_EIGHTS __builtin_ia32_psadbw256
#endif

typedef uint8_t Step __attribute__((ext_vector_type(STEP_BYTES), may_alias, aligned(1)));
typedef uint32_t StepWords __attribute__((ext_vector_type(STEP_BYTES / 4)));

// The lanes of the result add up to the sum of the bytes.
INLINE StepWords add_bytes(Step bytes) {
#ifdef __AVX2__
    typedef char Chars __attribute__((vector_size(STEP_BYTES)));
    return BITS(StepWords, ADD_EIGHTS(BITS(Chars, bytes), (Chars){0}));
#else
    const uint32_t even_bytes = 0x00ff00ff;
    const StepWords words = BITS(StepWords, bytes);
    const StepWords pairs = (words & even_bytes) + (words >> 8 & even_bytes);
    return (pairs & UINT16_MAX) + (pairs >> 16);
#endif
}

// Writes a row piece by piece, less LEFT_CENTRE, with zeros as padding. Up to a step of zeros may
// pass the end of the row, into the next one or into `starts`. So rows are written in order.
typedef struct {
    StepWords total;
    uint8_t *to;
    // What makes a byte unsigned.
    uint8_t flip;
} RowWriter;

INLINE RowWriter begin_row(const Band *band, int64_t row, int64_t depth, bool is_signed) {
    uint8_t *const to = band->left + (row * band->left_stride);
    __builtin_memset(to + padded_depth(depth) - DEPTH_STEP, 0, DEPTH_STEP);
    return (RowWriter){.to = to, .flip = is_signed ? 128 : 0};
}

// Adds the first `count` of `bytes`, which is at most a step.
INLINE void append_step(RowWriter *writer, Step bytes, int64_t count) {
    static const uint8_t MASKS[2 * STEP_BYTES] = {[0 ... STEP_BYTES - 1] = UINT8_MAX};
    const Step is_inside = *(const Step *)(MASKS + STEP_BYTES - count);
    writer->total += add_bytes((bytes ^ writer->flip) & is_inside);
    *(Step *)writer->to = (bytes ^ writer->flip ^ LEFT_CENTRE) & is_inside;
    writer->to += count;
}

// Memory up to `end` may be read, whatever it holds.
INLINE void append(RowWriter *writer, const uint8_t *from, int64_t count, const uint8_t *end) {
    for (; count >= STEP_BYTES; count -= STEP_BYTES, from += STEP_BYTES) {
        append_step(writer, *(const Step *)from, STEP_BYTES);
    }
    if (count > 0 && __builtin_expect(end - from >= STEP_BYTES, 1)) {
        append_step(writer, *(const Step *)from, count);
    } else if (count > 0) {
        Step last = 0;
        __builtin_memcpy(&last, from, (size_t)count);
        append_step(writer, last, count);
    }
}

INLINE void append_copies(RowWriter *writer, uint8_t byte, int64_t count) {
    for (; count > 0; count -= STEP_BYTES) {
        append_step(writer, byte, smaller(count, STEP_BYTES));
    }
}

INLINE void end_row(Band *band, int64_t row, int64_t depth, const RowWriter *writer) {
    const int32_t sum = (int32_t)(__builtin_reduce_add(writer->total) - (LEFT_CENTRE * depth));
    band->rows[row] = (Row){.centre = LEFT_CENTRE, .total = sum};
    band->starts[row] = 0;
}

INLINE i32v load_words(const void *from, int64_t vector) {
    i32v words;
    __builtin_memcpy(&words, (const char *)from + (vector * (int64_t)sizeof words), sizeof words);
    return words;
}

INLINE void start_vectors(const IntegerTile *tile, const Band *band, const int32_t *column_terms,
                          int32_t zero, int vectors) {
    int32_t *const result = tile->sums;
    const int64_t panel_stride = tile->quads * PANEL_QUAD_BYTES;
    const Outlier *outlier = band->outliers;
    for (int64_t number = 0; number < band->height; number++) {
        const Row row = band->rows[number];
        i32v sums[STRIP_VECTORS];
#pragma unroll
        for (int64_t v = 0; v < vectors; v++) {
            sums[v] = row.constant - (load_words(column_terms, v) * row.total) +
                      (load_words(column_terms + STRIP_COLUMNS, v) * (row.centre - zero));
        }
        for (; outlier < band->outliers + row.outlier_end; outlier++) {
            const uint32_t place = (uint32_t)outlier->place;
            const uint8_t *const quads = tile->right + ((int64_t)(place / QUAD) * PANEL_QUAD_BYTES);
#pragma unroll
            for (int64_t v = 0; v < vectors; v++) {
                const i32v words =
                    load_words(quads + (v * LANES / PANEL * panel_stride), v % (PANEL / LANES));
                sums[v] += (words >> (int32_t)(place % QUAD * 8) & UINT8_MAX) * outlier->excess;
            }
        }
#pragma unroll
        for (int64_t v = 0; v < vectors; v++) {
            store(result, (number * STRIP_COLUMNS) + (v * LANES), sums[v], ALL_LANES);
        }
    }
}

// Starts each sum with all that the tile does not add: the zero points' terms, and the outliers.
INLINE void start_sums(const IntegerTile *tile, const Band *band, const int32_t *column_terms,
                       int32_t zero) {
    if (tile->columns > STRIP_COLUMNS / 2) {
        start_vectors(tile, band, column_terms, zero, STRIP_VECTORS);
    } else {
        start_vectors(tile, band, column_terms, zero, STRIP_VECTORS / 2);
    }
}
