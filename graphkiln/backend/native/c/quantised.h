// Quantised layers, as generated code sees them.
#pragma once

#include "convolution.h"

INLINE f32v with_rounder(f32v steps, i32v zero, i32v least, i32v most) {
    const f32v low = CONVERT(f32v, least - zero);
    const f32v high = CONVERT(f32v, most - zero);
    return below(above(steps, low), high) + ROUNDER;
}

// As QuantizeLinear rounds a value that is already divided by its scale. NaN gives `least`.
INLINE i32v quantise_steps(f32v steps, i32v zero, i32v least, i32v most) {
    return BITS(i32v, with_rounder(steps, zero, least, most)) + (zero - BITS(int32_t, ROUNDER));
}

// The same less `zero`, as floats.
INLINE f32v whole_steps(f32v steps, i32v zero, i32v least, i32v most) {
    return with_rounder(steps, zero, least, most) - ROUNDER;
}

// As a conversion, for which the compiler takes twice the instructions on AVX2.
INLINE u8v low_bytes(i32v words) {
#if LANES == 8 && defined(__AVX2__)
    typedef char Chars __attribute__((vector_size(32)));
    i32v halves =
        BITS(i32v, __builtin_ia32_pshufb256(BITS(Chars, words), BITS(Chars, (i32v)0x0c080400)));
    __asm__("" : "+x"(halves));
    halves = __builtin_ia32_permvarsi256(halves, (i32v){0, 4, 0, 4, 0, 4, 0, 4});
    __asm__("" : "+x"(halves));
    return BITS(u8v, halves.s01);
#else
    return CONVERT(u8v, words);
#endif
}

// Room for a byte for each byte, until the end of the enclosing block.
#define room_for_table() ((void *)(uint8_t[UINT8_MAX + 1]){0})

// Lane by lane, since the instructions that gather are slower still on many CPUs.
OVERLOADED u8v look_up(const uint8_t *table, u8v places) {
    uint8_t each[LANES];
    __builtin_memcpy(each, &places, sizeof each);
    // Bytes are read back from memory for less than it takes to pick them out of a vector.
    __asm__("" : "+m"(each));
    u8v found;
#pragma unroll
    for (int lane = 0; lane < LANES; lane++) {
        found[lane] = table[each[lane]];
    }
    return found;
}

OVERLOADED i8v look_up(const int8_t *table, u8v places) {
    return BITS(i8v, look_up((const uint8_t *)table, places));
}

// DynamicQuantizeLinear of `count` floats.
typedef struct {
    const float *x;
    int64_t count;
    uint8_t *y;
    float *scale;
    uint8_t *zero;
} Quantise;

Error run_quantise(Call *call, const Quantise *quantise);

// Integer weights are packed in strips of this many columns, and this many rows at least.
#define STRIP_COLUMNS 64
#define DEPTH_STEP 32
// Sums may stay in 16 bits for runs of 16, 32, 64, 128 or 256 rows of the weights.
#define RUN_LENGTHS 5

// What is known of a layer's integer weights. `quantised_runs.c` explains how it is used.
typedef struct {
    // Whether none is above 128.
    int32_t is_narrow;
    int32_t centre;
    // For each length of run, the greatest sum of squared activations that cannot overflow.
    int32_t most_squares[RUN_LENGTHS];
} WeightBounds;

// [rows, depth] bytes times packed bytes [depth, columns], each less its zero point. The sums are
// exact but that they wrap in 32 bits, and the epilogue finds them in its tile as int32.
typedef struct {
    const void *frame;
    int64_t rows;
    int64_t depth;
    int64_t columns;
    // The left operand has `left_rows`. `source` says which of them each of the `rows` is, through
    // `set_source`; without it they are the same.
    int64_t left_rows;
    BlockFunction source;
    const void *left;
    bool is_signed;
    // Of the type of `left`, or null for 0.
    const void *zero;
    // If this is given, `left` has floats. They are quantised first, and this gets their scale.
    float *found_scale;
    // Unsigned: [panel][depth / 4][PANEL][4].
    const uint8_t *weights;
    // For each strip, the zero points of its columns, and then their sums less the zero points.
    const int32_t *column_terms;
    // A WeightBounds.
    const int32_t *bounds;
    BlockFunction epilogue;
    BlockFunction prefetch_epilogue;
} Qgemm;

Error run_qgemm(Call *call, const Qgemm *qgemm);

// Room for `found_scale`, until the end of the enclosing block.
#define room_for_scale() ((float[1]){0})

INLINE void set_source(float *tile, int64_t row) { __builtin_memcpy(tile, &row, sizeof row); }

INLINE i32v as_integers(f32v bits) { return BITS(i32v, bits); }

// A convolution of bytes, each less its zero point, whose padding is that zero point. The sums are
// as in Qgemm, and the epilogue's blocks as in Convolution.
typedef struct {
    const void *frame;
    int64_t images;
    int64_t channels;
    int64_t columns;
    // If there are several, the columns of each are whole panels.
    int64_t groups;
    Axis height;
    Axis width;
    // Its channels are last, unless it `is_planar`.
    const void *input;
    bool is_planar;
    bool is_signed;
    // Of the type of `input`, or null for 0.
    const void *zero;
    // As in Qgemm, for one group after the other. Their depth is [tap][channel of the group].
    const uint8_t *weights;
    const int32_t *column_terms;
    const int32_t *bounds;
    BlockFunction epilogue;
    BlockFunction prefetch_epilogue;
    bool is_by_rows;
} Qconv;

Error run_qconv(Call *call, const Qconv *qconv);

// [rows, depth] floats times weights [depth, columns] of 4 or 8 `bits`, in float32. Each
// `block_depth` rows of a column share a scale and a zero point. The left operand is as in Linear.
typedef struct {
    const void *frame;
    int64_t rows;
    int64_t depth;
    int64_t columns;
    bool is_in_place;
    const float *left;
    BlockFunction prologue;
    int64_t bits;
    // A power of two, from 16 up.
    int64_t block_depth;
    // [group][block][panel][row][PANEL], where a group has TILE_COLUMNS and is read as one stream.
    // With 4 bits, an odd row is in the upper halves of the bytes of the row before it.
    const uint8_t *weights;
    // [group][block][panel][PANEL]. Without `zeros`, each is the middle of the range.
    const float *scales;
    const uint8_t *zeros;
    BlockFunction epilogue;
    BlockFunction prefetch_epilogue;
} Nbits;

Error run_nbits(Call *call, const Nbits *nbits);
