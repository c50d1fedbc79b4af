/* The operations that take one row at a time. */
#pragma once
#include "vectors.h"

static void normalise(const float *from, float *to, const float *weight, int64_t width, float epsilon) {
    vec partials[PARTIALS] = {0};
    int64_t whole = width / 16 * 16;
    for (int64_t i = 0; i < whole; i += 16)
        UNROLLED for (int p = 0; p < PARTIALS; p++)
            partials[p] = fused(load(from + i + p * LANES), load(from + i + p * LANES), partials[p]);
    float squares = total_of(partials);
    for (int64_t i = whole; i < width; i++) squares += from[i] * from[i];
    float scale = 1 / sqrtf(squares / (float)width + epsilon);
    for (int64_t i = 0; i < width; i++) to[i] = from[i] * scale * weight[i];
}

static void rms_norm(const Job *job, const Op *op, int64_t row) {
    const Model *model = job->model;
    int64_t width = model->widths[op->input];
    normalise(row_of(job, op->input, row), row_of(job, op->output, row), op->weight, width, model->rms_norm_eps);
}

static void find_rotations(const Job *job, int64_t row) {
    const Model *model = job->model;
    int64_t half = model->head_dim / 2;
    float *rotations = job->rotations + row * model->head_dim;
    for (int64_t i = 0; i < half; i++) {
        float angle = (float)job->pass->positions[row] * model->inv_freq[i]; /* rounded as transformers does */
        rotations[i] = (float)cos(angle) * model->rope_scale;
        rotations[half + i] = (float)sin(angle) * model->rope_scale;
    }
}

static void rotate(float *restrict head, const float *restrict rotations, int64_t half) {
    for (int64_t i = 0; i < half; i++) {
        float low = head[i], high = head[half + i];
        head[i] = low * rotations[i] - high * rotations[half + i];
        head[half + i] = high * rotations[i] + low * rotations[half + i];
    }
}

static void rope_and_cache(const Job *job, const Op *op, int64_t row) {
    const Model *model = job->model;
    int64_t dim = model->head_dim, slot = slot_offset(model, job->pass->slots[row]);
    float *head = row_of(job, op->input, row);
    for (int64_t h = 0; h < model->num_heads + model->num_kv_heads; h++, head += dim) {
        const float *weight = h < model->num_heads ? op->weight : op->extra;
        if (op->weight) normalise(head, head, weight, dim, model->rms_norm_eps);
        rotate(head, job->rotations + row * dim, dim / 2);
    }
    head = row_of(job, op->input, row) + model->num_heads * dim;
    for (int is_value = 0; is_value < 2; is_value++)
        for (int64_t h = 0; h < model->num_kv_heads; h++, head += dim)
            memcpy(head_start(model, op->layer, is_value, h) + slot, head, dim * sizeof(float));
}

static void silu_and_mul(const Job *job, const Op *op, int64_t row) {
    int64_t width = job->model->widths[op->output];
    const float *gates = row_of(job, op->input, row);
    float *to = row_of(job, op->output, row);
    for (int64_t i = 0; i < width; i += LANES) { /* past the width, the input's zero padding gives zeros */
        vec gate = load(gates + i), decay = exponential((vec)((uvec)gate | 0x80000000));
        store(to + i, gate * choose(gate < 0, decay, splat(1)) / (decay + 1) * load(gates + width + i));
    }
}

static void capture_hidden(const Job *job, const Op *op, int64_t row) {
    int64_t width = job->model->widths[HIDDEN];
    memcpy(job->pass->aux_hidden_states[op->layer] + row * width, row_of(job, op->input, row), width * sizeof(float));
}

/* Moves the pass's output rows to the top of a buffer. */
static void select_rows(const Job *job, int64_t buffer) {
    for (int64_t row = 0; row < job->pass->num_output_rows; row++)
        memmove(row_of(job, buffer, row), row_of(job, buffer, job->pass->output_rows[row]),
                job->model->widths[buffer] * sizeof(float));
}
