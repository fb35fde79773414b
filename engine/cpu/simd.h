/* Vectors of the machine's own width, written with the compiler's vector extensions. */
#pragma once
#include <stdint.h>

/* TILE rows by two vectors of accumulators must fit in the registers, beside the operands. */
#if defined(__AVX512F__)
enum { LANES = 16, TILE = 12 };
#elif defined(__AVX__)
enum { LANES = 8, TILE = 6 };
#elif defined(__aarch64__)
enum { LANES = 4, TILE = 12 };
#else
enum { LANES = 4, TILE = 4 };
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float vec __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef uint32_t uvec __attribute__((vector_size(LANES * 4), aligned(4), may_alias));

INLINE vec load(const float *from) { return *(const vec *)from; }
INLINE void store(float *to, vec value) { *(vec *)to = value; }
INLINE vec splat(float value) { return value - (vec){0}; }
INLINE int least(int a, int b) { return a < b ? a : b; }

INLINE vec pick(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
INLINE vec larger(vec a, vec b) { return pick(a > b, a, b); }

/* Both reduce by halves, which keeps the chain of dependent operations short. */
INLINE float sum_of(vec value) {
    float lanes[LANES];
    store(lanes, value);
    UNROLLED for (int half = LANES / 2; half; half /= 2)
        UNROLLED for (int at = 0; at < half; at++) lanes[at] += lanes[at + half];
    return lanes[0];
}

INLINE float largest_of(vec value) {
    float lanes[LANES];
    store(lanes, value);
    UNROLLED for (int half = LANES / 2; half; half /= 2)
        UNROLLED for (int at = 0; at < half; at++)
            lanes[at] = lanes[at] > lanes[at + half] ? lanes[at] : lanes[at + half];
    return lanes[0];
}

/* e^x = 2^n * e^r with |r| <= ln(2)/2, where seven Taylor terms reach fp32 precision.
 * The clamp keeps results, and products of them, clear of the slow subnormal range. */
INLINE vec exp_of(vec x) {
    x = pick(x > splat(60), splat(60), larger(x, splat(-60)));
    const float rounder = 12582912.0f; /* 1.5 * 2^23: adding it rounds to a whole number */
    vec shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    vec r = x - n * 0.693359375f + n * 2.12194440e-4f; /* ln 2, in two exact parts */
    vec series = splat(1.0f / 5040);
    series = series * r + 1.0f / 720;
    series = series * r + 1.0f / 120;
    series = series * r + 1.0f / 24;
    series = series * r + 1.0f / 6;
    series = series * r + 0.5f;
    series = series * r + 1.0f;
    series = series * r + 1.0f;
    return series * (vec)(((uvec)shifted + 127) << 23);
}
