// Functions of vectors. Each is within five units in the last place for every float, and gives
// NaN, infinities and signed zeros as the C library does. The polynomials are minimax fits of the
// relative error on the ranges that are stated beside them.
#pragma once

#include "vector.h"

#define SIGN_BIT INT32_MIN
// Adding this rounds a small float to an integer, which is then the low bits of the sum.
#define ROUNDER 0x1.8p23F

INLINE f32v polynomial(f32v x, int count, const float coefficients[]) {
    f32v sum = coefficients[count - 1];
#pragma unroll
    for (int i = count - 2; i >= 0; i--) {
        sum = multiply_add(sum, x, coefficients[i]);
    }
    return sum;
}

// The coefficients come in the order of rising powers.
#define POLYNOMIAL(x, ...)                                                                         \
    polynomial(x, sizeof((float[]){__VA_ARGS__}) / sizeof(float), (float[]){__VA_ARGS__})

OVERLOADED f32v magnitude(f32v x) { return __builtin_elementwise_abs(x); }
OVERLOADED i32v magnitude(i32v x) { return choose(x < 0, -x, x); }
OVERLOADED i64v magnitude(i64v x) { return choose(as_bool(x < 0), -x, x); }

INLINE f32v with_sign_of(f32v size, f32v sign) {
    return __builtin_elementwise_copysign(size, sign);
}

// Either operand's NaN is the result.
OVERLOADED f32v maximum(f32v a, f32v b) { return choose(a != a, a, above(a, b)); }
OVERLOADED f32v minimum(f32v a, f32v b) { return choose(a != a, a, below(a, b)); }
OVERLOADED i32v maximum(i32v a, i32v b) { return __builtin_elementwise_max(a, b); }
OVERLOADED i32v minimum(i32v a, i32v b) { return __builtin_elementwise_min(a, b); }
OVERLOADED i64v maximum(i64v a, i64v b) { return __builtin_elementwise_max(a, b); }
OVERLOADED i64v minimum(i64v a, i64v b) { return __builtin_elementwise_min(a, b); }

// What does not fit gives the least integer. C leaves that undefined, and a compiler may then drop
// the check of an index that comes from it.
INLINE i32v truncate_to_i32(f32v x) {
    return CONVERT(i32v, choose(magnitude(x) < 0x1p31F, x, (f32v)-0x1p31F));
}

INLINE i64v truncate_to_i64(f32v x) {
    return CONVERT(i64v, choose(magnitude(x) < 0x1p63F, x, (f32v)-0x1p63F));
}

// No divisor traps: 0 is for the caller to refuse, and the least integer over -1 wraps.
#define INTEGER_DIVISION(Vector)                                                                   \
    OVERLOADED Vector quotient(Vector a, Vector b) {                                               \
        const Vector safe = choose(as_bool((b == 0) | (b == -1)), (Vector)1, b);                   \
        return choose(as_bool(b == -1), -a, a / safe);                                             \
    }

INTEGER_DIVISION(i32v)
INTEGER_DIVISION(i64v)

INLINE f32v power_of_two(i32v n) { return BITS(f32v, (n + 127) << 23); }

// x = n ln 2 + rest, with |rest| <= ln 2 / 2.
typedef struct {
    f32v rest;
    f32v n;
    i32v whole;
} Reduced;

INLINE Reduced reduce_by_ln2(f32v x) {
    const f32v rounded = multiply_add(x, 1.44269504F, ROUNDER);
    const f32v n = rounded - ROUNDER;
    const f32v rest = multiply_add(n, 1.9046542e-9F, multiply_add(n, -0.693147182F, x));
    return (Reduced){rest, n, BITS(i32v, rounded) - BITS(int32_t, ROUNDER)};
}

// For |x| <= ln 2 / 2.
INLINE f32v small_expm1(f32v x) {
    const f32v tail =
        POLYNOMIAL(x, 0.49999997F, 0.166665435F, 0.0416672006F, 0.00836651865F, 0.00138825213F);
    return multiply_add(x * x, tail, x);
}

INLINE f32v vector_exp(f32v x) {
    const Reduced r = reduce_by_ln2(below(89.0F, above(-104.0F, x)));
    const f32v near_one = small_expm1(r.rest) + 1.0F;
#ifdef HAS_SCALEF
    return scalef(near_one, r.n);
#else
    // Two factors reach the subnormal numbers and infinity.
    const i32v half = r.whole >> 1;
    return near_one * power_of_two(half) * power_of_two(r.whole - half);
#endif
}

// exp(x) for x <= 0, but 0 where that is subnormal: a matmul of such numbers is very slow on some
// cores, and beside the row's 1 they count for nothing.
INLINE f32v attention_weight(f32v x) {
    // Rounding this errs about as much as subtracting the row's peak has done already.
    const f32v power = x * 1.44269504F;
    const f32v rounded = power + ROUNDER;
    const f32v n = rounded - ROUNDER;
    const f32v near_one = POLYNOMIAL(power - n, 1.0F, 0.693147004F, 0.240222424F, 0.0555073395F,
                                     0.00967152044F, 0.00132647168F);
#ifdef HAS_SCALEF
    return choose(x < -87.0F, (f32v)0, scalef(near_one, n));
#else
    return choose(x < -87.0F, (f32v)0, near_one * power_of_two(BITS(i32v, rounded)));
#endif
}

// For x <= 88.
INLINE f32v vector_expm1(f32v x) {
    const Reduced r = reduce_by_ln2(above(-30.0F, x));
    const f32v scale = power_of_two(r.whole);
    return multiply_add(small_expm1(r.rest), scale, scale - 1.0F);
}

INLINE f32v vector_tanh(f32v x) {
    const f32v size = below(10.0F, magnitude(x));
    const f32v grown = vector_expm1(size + size);
    return with_sign_of(grown / (grown + 2.0F), x);
}

INLINE f32v vector_sigmoid(f32v x) {
    const f32v small = vector_exp(-magnitude(x));
    return choose(x < 0, small, (f32v)1) / (small + 1.0F);
}

INLINE f32v vector_erf(f32v x) {
    // The fit is for |x| <= 3.92, beyond which the result rounds to 1.
    const f32v size = magnitude(x);
    const f32v square = x * x;
    const f32v top = POLYNOMIAL(square, 1.12837911F, 0.190406188F, 0.0527486913F, 0.00376560609F,
                                0.000284882728F, 2.05009292e-06F);
    const f32v bottom = POLYNOMIAL(square, 1.0F, 0.502075851F, 0.114109002F, 0.0149691952F,
                                   0.0011625333F, 3.809177e-05F);
    return with_sign_of(choose(size > 3.92F, (f32v)1, below(1.0F, size * top / bottom)), x);
}

INLINE f32v vector_log(f32v x) {
    // x = m 2^n with sqrt(1/2) <= m < sqrt(2), and log m = 2 atanh((m - 1) / (m + 1)).
    const boolv is_subnormal = x < 0x1p-126F;
    const i32v bits = BITS(i32v, choose(is_subnormal, x * 0x1p24F, x));
    const i32v exponent = (bits - BITS(int32_t, 0.707106781F)) >> 23;
    const f32v m = BITS(f32v, bits - (exponent << 23));
    const f32v n = CONVERT(f32v, exponent - (is_subnormal & 24));
    const f32v s = (m - 1.0F) / (m + 1.0F);
    const f32v tail = s * s * POLYNOMIAL(s * s, 0.666667759F, 0.399775267F, 0.298721522F);
    // 2s = (m - 1) - s (m - 1), and m - 1 is exact.
    const f32v of_m = multiply_add(s, tail - (m - 1.0F), m - 1.0F);
    const f32v finite = multiply_add(n, 0.693147182F, multiply_add(n, -1.9046542e-9F, of_m));
    const f32v special = choose(x == 0, (f32v)-INF, choose(x < 0, (f32v)QUIET_NAN, x));
    return choose((x > 0) & (x < INF), finite, special);
}

INLINE f32v vector_softplus(f32v x) {
    // log(1 + e), corrected by what the sum has lost of e.
    const f32v e = vector_exp(-magnitude(x));
    const f32v sum = e + 1.0F;
    return above(0.0F, x) + (vector_log(sum) + ((e - (sum - 1.0F)) / sum));
}

// The rare functions are the C library's, lane by lane.
#define FROM_LIBM(name, ...)                                                                       \
    {                                                                                              \
        f32v y = 0;                                                                                \
        _Pragma("nounroll") for (int lane = 0; lane < LANES; lane++) {                             \
            y[lane] = __builtin_##name##f(__VA_ARGS__);                                            \
        }                                                                                          \
        return y;                                                                                  \
    }
#define UNARY_FROM_LIBM(name)                                                                      \
    static __attribute__((unused)) f32v libm_##name(f32v x) FROM_LIBM(name, x[lane])
#define BINARY_FROM_LIBM(name)                                                                     \
    static __attribute__((unused)) f32v libm_##name(f32v a, f32v b)                                \
        FROM_LIBM(name, a[lane], b[lane])

UNARY_FROM_LIBM(acos)
UNARY_FROM_LIBM(acosh)
UNARY_FROM_LIBM(asin)
UNARY_FROM_LIBM(asinh)
UNARY_FROM_LIBM(atan)
UNARY_FROM_LIBM(atanh)
UNARY_FROM_LIBM(cos)
UNARY_FROM_LIBM(cosh)
UNARY_FROM_LIBM(sin)
UNARY_FROM_LIBM(sinh)
UNARY_FROM_LIBM(tan)
BINARY_FROM_LIBM(fmod)
BINARY_FROM_LIBM(pow)

// Up to here, two doubles hold enough of pi to reduce an angle.
#define LARGE_ANGLE 0x1p27F

// sin(x + quarters pi / 2), for |x| <= LARGE_ANGLE.
INLINE f32v turned_sine(f32v x, int quarters) {
    const f64v wide = CONVERT(f64v, x);
    const f64v n = __builtin_elementwise_roundeven(wide * 0.63661977236758138);
    const f64v coarse = __builtin_elementwise_fma(n, (f64v)-1.5707963267948966, wide);
    const f32v r =
        CONVERT(f32v, __builtin_elementwise_fma(n, (f64v)-6.123233995736766e-17, coarse));
    const i32v quarter = CONVERT(i32v, n) + quarters;
    // The fits are for |r| <= pi / 4.
    const f32v square = r * r;
    const f32v odd = POLYNOMIAL(square, -0.166666552F, 0.0083321603F, -0.000195151981F);
    const f32v even =
        POLYNOMIAL(square, 1.0F, -0.5F, 0.0416666195F, -0.00138866808F, 2.43834584e-05F);
    const f32v y = choose((quarter & 1) != 0, even, multiply_add(r * square, odd, r));
    return BITS(f32v, BITS(i32v, y) ^ ((quarter << 30) & SIGN_BIT));
}

INLINE f32v vector_sin(f32v x) {
    if (lanes_of(magnitude(x) <= LARGE_ANGLE) != ALL_LANES) {
        return libm_sin(x);
    }
    return choose(x == 0, x, turned_sine(x, 0));
}

INLINE f32v vector_cos(f32v x) {
    return lanes_of(magnitude(x) <= LARGE_ANGLE) == ALL_LANES ? turned_sine(x, 1) : libm_cos(x);
}

// Reductions keep their totals in doubles, so that the error does not grow with the length.
#define TIMES(a, b) ((a) * (b))

INLINE f64v total_of_sum(f64v x) {
    ACROSS_LANES(x, PLUS)
    return x;
}

INLINE f64v total_of_product(f64v x) {
    ACROSS_LANES(x, TIMES)
    return x;
}

INLINE f32v total_of_maximum(f32v x) {
    ACROSS_LANES(x, maximum)
    return x;
}

INLINE f32v total_of_minimum(f32v x) {
    ACROSS_LANES(x, minimum)
    return x;
}
