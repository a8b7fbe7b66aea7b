// sums += the products of the numbers in two words, lane by lane, for each scheme and CPU.
//
// The integer sums are exact in every method, so the method changes no bit. The instructions are
// in assembly, which keeps their order and needs no compiler flag.
#pragma once

#include "reduced_words.h"

#if defined(__x86_64__) && !defined(VECTOR_HEADER)
#define IS_X86 1
#else
#define IS_X86 0
#endif

typedef enum {
    // With what every CPU has. For int8 and bfloat16 that is no faster than float32.
    PLAIN,
    // With the CPU's own dot product.
    DOT,
    // On x86, for weights of at most 64: pairs of products then fit 16 bits.
    IN_PAIRS
} Multiplier;

// The number at `place` in each word, of so many bits.
INLINE i32v signed_field(i32v words, int place, int bits) {
    return BITS(i32v, BITS(u32v, words) << (32 - ((place + 1) * bits))) >> (32 - bits);
}

INLINE i32v add_int16_products(i32v sums, i32v left, i32v right, Multiplier multiplier) {
#if IS_X86
    i32v spare;
    if (multiplier == PLAIN) {
        __asm__ volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
                         : "+v"(sums), "=&v"(spare)
                         : "v"(left), "v"(right)
                         : "memory");
    } else if (LANES == 16) {
        __asm__ volatile("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right) : "memory");
    } else {
        __asm__ volatile("%{vex%} vpdpwssd %2, %1, %0"
                         : "+v"(sums)
                         : "v"(left), "v"(right)
                         : "memory");
    }
    return sums;
#elif defined(__aarch64__) && !defined(VECTOR_HEADER)
    typedef int16_t i16v __attribute__((ext_vector_type(LANES)));
    (void)multiplier;
    __asm__("smlal %0.4s, %1.4h, %3.h[0]\n smlal %0.4s, %2.4h, %3.h[1]"
            : "+&w"(sums)
            : "w"(CONVERT(i16v, right)), "w"(CONVERT(i16v, right >> 16)), "x"(left));
    return sums;
#else
    (void)multiplier;
    return sums + (signed_field(left, 0, 16) * signed_field(right, 0, 16)) +
           (signed_field(left, 1, 16) * signed_field(right, 1, 16));
#endif
}

INLINE i32v add_int8_products(i32v sums, i32v left, i32v right, Multiplier multiplier) {
#if IS_X86
    typedef int16_t Halves __attribute__((ext_vector_type(2 * LANES)));
    typedef uint16_t Pairs __attribute__((ext_vector_type(2 * LANES)));
    static const Halves ONES = 1;
    i32v spare;
    if (multiplier == PLAIN) {
        const Pairs a = BITS(Pairs, left);
        const Halves even = BITS(Halves, BITS(Pairs, right) << 8) >> 8;
        sums = add_int16_products(sums, BITS(i32v, a & UINT8_MAX), BITS(i32v, even), PLAIN);
        return add_int16_products(sums, BITS(i32v, a >> 8), BITS(i32v, BITS(Halves, right) >> 8),
                                  PLAIN);
    }
    if (multiplier == IN_PAIRS) {
        __asm__ volatile("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
                         : "+v"(sums), "=&v"(spare)
                         : "v"(left), "v"(right), "m"(ONES)
                         : "memory");
    } else if (LANES == 16) {
        __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right) : "memory");
    } else {
        __asm__ volatile("%{vex%} vpdpbusd %2, %1, %0"
                         : "+v"(sums)
                         : "v"(left), "v"(right)
                         : "memory");
    }
    return sums;
#else
#if defined(__aarch64__) && !defined(VECTOR_HEADER)
    if (multiplier == DOT) {
        __asm__(".arch_extension dotprod\n sdot %0.4s, %1.16b, %2.16b"
                : "+w"(sums)
                : "w"(left), "w"(right));
        return sums;
    }
#endif
    (void)multiplier;
#pragma unroll
    for (int place = 0; place < 4; place++) {
        const i32v byte = signed_field(left, place, 8);
        sums += (LEAST_BYTE < 0 ? byte : byte & UINT8_MAX) * signed_field(right, place, 8);
    }
    return sums;
#endif
}

// `sums` are floats.
INLINE i32v add_bfloat_products(i32v sums, i32v left, i32v right, Multiplier multiplier) {
#if IS_X86 && LANES == 16
    if (multiplier == DOT) {
        __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right) : "memory");
        return sums;
    }
#endif
    (void)multiplier;
    const u32v a = BITS(u32v, left);
    const u32v b = BITS(u32v, right);
    const f32v upper =
        multiply_add(BITS(f32v, a >> 16 << 16), BITS(f32v, b >> 16 << 16), BITS(f32v, sums));
    return BITS(i32v, multiply_add(BITS(f32v, a << 16), BITS(f32v, b << 16), upper));
}

INLINE i32v add_products(i32v sums, i32v left, i32v right, Scheme scheme, Multiplier multiplier) {
    return scheme == INT16  ? add_int16_products(sums, left, right, multiplier)
           : scheme == INT8 ? add_int8_products(sums, left, right, multiplier)
                            : add_bfloat_products(sums, left, right, multiplier);
}
