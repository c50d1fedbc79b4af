/* The structs that Python passes to the C back end. bindings.py mirrors them field for field.
 *
 * One rule holds in every kernel: each output value is a chain of operations in a fixed order. Vector lanes
 * and threads only ever hold different outputs, so a row's result does not depend on its batch, on the number
 * of threads, or on the width of the vectors. */
#pragma once
#include <stdint.h>

#define INTERFACE_VERSION 6 /* raise it, here and in bindings.py, when a field or its meaning changes */

enum { PANEL = 16 }; /* output columns that are stored together; every matrix is padded to whole pairs of them */
enum { GROUP = 32 }; /* inputs that share a quantisation scale; every matrix is padded to whole groups */
enum { PAGE = 32 };  /* KV slots that lie next to each other for one head */

/* The operations and the buffers are those of models/ops.py. */
typedef enum { RMS_NORM, LINEAR, ROPE_AND_CACHE, ATTENTION, SILU_AND_MUL, CAPTURE_HIDDEN, SELECT_ROWS } OpKind;
enum { HIDDEN, NORMED, QKV, ATTENDED, GATE_UP, ACTIVATED, LOGITS, BUFFERS };
/* The format of a weight. BFLOAT16_INPUTS is BFLOAT16, with the inputs rounded to bfloat16 as well. */
typedef enum { FLOAT32, BFLOAT16, FLOAT16, INT8, INT4, BFLOAT16_INPUTS } Format;

typedef struct {
    int64_t kind;
    int64_t input, output;  /* buffers. SELECT_ROWS works in place, and its `input` has a bit for each buffer */
    int64_t layer;          /* counted from this model's first layer. SELECT_ROWS: `unless_captured`, or -1 */
    int64_t sliding_window; /* ATTENTION: how many of the latest keys a row sees, or 0 for all */
    int64_t format, accumulate;
    const void *weight; /* LINEAR: the panels. RMS_NORM: the weight. ROPE_AND_CACHE: q_norm_weight, or NULL */
    const float *extra; /* LINEAR: the bias. ROPE_AND_CACHE: k_norm_weight. May be NULL */
} Op;

typedef struct {
    const Op *ops;
    int64_t num_ops, num_layers, num_heads, num_kv_heads, head_dim;
    int64_t cache_dim; /* head_dim, padded with zeros to a multiple of 16 */
    float *cache;      /* [page][layer][key or value][kv head][PAGE][cache_dim] */
    const float *inv_freq;
    int64_t widths[BUFFERS], strides[BUFFERS]; /* columns beyond a buffer's width stay zero */
    float rms_norm_eps, rope_scale;
} Model;

typedef struct {
    int64_t first_row, rows;
    const int32_t *key_slots; /* the slots of the context, then those of the segment's own rows */
    int64_t num_keys;
    const uint8_t *mask; /* [rows][masked]: which of the last `masked` keys a row sees. Every row sees the others */
    int64_t masked;
} Segment;

/* How to sample from one row of logits, and where the results go. */
typedef struct {
    int64_t vocab_size; /* ids from here on are never sampled */
    uint64_t noise_key;
    int64_t top_k;
    float temperature, top_p, min_p, repetition_penalty;
    int64_t num_adjustments;
    const int32_t *adjusted_ids;
    const float *amounts; /* [num_adjustments][3]: bias, whether the repetition penalty applies, amount to subtract */
    const uint32_t *token_bitmask; /* a bit for each allowed id, lowest first, or NULL to allow all */
    int64_t num_candidates, num_logprobs;
    int32_t *ids;  /* out: the candidates, then the most likely tokens. The first is -1 if a logit is not finite */
    float *values; /* out: the candidates' confidences, those tokens' logprobs, and the sampled token's logprob */
    float *logprob_stats; /* out, or NULL: a row of Readout.logprob_stats, and then the processed logprob */
} Sampling;

typedef struct {
    int64_t threads, rows, num_segments, num_output_rows;
    const Segment *segments;
    const int32_t *positions, *slots;
    const int32_t *output_rows; /* the ascending rows that SELECT_ROWS keeps */
    const Sampling *sampling;   /* one for each output row */
    float *buffers[BUFFERS];
    /* NULL, or for each layer's input and then the last layer's output: [rows][hidden] to copy it into, or NULL */
    float *const *aux_hidden_states;
} Pass;

typedef enum { PORTABLE, AVX2, AVX512, AVX512_VNNI, AVX512_BF16 } InstructionSet;

#define EXPORT __attribute__((visibility("default")))
EXPORT int outrider_interface_version(void);
EXPORT int outrider_best_instruction_set(void);
/* Runs every operation, and then samples. Returns 0, or an errno value if memory or threads ran out. */
EXPORT int outrider_run(const Model *model, const Pass *pass, int instruction_set);
/* Reads `size` bytes in `streams` streams a thread, for the bandwidth probe. Returns as outrider_run does. */
EXPORT int outrider_read(const char *bytes, int64_t size, int streams, int threads);
