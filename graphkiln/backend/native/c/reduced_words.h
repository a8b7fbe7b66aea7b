// What the kernels in reduced precision are built from.
//
// A word is 32 bits: two int16, two bfloat16 or four int8, of channels that follow one another. So
// an operand has the layout that it has in float32, with words for floats, and is typed as floats.
//
// The channels of a row are cut into parts, each with a scale of its own. No scale is shared
// between rows, so a row's result does not depend on the others. A part of the left operand is
//
//     scale, minus its zero point, words...
//
// and one of a panel has as many rows: the scales of its columns, their sums, and the words. The
// last part is filled with zeros up to a multiple of CHANNEL_STEP.
#pragma once

#include "reduced.h"
#include "tile.h"

#define HEAD_WORDS 2
#define CHANNEL_STEP 8
// By the Cauchy-Schwarz inequality, no sum of products of two vectors is greater than the product
// of their lengths. Rounding adds at most 16 to this length, for a part of up to 1024 channels, and
// 46016 squared is less than 2^31. So no sum of int16 products can overflow.
#define LONGEST_VECTOR 46000.0F
// Its inverse is finite.
#define LEAST_SCALE __FLT_MIN__

#ifdef __x86_64__
// x86 multiplies unsigned activations with signed weights, and Arm only signed ones.
#define LEAST_BYTE 0.0F
#else
#define LEAST_BYTE (-128.0F)
#endif

typedef uint32_t u32v __attribute__((ext_vector_type(LANES)));

typedef struct Tiles Tiles;
typedef struct WindowTile WindowTile;
typedef struct Places Places;

// `count` rows of floats, and where their words go.
typedef struct {
    const float *from;
    int64_t from_stride;
    float *to;
    int64_t count;
} Rows;

// A scheme for rows of `channels`. Float32 kernels call it through these pointers, so a library
// with no such layer has none of the code.
struct Reduction {
    Scheme scheme;
    int64_t channels;
    int64_t part;
    int32_t largest;
    // Of a whole part and of a row, with their heads.
    int64_t part_words;
    int64_t words;
    // If given, each channel is multiplied with its own before it is rounded. They are zero from
    // `channels` up to a whole panel.
    const float *factors;
    const Tiles *tiles;
    void (*round_rows)(const Reduction *reduction, Rows rows);
    // As `convolve_tile`. A run of taps is whole parts, or ends a row.
    void (*convolve)(const Reduction *reduction, WindowTile *tile, const Places *places,
                     int64_t columns);
    // As `multiply_tile`, for any number of columns.
    void (*multiply)(const Reduction *reduction, const Tile *tile, int64_t rows, int64_t columns);
};

INLINE int64_t channels_in_word(Scheme scheme) { return scheme == INT8 ? 4 : 2; }

INLINE const void *list_of(const Format *format, int32_t start) {
    return start ? (const int32_t *)format + start : NULL;
}

// For a format in INT4.
Error run_with_nibbles(Call *call, const Linear *linear, const Format *format);

// For a format in INT16, BFLOAT16 or INT8.
Reduction reduction_of(const Format *format, int64_t channels);

void round_rows(const Reduction *reduction, Rows rows);

// Packs a panel of floats as weights are packed. If `is_normal`, no element is beyond 1, and the
// scale is one that suits any such panel.
void round_panel(const Reduction *reduction, const float *panel, bool is_normal, float *to);

// Lane i of `vectors[0]` becomes the combination of all the lanes of `vectors[i]`.
#define COMBINE_EACH(vectors, combine)                                                             \
    _Pragma("unroll") for (int half = LANES / 2; half > 0; half /= 2) {                            \
        _Pragma("unroll") for (int each = 0; each < half; each++) {                                \
            (vectors)[each] = combine(zip_low((vectors)[each], (vectors)[each + half]),            \
                                      zip_high((vectors)[each], (vectors)[each + half]));          \
        }                                                                                          \
    }

// As integers, magnitudes keep their order, and a NaN is the greatest.
INLINE i32v magnitude_bits(f32v x) { return BITS(i32v, x) & INT32_MAX; }

#define GREATER __builtin_elementwise_max
