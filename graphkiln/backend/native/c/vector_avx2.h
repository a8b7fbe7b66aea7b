// AVX2 with FMA: 16 registers of 8 floats.
#pragma once

#define LANE_NUMBERS ((i32v){0, 1, 2, 3, 4, 5, 6, 7})
#define TILE_PANELS 1

#define zip_low(a, b) __builtin_shufflevector(a, b, 0, 8, 1, 9, 2, 10, 3, 11)
#define zip_high(a, b) __builtin_shufflevector(a, b, 4, 12, 5, 13, 6, 14, 7, 15)

INLINE lanes lanes_of(boolv condition) {
    return (lanes)__builtin_ia32_movmskps256(BITS(f32v, condition));
}

INLINE i32v in_sign_bits(lanes active) { return (i32v)(int32_t)active << (31 - LANE_NUMBERS); }

// Masked moves are slow on AMD's cores, so whole vectors take a branch round them.
INLINE f32v load_part(const float *from, lanes active) {
    if (__builtin_expect(active == ALL_LANES, 1)) {
        return load_all(from);
    }
    return __builtin_ia32_maskloadps256((const void *)from, in_sign_bits(active));
}

INLINE void store_part(float *to, f32v x, lanes active) {
    // Otherwise clang makes a masked move of a choice between a new value and the stored one.
    __asm__("" : "+x"(x));
    if (__builtin_expect(active == ALL_LANES, 1)) {
        store_all(to, x);
    } else {
        __builtin_ia32_maskstoreps256((void *)to, in_sign_bits(active), x);
    }
}

INLINE f32v above(f32v a, f32v b) { return __builtin_ia32_maxps256(a, b); }
INLINE f32v below(f32v a, f32v b) { return __builtin_ia32_minps256(a, b); }
