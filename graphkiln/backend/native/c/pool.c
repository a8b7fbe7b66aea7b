// ONNX Runtime does not tell an operator how many threads its session has, but its parallel loops
// show it. A wrong answer only costs time, since no result depends on how work is cut.
#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier): for the affinity.
#include "pool.h"

#include <sched.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

// A batch's length tells every count of threads up to the square root of this, and others nearly.
#define ITERATIONS 4096
// A negative number of batches asks for one for each thread.
#define BATCH_FOR_EACH_THREAD SIZE_MAX
// Linux makes each nap about 50 microseconds longer.
#define NAP_NANOSECONDS 10000
#define MOST_NAPS 100

static bool run_loop(const Slot *api, const void *context, void (*body)(void *, size_t),
                     size_t count, size_t batches, void *shared) {
    Status status = ORT(api, KernelContext_ParallelFor)(context, body, count, batches, shared);
    if (status) {
        ORT(api, ReleaseStatus)(status);
    }
    return !status;
}

static void note_frame(void *frames, size_t number) {
    ((uintptr_t *)frames)[number] = (uintptr_t)__builtin_frame_address(0);
}

// Without a pool, all loops are the same plain one. With one, a loop of two iterations goes through
// its scheduler, and a loop of one does not. So their bodies run at different places of the stack.
static bool has_pool(const Slot *api, const void *context) {
    uintptr_t frames[2][2] = {0};
#pragma nounroll
    for (size_t count = 1; count <= 2; count++) {
        run_loop(api, context, note_frame, count, 0, frames[count - 1]);
    }
    return frames[1][0] != frames[0][0] || frames[1][1] != frames[0][0];
}

typedef struct {
    atomic_bool is_done[ITERATIONS];
    int64_t first_batch;
} Probe;

// The first iteration waits while the other threads take all other batches. What they leave is the
// rest of its own.
static void find_first_batch(void *shared, size_t number) {
    Probe *const probe = shared;
    atomic_store_explicit(&probe->is_done[number], true, memory_order_relaxed);
    if (number > 0) {
        return;
    }
    for (int64_t naps = 0, before = 0; naps < MOST_NAPS; naps++) {
        nanosleep(&(struct timespec){0, NAP_NANOSECONDS}, NULL);
        int64_t left = ITERATIONS;
        int64_t done = 0;
        for (int64_t i = ITERATIONS - 1; i > 0; i--) {
            if (atomic_load_explicit(&probe->is_done[i], memory_order_relaxed)) {
                left = i;
                done++;
            }
        }
        // It must be seen twice, as a thread may be between two batches.
        if (left <= ITERATIONS / 2 && left + done == ITERATIONS && left == before) {
            probe->first_batch = left;
            return;
        }
        before = left;
    }
}

static int64_t usable_cores(void) {
    cpu_set_t cores;
    const int64_t count = sched_getaffinity(getpid(), sizeof cores, &cores) == 0
                              ? CPU_COUNT(&cores)
                              : sysconf(_SC_NPROCESSORS_ONLN);
    return count > 2 ? count : 2;
}

int64_t measure_pool(const Slot *api, const void *context) {
    if (!has_pool(api, context)) {
        return 1;
    }
    Probe probe = {0};
    run_loop(api, context, find_first_batch, ITERATIONS, BATCH_FOR_EACH_THREAD, &probe);
    // Threads that are busy with another run do not come in time.
    return probe.first_batch ? (ITERATIONS + probe.first_batch - 1) / probe.first_batch
                             : usable_cores();
}
