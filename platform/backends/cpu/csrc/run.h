/* The interpreter: every thread walks the whole list of operations, and takes its share of each. */
#pragma once
#include "attention.h"
#include "matmul.h"
#include "rows.h"
#include "sampler.h"

static int is_captured(const Pass *pass, int64_t layer) {
    return pass->aux_hidden_states && layer >= 0 && pass->aux_hidden_states[layer];
}

void RUN(Thread *thread, void *argument) {
    const Job *job = argument;
    const Pass *pass = job->pass;
    int64_t rows = pass->rows;
    EACH_TASK(row, thread, rows) find_rotations(job, row);
    pool_barrier(thread);

    for (const Op *op = job->model->ops; rows && op < job->model->ops + job->model->num_ops; op++) {
        if (op->kind == CAPTURE_HIDDEN && !is_captured(pass, op->layer)) continue;
        if (op->kind == SELECT_ROWS && (rows == pass->num_output_rows || is_captured(pass, op->layer))) continue;
        switch ((OpKind)op->kind) {
        case RMS_NORM: EACH_TASK(row, thread, rows) rms_norm(job, op, row); break;
        case LINEAR: matmul(job, thread, op, rows); break;
        case ROPE_AND_CACHE: EACH_TASK(row, thread, rows) rope_and_cache(job, op, row); break;
        case ATTENTION: attend(job, thread, op); break;
        case SILU_AND_MUL: EACH_TASK(row, thread, rows) silu_and_mul(job, op, row); break;
        case CAPTURE_HIDDEN: EACH_TASK(row, thread, rows) capture_hidden(job, op, row); break;
        case SELECT_ROWS:
            EACH_TASK(buffer, thread, BUFFERS) if (op->input >> buffer & 1) select_rows(job, buffer);
            rows = pass->num_output_rows;
            break;
        }
        pool_barrier(thread);
    }

    EACH_TASK(row, thread, pass->num_output_rows)
        if (pass->sampling[row].num_candidates)
            sample_row(pass->sampling + row, row_of(job, LOGITS, row), scratch_of(job, thread));
}
