/* The interpreter: every thread walks the whole list of operations, and takes its share of each. */
#pragma once
#include "attention.h"
#include "draw.h"
#include "matmul.h"
#include "rows.h"

static int is_tapped(const Pass *pass, int64_t layer) { return pass->taps && layer >= 0 && pass->taps[layer]; }

void RUN(Member *member, void *argument) {
    const Job *job = argument;
    const Pass *pass = job->pass;
    int64_t rows = pass->rows;
    EACH_TASK(row, member, rows) find_rotations(job, row);
    team_barrier(member);

    for (const Op *op = job->model->ops; rows && op < job->model->ops + job->model->op_count; op++) {
        if (op->kind == TAP && !is_tapped(pass, op->layer)) continue;
        if (op->kind == NARROW && (rows == pass->wanted_count || is_tapped(pass, op->layer))) continue;
        switch ((Kind)op->kind) {
        case NORM: EACH_TASK(row, member, rows) norm(job, op, row); break;
        case MATMUL: matmul(job, member, op, rows); break;
        case ROPE_STORE: EACH_TASK(row, member, rows) rope_store(job, op, row); break;
        case ATTEND: attend(job, member, op); break;
        case SWIGLU: EACH_TASK(row, member, rows) swiglu(job, row); break;
        case TAP: EACH_TASK(row, member, rows) tap(job, op, row); break;
        case NARROW:
            EACH_TASK(which, member, 2) narrow(job, which ? ATTENDED : HIDDEN);
            rows = pass->wanted_count;
            break;
        }
        team_barrier(member);
    }

    EACH_TASK(row, member, pass->wanted_count)
        if (pass->draws[row].choices) draw_row(pass->draws + row, row_of(job, LOGITS, row), scratch_of(job, member));
}
