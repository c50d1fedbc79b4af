#include "job.h"
#if defined(__x86_64__)
#include <immintrin.h>
#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define LANES 8
#define TILE_ROWS 6 /* by two vectors: twelve sums in sixteen registers */
#define RUN run_avx2
#include "vectors.h"

INLINE vec fused(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec load_float16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE vec load_bfloat16(const void *from) { return (vec)((uvec)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)) << 16); }

INLINE ivec dot4_unsigned(bytes a, bytes b, ivec total) {
    return total + (ivec)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)a, (__m256i)b), _mm256_set1_epi16(1));
}

INLINE ivec dot4(bytes a, bytes b, ivec total) {
    return dot4_unsigned((bytes)_mm256_abs_epi8((__m256i)a), (bytes)_mm256_sign_epi8((__m256i)b, (__m256i)a), total);
}

#include "run.h"
#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
