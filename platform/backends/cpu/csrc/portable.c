/* The kernels for any other processor. On aarch64 the compiler turns these four-lane vectors into NEON. */
#define LANES 4
#define TILE_ROWS 8
#define RUN run_portable
#include "vectors.h"

INLINE vec fused(vec a, vec b, vec c) {
#if defined(__FP_FAST_FMAF) || defined(__aarch64__)
    UNROLLED for (int lane = 0; lane < LANES; lane++) c[lane] = fmaf(a[lane], b[lane], c[lane]);
    return c;
#else
    return a * b + c; /* rounded twice, since fmaf in software is many times slower */
#endif
}

INLINE uvec load_halves(const void *from) {
    uint16_t __attribute__((vector_size(2 * LANES))) halves;
    memcpy(&halves, from, sizeof halves);
    return __builtin_convertvector(halves, uvec);
}

INLINE vec load_float16(const void *from) {
    uvec bits = load_halves(from);
    vec size = (vec)((bits & 0x7fff) << 13) * 0x1p112f; /* corrects the exponent's bias, for subnormals too */
    size = choose(size > 65504.f, splat(INFINITY), size);
    return (vec)((uvec)size | (bits & 0x8000) << 16);
}

INLINE vec load_bfloat16(const void *from) { return (vec)(load_halves(from) << 16); }

INLINE ivec dot4(bytes a, bytes b, ivec total) {
    UNROLLED for (int shift = 0; shift < 32; shift += 8)
        total += ((ivec)((uvec)a << shift) >> 24) * ((ivec)((uvec)b << shift) >> 24);
    return total;
}

INLINE ivec dot4_unsigned(bytes a, bytes b, ivec total) { return dot4(a, b, total); }

#include "run.h"
