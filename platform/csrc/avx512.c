#include "job.h"
#if defined(__x86_64__)
#if !defined(EMULATE_AVX512) /* the tests supply the intrinsics, to run these kernels on any processor */
#include <immintrin.h>
#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq")
#endif
#endif

#define LANES 16
#define TILE_ROWS 12 /* by two vectors: twenty-four sums in thirty-two registers */
#define RUN run_avx512
#include "vectors.h"

INLINE vec fused(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec load_float16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }

INLINE vec load_bfloat16(const void *from) {
    return (vec)((uvec)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)) << 16);
}

INLINE ivec dot4(bytes a, bytes b, ivec total) {
    __m512i signed_b = _mm512_mask_blend_epi8(_mm512_movepi8_mask((__m512i)a), (__m512i)b, (__m512i)-b);
    __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8((__m512i)a), signed_b);
    return total + (ivec)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
}

#include "run.h"
#if defined(__clang__) && !defined(EMULATE_AVX512)
#pragma clang attribute pop
#endif
#endif
