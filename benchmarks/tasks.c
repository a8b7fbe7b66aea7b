// Linked round a library's `run_tasks` and `thread_count`. It has the kernels cut their work for
// any number of threads, and logs how long each task takes on one.
#include <time.h>

#define EXPORTED __attribute__((visibility("default")))
#define MOST_ENTRIES (1 << 20)

// The time between two parallel loops is logged as a loop of one task.
typedef struct {
    double loop;
    double seconds;
} Entry;

EXPORTED int64_t THREADS;
EXPORTED int64_t ENTRY_COUNT;
EXPORTED Entry ENTRIES[MOST_ENTRIES];

static double loops;
static double last;

static void log_task(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    const double now = (double)time.tv_sec + ((double)time.tv_nsec * 1e-9);
    if (ENTRY_COUNT < MOST_ENTRIES) {
        ENTRIES[ENTRY_COUNT++] = (Entry){loops, now - last};
    }
    last = now;
}

EXPORTED void log_serial_work(void) {
    loops++;
    log_task();
    loops++;
}

int64_t __wrap_thread_count(const Call *) { return THREADS; }

Error __wrap_run_tasks(Call *, Task task, const void *work, int64_t count) {
    log_serial_work();
    for (int64_t number = 0; number < count; number++) {
        TRY(task(work, number));
        log_task();
    }
    return NULL;
}
