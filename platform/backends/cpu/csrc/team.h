/* A process-wide team of threads that run one function together, meeting at barriers. */
#pragma once
#include <stdint.h>

enum { MAX_THREADS = 256 };

typedef struct {
    int id, size;
    int exhausted; /* how many members' shares of the present phase this one has found empty */
} Member;

/* Runs `work` on `size` threads, the caller among them. Returns 0 or an errno value. */
int team_run(int size, void (*work)(Member *, void *), void *job);
/* The next of the phase's `total` tasks, or -1. A member takes its own share in order, then helps the others. */
int64_t team_claim(Member *member, int64_t total);
/* Ends a phase. */
void team_barrier(Member *member);
