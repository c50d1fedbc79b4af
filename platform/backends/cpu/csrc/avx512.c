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

#define RUN run_avx512
#include "avx512.h"
#if defined(__clang__) && !defined(EMULATE_AVX512)
#pragma clang attribute pop
#endif
#endif
