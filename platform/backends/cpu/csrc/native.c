/* The library's entry points: size a pass's working memory and hand it to the kernels of one instruction set. */
#include <errno.h>
#include <stdlib.h>

#include "job.h"

int outrider_interface_version(void) { return INTERFACE_VERSION; }

int outrider_best_instruction_set(void) {
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")) {
        if (!__builtin_cpu_supports("avx512vnni")) return AVX512;
#if KNOWS_BF16
        /* Intel's cores have two full-width units for fused(), and gain nothing from dot2(). */
        if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd")) return AVX512_BF16;
#endif
        return AVX512_VNNI;
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return AVX2; /* these all have F16C */
#endif
    return PORTABLE;
}

static float *floats(int64_t count) { return aligned_alloc(64, round_up(count, 16) * sizeof(float)); }

static int64_t scratch_size(const Model *model, const Pass *pass) {
    int64_t keys = 0;
    for (int64_t s = 0; s < pass->num_segments; s++) keys = larger(keys, pass->segments[s].num_keys);
    int64_t attention = (keys + 16 + 2 * model->cache_dim) * MAX_QUERIES;
    return larger(attention, larger(pass->rows * 2 * PANEL, 2 * round_up(model->widths[LOGITS], 16)));
}

static int64_t widest_linear_input(const Model *model) {
    int64_t width = 1;
    for (const Op *op = model->ops; op < model->ops + model->num_ops; op++)
        if (op->kind == LINEAR) width = larger(width, model->widths[op->input]);
    return width;
}

static void (*const KERNELS[])(Thread *, void *) = {
    run_portable,
#if defined(__x86_64__)
    run_avx2, run_avx512, run_avx512_vnni,
#endif
#if KNOWS_BF16
    run_avx512_bf16,
#endif
};

int outrider_run(const Model *model, const Pass *pass, int instruction_set) {
    int threads = (int)smaller(pass->threads, MAX_THREADS);
    Job job = {.model = model, .pass = pass, .scratch_size = scratch_size(model, pass)};
    job.rotations = floats(pass->rows * model->head_dim);
    job.packed = floats(pass->rows * round_up(widest_linear_input(model), GROUP));
    job.scratch = floats(threads * job.scratch_size);
    int error = job.rotations && job.packed && job.scratch ? pool_run(threads, KERNELS[instruction_set], &job) : ENOMEM;
    free(job.rotations), free(job.packed), free(job.scratch);
    return error;
}

typedef struct {
    const char *bytes;
    int64_t size, streams;
} BandwidthProbe;

static void read_share(Thread *thread, void *argument) {
    const BandwidthProbe *probe = argument;
    int64_t length = probe->size / thread->size / probe->streams / 64 * 64;
    const volatile char *share = probe->bytes + thread->id * probe->streams * length;
    for (int64_t line = 0; line < length; line += 64)
        for (int64_t stream = 0; stream < probe->streams; stream++) {
            __builtin_prefetch((const char *)share + stream * length + line + 2048);
            (void)share[stream * length + line];
        }
}

int outrider_read(const char *bytes, int64_t size, int streams, int threads) {
    return pool_run((int)smaller(threads, MAX_THREADS), read_share, &(BandwidthProbe){bytes, size, streams});
}
