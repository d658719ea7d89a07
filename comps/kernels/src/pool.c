// Each thread starts on a range of tasks of its own, so that it reads memory in order, and then takes from the ends
// of the others' ranges. A job waits for its tasks and not for threads: one that has no core holds up nothing new.
#define _GNU_SOURCE
#include "pool.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "simd.h"

#define SPIN_NS 100000  // longer than most tasks, and much shorter than a time slice that another process may have got

typedef struct {
    _Alignas(CACHE_LINE) _Atomic uint32_t value;
    atomic_int num_sleepers;
} Signal;

typedef struct {
    _Alignas(CACHE_LINE) _Atomic uint64_t share;  // its tasks that nobody has taken: the first, and above it the end
    Pool *pool;
    pthread_t handle;
} Thread;

struct Pool {
    Signal num_jobs;
    atomic_bool busy, closing;
    int num_threads;
    Task *task;  // it and `job` may be read only while holding a task
    const void *job;
    Signal num_unfinished;
    Thread threads[];
};

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void wake(Signal *signal) {
    if (signal->num_sleepers) syscall(SYS_futex, &signal->value, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

static void await_change(Pool *pool, Signal *signal, uint32_t old) {
    int64_t deadline = now_ns() + SPIN_NS;
    for (int turn = 1; signal->value == old && pool->busy && (turn % 32 || now_ns() < deadline); turn++) relax();
    while (signal->value == old) {
        signal->num_sleepers++;
        syscall(SYS_futex, &signal->value, FUTEX_WAIT_PRIVATE, old, NULL, NULL, 0);
        signal->num_sleepers--;
    }
}

static void work(Pool *pool, int thread) {
    uint32_t num_done = 0;
    for (int i = 0; i < pool->num_threads; i++) {
        _Atomic uint64_t *share = &pool->threads[(thread + i) % pool->num_threads].share;
        for (uint64_t seen = *share; (uint32_t)seen < seen >> 32;) {
            if (!atomic_compare_exchange_weak(share, &seen, i ? seen - (1ULL << 32) : seen + 1)) continue;
            int first = (uint32_t)seen, last = (seen >> 32) - 1;
            int next = first == last ? -1 : i ? last - 1 : first + 1;
            pool->task(pool->job, i ? last : first, next, thread);
            num_done++;
            seen = *share;
        }
    }
    if (num_done && atomic_fetch_sub(&pool->num_unfinished.value, num_done) == num_done) wake(&pool->num_unfinished);
}

static void *serve(void *argument) {
    Thread *self = argument;
    Pool *pool = self->pool;
    for (;;) {
        uint32_t num_jobs = pool->num_jobs.value;
        if (pool->closing) return NULL;
        work(pool, self - pool->threads);
        await_change(pool, &pool->num_jobs, num_jobs);
    }
}

Pool *pool_new(int num_threads) {
    size_t size = sizeof(Pool) + num_threads * sizeof(Thread);
    Pool *pool = aligned_alloc(CACHE_LINE, size);
    if (!pool) return NULL;
    memset(pool, 0, size);
    pool->num_threads = num_threads;
    for (int i = 1; i < num_threads; i++) {
        Thread *thread = &pool->threads[i];
        thread->pool = pool;
        if (pthread_create(&thread->handle, NULL, serve, thread)) {
            thread->pool = NULL;
            pool_free(pool);
            return NULL;
        }
        pthread_setname_np(thread->handle, "vlmesh-kernel");
    }
    return pool;
}

void pool_free(Pool *pool) {
    pool->closing = true;
    pool->num_jobs.value++;
    wake(&pool->num_jobs);
    for (int i = 1; i < pool->num_threads && pool->threads[i].pool; i++) pthread_join(pool->threads[i].handle, NULL);
    free(pool);
}

int pool_size(const Pool *pool) { return pool->num_threads; }

int pool_share_start(const Pool *pool, int thread, int num_tasks) {
    return (int64_t)num_tasks * thread / pool->num_threads;
}

void pool_run(Pool *pool, Task *task, const void *job, int num_tasks) {
    if (num_tasks < 2 || pool->num_threads == 1) {
        for (int i = 0; i < num_tasks; i++) task(job, i, i + 1 < num_tasks ? i + 1 : -1, 0);
        return;
    }
    pool->task = task;
    pool->job = job;
    pool->busy = true;
    pool->num_unfinished.value = num_tasks;
    for (int i = 0; i < pool->num_threads; i++) {
        uint64_t first = pool_share_start(pool, i, num_tasks), end = pool_share_start(pool, i + 1, num_tasks);
        atomic_store_explicit(&pool->threads[i].share, end << 32 | first, memory_order_release);
    }
    pool->num_jobs.value++;
    wake(&pool->num_jobs);
    work(pool, 0);
    for (uint32_t left; (left = pool->num_unfinished.value);) await_change(pool, &pool->num_unfinished, left);
}

void pool_rest(Pool *pool) { pool->busy = false; }
