/* The operations that take one row at a time. */
#pragma once
#include "vectors.h"

static void normalise(const float *from, float *to, const float *gains, int64_t width, float epsilon) {
    vec partials[PARTIALS] = {0};
    int64_t whole = width / 16 * 16;
    for (int64_t i = 0; i < whole; i += 16)
        UNROLLED for (int p = 0; p < PARTIALS; p++)
            partials[p] = fused(load(from + i + p * LANES), load(from + i + p * LANES), partials[p]);
    float squares = total_of(partials);
    for (int64_t i = whole; i < width; i++) squares += from[i] * from[i];
    float scale = 1 / sqrtf(squares / (float)width + epsilon);
    for (int64_t i = 0; i < width; i++) to[i] = from[i] * scale * gains[i];
}

static void norm(const Job *job, const Op *op, int64_t row) {
    const Model *model = job->model;
    normalise(row_of(job, HIDDEN, row), row_of(job, NORMED, row), op->weight, model->widths[HIDDEN], model->epsilon);
}

static void find_rotations(const Job *job, int64_t row) {
    const Model *model = job->model;
    int64_t half = model->head_dim / 2;
    float *rotations = job->rotations + row * model->head_dim;
    for (int64_t i = 0; i < half; i++) {
        float angle = (float)job->pass->positions[row] * model->frequencies[i]; /* rounded as transformers does */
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

static void rope_store(const Job *job, const Op *op, int64_t row) {
    const Model *model = job->model;
    int64_t dim = model->head_dim, slot = slot_offset(model, job->pass->slots[row]);
    float *head = row_of(job, QKV, row);
    for (int64_t h = 0; h < model->heads + model->kv_heads; h++, head += dim) {
        if (op->weight) normalise(head, head, h < model->heads ? op->weight : op->extra, dim, model->epsilon);
        rotate(head, job->rotations + row * dim, dim / 2);
    }
    head = row_of(job, QKV, row) + model->heads * dim;
    for (int is_value = 0; is_value < 2; is_value++)
        for (int64_t h = 0; h < model->kv_heads; h++, head += dim)
            memcpy(head_start(model, op->layer, is_value, h) + slot, head, dim * sizeof(float));
}

static void swiglu(const Job *job, int64_t row) {
    int64_t width = job->model->widths[ACTIVATED];
    const float *gates = row_of(job, GATE_UP, row);
    float *to = row_of(job, ACTIVATED, row);
    for (int64_t i = 0; i < width; i += LANES) { /* past the width, the zeros after the ups give zeros */
        vec gate = load(gates + i), decay = exponential((vec)((uvec)gate | 0x80000000));
        store(to + i, gate * choose(gate < 0, decay, splat(1)) / (decay + 1) * load(gates + width + i));
    }
}

static void tap(const Job *job, const Op *op, int64_t row) {
    int64_t width = job->model->widths[HIDDEN];
    memcpy(job->pass->taps[op->layer] + row * width, row_of(job, HIDDEN, row), width * sizeof(float));
}

/* Moves the wanted rows of a buffer to its top. */
static void narrow(const Job *job, int64_t buffer) {
    for (int64_t row = 0; row < job->pass->wanted_count; row++)
        memmove(row_of(job, buffer, row), row_of(job, buffer, job->pass->wanted[row]),
                job->model->widths[buffer] * sizeof(float));
}
