// The vector layer: everything above it is written once for AVX-512, AVX2 and NEON.
//
// Every vector has LANES elements, whatever their type. Arithmetic is clang's, on vector types;
// an instruction set's header adds the few operations that have no portable spelling.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline, unused))
#define OVERLOADED INLINE __attribute__((overloadable))

// A test may choose the width, and bring a VECTOR_HEADER for it.
#ifdef LANES
#elif defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif

typedef float f32v __attribute__((ext_vector_type(LANES)));
typedef double f64v __attribute__((ext_vector_type(LANES)));
typedef int32_t i32v __attribute__((ext_vector_type(LANES)));
typedef int64_t i64v __attribute__((ext_vector_type(LANES)));
typedef uint16_t u16v __attribute__((ext_vector_type(LANES)));
typedef uint8_t u8v __attribute__((ext_vector_type(LANES)));
typedef int8_t i8v __attribute__((ext_vector_type(LANES)));
// A true lane has all of its bits set.
typedef i32v boolv;
// One bit for each lane that takes part. The other lanes never touch memory.
typedef uint32_t lanes;

#define ALL_LANES ((lanes)((1U << LANES) - 1))
#define BITS(type, x) __builtin_bit_cast(type, x)
#define CONVERT(type, x) __builtin_convertvector(x, type)
#define INF __builtin_inff()
#define QUIET_NAN __builtin_nanf("")

INLINE f32v load_all(const float *from) {
    f32v x;
    __builtin_memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store_all(float *to, f32v x) { __builtin_memcpy(to, &x, sizeof x); }

// Each of these defines:
//   LANE_NUMBERS              0, 1, 2 and so on
//   TILE_PANELS               how many panels of a matmul's right operand fit into registers
//   lanes_of(condition)       the lanes in which it is true
//   load_part, store_part     of some lanes; a load gives zero in the others
//   above(a, b), below(a, b)  `a > b ? a : b` and `a < b ? a : b`, so a NaN in b stays
//   zip_low, zip_high         interleave the lower or upper halves of two vectors
#ifdef VECTOR_HEADER
#include VECTOR_HEADER
#elif LANES == 16
#include "vector_avx512.h"
#elif LANES == 8
#include "vector_avx2.h"
#else
#include "vector_neon.h"
#endif

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE lanes first_lanes(int64_t count) { return count >= LANES ? ALL_LANES : (1U << count) - 1; }

INLINE boolv is_among(lanes active) {
    return ((i32v)(int32_t)active & ((i32v)1 << LANE_NUMBERS)) != 0;
}

INLINE i64v consecutive(int64_t first) { return CONVERT(i64v, LANE_NUMBERS) + first; }

OVERLOADED boolv as_bool(i32v comparison) { return comparison; }
OVERLOADED boolv as_bool(i64v comparison) { return CONVERT(boolv, comparison); }

OVERLOADED i32v choose(boolv condition, i32v a, i32v b) {
    return (a & condition) | (b & ~condition);
}

OVERLOADED i64v choose(boolv condition, i64v a, i64v b) {
    const i64v wide = CONVERT(i64v, condition);
    return (a & wide) | (b & ~wide);
}

OVERLOADED f32v choose(boolv condition, f32v a, f32v b) {
    return BITS(f32v, choose(condition, BITS(i32v, a), BITS(i32v, b)));
}

INLINE f32v multiply_add(f32v a, f32v b, f32v c) { return __builtin_elementwise_fma(a, b, c); }

// Loads and stores of each element type. `load` reads elements that follow one another, `gather`
// any elements, and `load_strided` finds out at run time which of the two it has to be.
#define LANE_BY_LANE(Vector, Element)                                                              \
    static __attribute__((overloadable, unused, noinline)) Vector load_apart(                      \
        const Element *base, int64_t offset, int64_t stride, lanes active) {                       \
        Vector x = 0;                                                                              \
        for (int lane = 0; lane < LANES; lane++) {                                                 \
            if (active >> lane & 1) {                                                              \
                x[lane] = base[offset + (lane * stride)];                                          \
            }                                                                                      \
        }                                                                                          \
        return x;                                                                                  \
    }                                                                                              \
    static __attribute__((overloadable, unused, noinline)) Vector gather(                          \
        const Element *base, i64v offsets, lanes active) {                                         \
        Element x[LANES] = {0};                                                                    \
        for (lanes left = active; left; left &= left - 1) {                                        \
            x[__builtin_ctz(left)] = base[offsets[__builtin_ctz(left)]];                           \
        }                                                                                          \
        Vector whole;                                                                              \
        __builtin_memcpy(&whole, x, sizeof whole);                                                 \
        return whole;                                                                              \
    }                                                                                              \
    OVERLOADED Vector load_one(const Element *base, int64_t offset) { return base[offset]; }

#define WHOLE_OR_BY_LANE(Vector, Element)                                                          \
    OVERLOADED Vector load(const Element *base, int64_t offset, lanes active) {                    \
        if (active != ALL_LANES) {                                                                 \
            return load_apart(base, offset, 1, active);                                            \
        }                                                                                          \
        Vector x;                                                                                  \
        __builtin_memcpy(&x, base + offset, sizeof x);                                             \
        return x;                                                                                  \
    }                                                                                              \
    OVERLOADED void store(Element base[], int64_t offset, Vector x, lanes active) {                \
        if (active == ALL_LANES) {                                                                 \
            __builtin_memcpy(base + offset, &x, sizeof x);                                         \
            return;                                                                                \
        }                                                                                          \
        for (lanes left = active; left; left &= left - 1) {                                        \
            base[offset + __builtin_ctz(left)] = x[__builtin_ctz(left)];                           \
        }                                                                                          \
    }

#define STRIDED(Vector, Element)                                                                   \
    OVERLOADED Vector load_strided(const Element *base, int64_t offset, int64_t stride,            \
                                   lanes active) {                                                 \
        if (stride == 1) {                                                                         \
            return load(base, offset, active);                                                     \
        }                                                                                          \
        if (stride == 0) {                                                                         \
            return load_one(base, offset);                                                         \
        }                                                                                          \
        if (active != ALL_LANES) {                                                                 \
            return load_apart(base, offset, stride, active);                                       \
        }                                                                                          \
        Vector x = 0;                                                                              \
        _Pragma("unroll") for (int lane = 0; lane < LANES; lane++) {                               \
            x[lane] = base[offset + (lane * stride)];                                              \
        }                                                                                          \
        return x;                                                                                  \
    }

LANE_BY_LANE(f32v, float)
LANE_BY_LANE(i32v, int32_t)
LANE_BY_LANE(i64v, int64_t)
LANE_BY_LANE(u8v, uint8_t)
LANE_BY_LANE(i8v, int8_t)

OVERLOADED f32v load(const float *base, int64_t offset, lanes active) {
    return load_part(base + offset, active);
}

OVERLOADED void store(float *base, int64_t offset, f32v x, lanes active) {
    store_part(base + offset, x, active);
}

WHOLE_OR_BY_LANE(i32v, int32_t)
WHOLE_OR_BY_LANE(i64v, int64_t)
WHOLE_OR_BY_LANE(u8v, uint8_t)
WHOLE_OR_BY_LANE(i8v, int8_t)

STRIDED(f32v, float)
STRIDED(i32v, int32_t)
STRIDED(i64v, int64_t)
STRIDED(u8v, uint8_t)
STRIDED(i8v, int8_t)

// Turns the rows of a square into its columns. Each round of zips moves one bit of the index.
INLINE void transpose_square(f32v rows[LANES]) {
#if LANES == 8
    // AVX2 has no zip across the halves of a vector, so these are exchanged in a round of their
    // own.
    f32v pairs[8];
    f32v fours[8];
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
        pairs[i] = __builtin_shufflevector(rows[i], rows[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
        pairs[i + 1] = __builtin_shufflevector(rows[i], rows[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    }
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
        const int from = (i / 4 * 4) + (i % 4 / 2);
        fours[i] = __builtin_shufflevector(pairs[from], pairs[from + 2], 0, 1, 8, 9, 4, 5, 12, 13);
        fours[i + 1] =
            __builtin_shufflevector(pairs[from], pairs[from + 2], 2, 3, 10, 11, 6, 7, 14, 15);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
        rows[i] = __builtin_shufflevector(fours[i], fours[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
        rows[i + 4] = __builtin_shufflevector(fours[i], fours[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
    }
#else
#pragma unroll
    for (int round = 1; round < LANES; round *= 2) {
        f32v zipped[LANES];
#pragma unroll
        for (int64_t i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = zip_low(rows[i], rows[i + (LANES / 2)]);
            zipped[(2 * i) + 1] = zip_high(rows[i], rows[i + (LANES / 2)]);
        }
        __builtin_memcpy(rows, zipped, sizeof zipped);
    }
#endif
}

// `across_lanes` combines all lanes in a tree, and leaves the result in each of them.
#define ACROSS_LANES(x, combine)                                                                   \
    _Pragma("unroll") for (int round = 1; round < LANES; round *= 2) {                             \
        (x) = combine(zip_low(x, x), zip_high(x, x));                                              \
    }

#define PLUS(a, b) ((a) + (b))

INLINE f32v sum_of_lanes(f32v x) {
    ACROSS_LANES(x, PLUS)
    return x;
}

// No lane may be NaN.
INLINE f32v greatest_of_lanes(f32v x) {
    ACROSS_LANES(x, above)
    return x;
}
