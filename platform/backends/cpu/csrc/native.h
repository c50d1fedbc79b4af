/* What Python hands to the C back end. backends/library.py mirrors these structures field for field.
 *
 * One rule holds in every kernel: each output value is a chain of operations in a fixed order. Vector lanes
 * and threads only ever hold different outputs, so a row's result does not depend on its batch, on the number
 * of threads, or on the width of the vectors. */
#pragma once
#include <stdint.h>

#define INTERFACE_VERSION 5 /* raise it, here and in library.py, with any change below */

enum { PANEL = 16 }; /* output columns that are stored together; every matrix is padded to whole pairs of them */
enum { GROUP = 32 }; /* inputs that share a quantisation scale; every matrix is padded to whole groups */
enum { PAGE = 32 };  /* cache slots that lie next to each other for one head */

typedef enum { NORM, MATMUL, ROPE_STORE, ATTEND, SWIGLU, TAP, NARROW } Kind;
typedef enum { FLOAT32, BFLOAT16, FLOAT16, INT8, INT4, ROUNDED } Format; /* the last is BFLOAT16, inputs too */
enum { HIDDEN, NORMED, QKV, ATTENDED, GATE_UP, ACTIVATED, LOGITS, BUFFERS };

typedef struct {
    int64_t kind, source, target;
    int64_t layer;  /* counted from the first layer that this model holds. NARROW: the tap it yields to, or -1 */
    int64_t window; /* ATTEND: how many of the latest keys a row sees, or 0 for all */
    int64_t format, accumulate;
    const void *weight; /* MATMUL: panels. NORM: gains. ROPE_STORE: the queries' gains, or NULL */
    const float *extra; /* MATMUL: bias. ROPE_STORE: the keys' gains. May be NULL */
} Op;

typedef struct {
    const Op *ops;
    int64_t op_count, layers, heads, kv_heads, head_dim;
    int64_t cache_dim; /* head_dim, padded with zeros to a multiple of 16 */
    float *cache;      /* [page][layer][key or value][kv head][PAGE][cache_dim] */
    const float *frequencies;
    int64_t widths[BUFFERS], strides[BUFFERS]; /* columns beyond a buffer's width stay zero */
    float epsilon, rope_scale;
} Model;

typedef struct {
    int64_t first_row, rows;
    const int32_t *keys; /* the slots of its context, then its own */
    int64_t key_count;
    const uint8_t *mask; /* [rows][masked]: which of the last `masked` keys a row sees. It sees all the others */
    int64_t masked;
} Segment;

/* How to reduce one row of logits, and where the results go. */
typedef struct {
    int64_t vocabulary; /* ids from here on are never chosen */
    uint64_t noise_key;
    int64_t top_k;
    float temperature, top_p, min_p, repetition;
    int64_t edit_count;
    const int32_t *edit_ids;
    const float *edits; /* [edit_count][3]: bias, whether the repetition penalty applies, amount to subtract */
    const uint32_t *allowed; /* a bit for each id of the vocabulary, lowest first, or NULL to ban none */
    int64_t choices, alternatives;
    int32_t *ids;  /* out: the choices, then the alternatives. The first is -1 if a logit is not finite */
    float *values; /* out: the choices' confidences, the alternatives' log-probabilities, the first choice's */
    float *spread; /* out, or NULL: the four values of a row of Readout.spreads, and then its chance */
} Draw;

typedef struct {
    int64_t threads, rows, segment_count, wanted_count;
    const Segment *segments;
    const int32_t *positions, *slots;
    const int32_t *wanted; /* ascending rows that go on past NARROW */
    const Draw *draws;     /* one for each wanted row */
    float *buffers[BUFFERS];
    float *const *taps; /* [rows][hidden] or NULL, for each layer's input and then for the last one's output */
} Pass;

typedef enum { PORTABLE, AVX2, AVX512, AVX512_VNNI, AVX512_BF16 } InstructionSet;

#define EXPORT __attribute__((visibility("default")))
EXPORT int outrider_interface_version(void);
EXPORT int outrider_best_instruction_set(void);
/* Runs every operation and every draw. Returns 0, or an errno value if memory or threads ran out. */
EXPORT int outrider_run(const Model *model, const Pass *pass, int instruction_set);
/* Reads `size` bytes in `streams` streams a thread, for the bandwidth probe. Returns as outrider_run does. */
EXPORT int outrider_read(const char *bytes, int64_t size, int streams, int threads);
