// AVX-512: 32 registers of 16 floats. The builtins stand in for <immintrin.h>, which takes longer
// to parse than a model's kernels take to compile.
#pragma once

#define LANE_NUMBERS ((i32v){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
#define TILE_PANELS 4
#define HAS_SCALEF
#define CURRENT_ROUNDING 4

#define zip_low(a, b)                                                                              \
    __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23)
#define zip_high(a, b)                                                                             \
    __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31)

INLINE lanes lanes_of(boolv condition) { return __builtin_ia32_cvtd2mask512(condition); }

INLINE f32v load_part(const float *from, lanes active) {
    return __builtin_ia32_loadups512_mask(from, (f32v)0, (uint16_t)active);
}

INLINE void store_part(float *to, f32v x, lanes active) {
    __builtin_ia32_storeups512_mask(to, x, (uint16_t)active);
}

INLINE f32v above(f32v a, f32v b) { return __builtin_ia32_maxps512(a, b, CURRENT_ROUNDING); }
INLINE f32v below(f32v a, f32v b) { return __builtin_ia32_minps512(a, b, CURRENT_ROUNDING); }

// x * 2^n, rounded once.
INLINE f32v scalef(f32v x, f32v n) {
    return __builtin_ia32_scalefps512_mask(x, n, x, ALL_LANES, CURRENT_ROUNDING);
}
