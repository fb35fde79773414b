/* Arithmetic for int8 weights, which meet 16-bit activations in 32-bit sums.
 *
 * Activations have outliers that 8 bits cannot hold, and x86 multiplies pairs of 16-bit numbers at
 * twice its fp32 rate, which is all that 8 bits would give without VNNI. */
#pragma once
#if defined(__SSE2__)
#include <immintrin.h>
#endif

#include "simd.h"

typedef int16_t pairs __attribute__((vector_size(LANES * 4), aligned(4), may_alias));

/* Each lane of `a` and `b` holds two 16-bit numbers. Their two products are added to `sum`. */
INLINE ivec add_products(ivec sum, ivec a, ivec b) {
#if defined(__AVX512VNNI__)
    return (ivec)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#elif defined(__AVX512BW__)
    sum += (ivec)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVXVNNI__)
    return (ivec)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
#elif defined(__AVX2__) && !defined(__AVX512F__)
    sum += (ivec)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__SSE2__) && !defined(__AVX__)
    sum += (ivec)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
    sum += ((ivec)((uvec)a << 16) >> 16) * ((ivec)((uvec)b << 16) >> 16) + (a >> 16) * (b >> 16);
#endif
#if defined(__SSE2__)
    /* Or the compiler regroups the additions, and runs out of registers. */
    __asm__("" : "+v"(sum));
#endif
    return sum;
}

INLINE ivec low_bytes(ivec four) { return (ivec)((pairs)((uvec)four << 8) >> 8); }
INLINE ivec high_bytes(ivec four) { return (ivec)((pairs)four >> 8); }

/* Two vectors, rounded to 16 bits, as one vector of pairs. */
INLINE ivec paired(vec low, vec high) {
    return (ivec)(((uvec)(low + ROUNDER) & 0xffff) | (uvec)(high + ROUNDER) << 16);
}

/* The value of one step of a row's integers: as fine as 16 bits allow, yet coarse enough that no
 * weights could overflow a sum (127 times 16 million is below 2^31). */
INLINE float step_size(float largest, float total) {
    const float to_fit = largest / 32767, to_sum = total / 16e6f;
    return (to_fit > to_sum ? to_fit : to_sum) + 1e-30f;
}
