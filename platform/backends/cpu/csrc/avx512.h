/* What the AVX-512 instruction sets share. */
#pragma once
#define LANES 16
#define TILE_ROWS 12 /* by two vectors: twenty-four sums in thirty-two registers */
#include "vectors.h"

INLINE vec fused(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec load_float16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }

INLINE vec load_bfloat16(const void *from) {
    return (vec)((uvec)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)) << 16);
}

#if VNNI
INLINE ivec dot4_unsigned(bytes a, bytes b, ivec total) {
    return (ivec)_mm512_dpbusd_epi32((__m512i)total, (__m512i)a, (__m512i)b);
}

INLINE ivec dot4(bytes a, bytes b, ivec total) { return dot4_unsigned(a ^ -128, b, total); }
#else
INLINE ivec dot4_unsigned(bytes a, bytes b, ivec total) {
    return total + (ivec)_mm512_madd_epi16(_mm512_maddubs_epi16((__m512i)a, (__m512i)b), _mm512_set1_epi16(1));
}

INLINE ivec dot4(bytes a, bytes b, ivec total) {
    __m512i signed_b = _mm512_mask_blend_epi8(_mm512_movepi8_mask((__m512i)a), (__m512i)b, (__m512i)-b);
    return dot4_unsigned((bytes)_mm512_abs_epi8((__m512i)a), (bytes)signed_b, total);
}
#endif

#if PAIRS
INLINE vec dot2(uvec a, uvec b, vec total) { return _mm512_dpbf16_ps(total, (__m512bh)a, (__m512bh)b); }
#endif

#include "run.h"
