// Weights that 16 bits hold exactly. They are widened as they are read, so the arithmetic and its
// results are those of float32, with half of the traffic from memory.
//
// A matmul's lie as [block][row][TILE_COLUMNS], so that a few rows read them as one stream. That is
// a fifth faster than reading four panels side by side.
#pragma once

#include "tile.h"

// As in `narrow.py`.
typedef enum { AS_FLOAT32, AS_BFLOAT16, AS_FLOAT16 } Storage;

// The floats that one row of a block takes the room of.
#define NARROW_ROW (TILE_COLUMNS / 2)

INLINE f32v widen_halves(u16v halves, int64_t storage) {
    if (storage == AS_BFLOAT16) {
        return BITS(f32v, CONVERT(i32v, halves) << 16);
    }
#if defined(__x86_64__) && !defined(VECTOR_HEADER)
    f32v x;
    __asm__("vcvtph2ps %1, %0" : "=v"(x) : "vm"(halves));
    return x;
#else
    typedef _Float16 f16v __attribute__((ext_vector_type(LANES)));
    return CONVERT(f32v, BITS(f16v, halves));
#endif
}

// Offsets and strides count elements of 16 bits.
OVERLOADED f32v gather(const int32_t *base, int64_t storage, i64v offsets, lanes active) {
    uint16_t each[LANES] = {0};
    for (lanes left = active; left; left &= left - 1) {
        const int lane = __builtin_ctz(left);
        __builtin_memcpy(&each[lane], (const char *)base + (2 * offsets[lane]), sizeof *each);
    }
    u16v halves;
    __builtin_memcpy(&halves, each, sizeof halves);
    return widen_halves(halves, storage);
}

// As `load_strided`.
INLINE f32v load_narrow(const void *base, int64_t storage, int64_t offset, int64_t stride,
                        lanes active) {
    if (stride != 1 || active != ALL_LANES) {
        return gather((const int32_t *)base, storage, (consecutive(0) * stride) + offset, active);
    }
    u16v halves;
    __builtin_memcpy(&halves, (const char *)base + (2 * offset), sizeof halves);
    return widen_halves(halves, storage);
}

// As `multiply_tile`, bit for bit, for FEW_ROWS by a whole block. The result has room for
// TILE_COLUMNS.
void multiply_narrow_tile(const Tile *tile, int64_t storage, int64_t rows, int64_t columns);

// Widens the right operand of such a tile into panels of `tile->depth` rows.
void widen_panels(const Tile *tile, int64_t storage, int64_t columns, float *to);
