/* The thread pool that all the models of a process share. */
#include "thread_pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

/* Passes follow each other within a millisecond, and waking a sleeping thread costs a good part of that. */
enum { AWAKE_NS = 1000000, SPINS_BEFORE_YIELD = 512 };

typedef struct {
    _Alignas(128) atomic_int_fast64_t value;
} Counter;

static pthread_mutex_t one_job = PTHREAD_MUTEX_INITIALIZER, sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;
static int started = 1, job_size;
static void (*job_work)(Thread *, void *);
static void *job_data;
static Counter called[MAX_THREADS], claimed[MAX_THREADS], arrived, phase;

static void relax(int64_t spins) {
    if (spins > SPINS_BEFORE_YIELD) sched_yield(); /* the thread that we wait for may need this core */
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

int64_t pool_claim(Thread *thread, int64_t total) {
    for (; thread->exhausted < thread->size; thread->exhausted++) {
        int owner = (thread->id + thread->exhausted) % thread->size;
        int64_t task = total * owner / thread->size + atomic_fetch_add(&claimed[owner].value, 1);
        if (task < total * (owner + 1) / thread->size) return task;
    }
    return -1;
}

void pool_barrier(Thread *thread) {
    int64_t present = atomic_load(&phase.value);
    thread->exhausted = 0;
    if (atomic_fetch_add(&arrived.value, 1) == thread->size - 1) {
        for (int id = 0; id < thread->size; id++) atomic_store_explicit(&claimed[id].value, 0, memory_order_relaxed);
        atomic_store_explicit(&arrived.value, 0, memory_order_relaxed);
        atomic_store(&phase.value, present + 1);
    }
    for (int64_t spins = 0; atomic_load(&phase.value) == present; spins++) relax(spins);
}

static void run_job(int id) {
    Thread thread = {.id = id, .size = job_size};
    job_work(&thread, job_data);
    pool_barrier(&thread);
}

static void *serve(void *argument) {
    int id = (int)(intptr_t)argument;
    for (;;) {
        int64_t sleep_at = now_ns() + AWAKE_NS;
        for (int64_t spins = 0; !atomic_load(&called[id].value) && now_ns() < sleep_at; spins++) relax(spins);
        pthread_mutex_lock(&sleep_lock);
        while (!atomic_exchange(&called[id].value, 0)) pthread_cond_wait(&wake, &sleep_lock);
        pthread_mutex_unlock(&sleep_lock);
        run_job(id);
    }
    return NULL;
}

/* A forked child inherits the bookkeeping but none of the threads. */
static void before_fork(void) { pthread_mutex_lock(&one_job), pthread_mutex_lock(&sleep_lock); }
static void after_fork(void) { pthread_mutex_unlock(&sleep_lock), pthread_mutex_unlock(&one_job); }
static void in_child(void) { started = 1, pthread_cond_init(&wake, NULL), after_fork(); }
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(before_fork, after_fork, in_child); }

int pool_run(int size, void (*work)(Thread *, void *), void *job) {
    int error = 0;
    pthread_mutex_lock(&one_job);
    while (started < size) {
        pthread_t thread;
        if ((error = pthread_create(&thread, NULL, serve, (void *)(intptr_t)started))) break;
        pthread_detach(thread);
        started++;
    }
    if (!error) {
        job_size = size, job_work = work, job_data = job;
        pthread_mutex_lock(&sleep_lock);
        for (int id = 1; id < size; id++) atomic_store(&called[id].value, 1);
        pthread_mutex_unlock(&sleep_lock);
        pthread_cond_broadcast(&wake);
        run_job(0);
    }
    pthread_mutex_unlock(&one_job);
    return error;
}
