// NEON: 32 registers of 4 floats, and no masked moves.
#pragma once

#define LANE_NUMBERS ((i32v){0, 1, 2, 3})
#define TILE_PANELS 1

#define zip_low(a, b) __builtin_shufflevector(a, b, 0, 4, 1, 5)
#define zip_high(a, b) __builtin_shufflevector(a, b, 2, 6, 3, 7)

INLINE lanes lanes_of(boolv condition) {
    return (lanes)__builtin_reduce_add(condition & ((i32v)1 << LANE_NUMBERS));
}

INLINE f32v load_part(const float *from, lanes active) {
    if (__builtin_expect(active == ALL_LANES, 1)) {
        return load_all(from);
    }
    f32v x = 0;
    for (int lane = 0; lane < LANES; lane++) {
        if (active >> lane & 1) {
            x[lane] = from[lane];
        }
    }
    return x;
}

INLINE void store_part(float *to, f32v x, lanes active) {
    if (__builtin_expect(active == ALL_LANES, 1)) {
        store_all(to, x);
        return;
    }
    for (int lane = 0; lane < LANES; lane++) {
        if (active >> lane & 1) {
            to[lane] = x[lane];
        }
    }
}

INLINE f32v above(f32v a, f32v b) {
    return BITS(f32v, (BITS(i32v, a) & (a > b)) | (BITS(i32v, b) & ~(a > b)));
}

INLINE f32v below(f32v a, f32v b) {
    return BITS(f32v, (BITS(i32v, a) & (a < b)) | (BITS(i32v, b) & ~(a < b)));
}
