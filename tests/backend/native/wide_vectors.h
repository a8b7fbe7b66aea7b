// Vectors of AVX-512's width, from any instructions. No emulator has the real ones, so this is how
// a host without them tests the tiles and the masks of that width.
#pragma once

#define LANE_NUMBERS ((i32v){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
#define TILE_PANELS 4

#define zip_low(a, b)                                                                              \
    __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23)
#define zip_high(a, b)                                                                             \
    __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31)

INLINE lanes lanes_of(boolv condition) {
    return (lanes)__builtin_reduce_add(condition & ((i32v)1 << LANE_NUMBERS));
}

static __attribute__((unused, noinline)) f32v load_part(const float *from, lanes active) {
    f32v x = 0;
    for (int lane = 0; lane < LANES; lane++) {
        x[lane] = active >> lane & 1 ? from[lane] : 0;
    }
    return x;
}

static __attribute__((unused, noinline)) void store_part(float *to, f32v x, lanes active) {
    for (int lane = 0; lane < LANES; lane++) {
        if (active >> lane & 1) {
            to[lane] = x[lane];
        }
    }
}

INLINE f32v above(f32v a, f32v b) { return a > b ? a : b; }
INLINE f32v below(f32v a, f32v b) { return a < b ? a : b; }
