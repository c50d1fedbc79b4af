/* A forward pass with its working memory, and the helpers that all the kernels share. */
#pragma once
#include <math.h>
#include <string.h>

#include "native.h"
#include "thread_pool.h"

enum { MAX_QUERIES = 32 }; /* the most queries that attend together, on any instruction set */

typedef struct {
    const Model *model;
    const Pass *pass;
    float *rotations; /* [rows][head_dim]: cosines, then sines */
    float *packed;    /* the input of the current matrix product, in the order that its tiles read it */
    float *scratch;   /* `scratch_size` floats for each thread */
    int64_t scratch_size;
} Job;

#if defined(__x86_64__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define KNOWS_BF16 1 /* an older compiler builds the other instruction sets */
#endif

#if defined(__OPTIMIZE__)
#define INLINE static inline __attribute__((always_inline))
#else
#define INLINE static inline /* with no constants folded, inlining would only multiply the code */
#endif
#define UNROLLED _Pragma("GCC unroll 32")
#define EACH_TASK(task, thread, total) for (int64_t task; (task = pool_claim(thread, total)) >= 0;)

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t parts(int64_t total, int64_t size) { return (total + size - 1) / size; }
static inline int64_t round_up(int64_t total, int64_t size) { return parts(total, size) * size; }

static inline float *row_of(const Job *job, int64_t buffer, int64_t row) {
    return job->pass->buffers[buffer] + row * job->model->strides[buffer];
}

static inline float *scratch_of(const Job *job, const Thread *thread) {
    return job->scratch + thread->id * job->scratch_size;
}

/* An entry of the cache lies at its head's start plus its slot's offset. */
static inline float *head_start(const Model *model, int64_t layer, int is_value, int64_t head) {
    return model->cache + ((layer * 2 + is_value) * model->num_kv_heads + head) * PAGE * model->cache_dim;
}

static inline int64_t slot_offset(const Model *model, uint32_t slot) {
    return (slot / PAGE * model->num_layers * 2 * model->num_kv_heads * PAGE + slot % PAGE) * model->cache_dim;
}

void run_portable(Thread *thread, void *job);
void run_avx2(Thread *thread, void *job);
void run_avx512(Thread *thread, void *job);
void run_avx512_vnni(Thread *thread, void *job);
void run_avx512_bf16(Thread *thread, void *job);
