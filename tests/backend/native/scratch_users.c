// Takes scratch space as kernels do, on more threads at once than there are stacks.
#undef NDEBUG
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "scratch.h"

#define THREADS 300
#define BYTES 5000

static pthread_barrier_t barrier;

static unsigned char *filled(int64_t bytes, int value) {
    unsigned char *const room = take_scratch(bytes);
    assert(room && (uintptr_t)room % CACHE_LINE == 0);
    return memset(room, value, (size_t)bytes);
}

static void release_if_intact(unsigned char *room, int64_t bytes, int value) {
    for (int64_t i = 0; i < bytes; i++) {
        assert(room[i] == (unsigned char)value);
    }
    release_scratch(room);
}

static void *use(void *argument) {
    const int number = (int)(intptr_t)argument;
    for (int round = 0; round < 3; round++) {
        unsigned char *const outer = filled(BYTES, number);
        unsigned char *const inner = filled(BYTES + number, number + 1);
        pthread_barrier_wait(&barrier);
        unmap_idle_scratch();
        release_if_intact(inner, BYTES + number, number + 1);
        release_if_intact(outer, BYTES, number);
    }
    return NULL;
}

int main(void) {
    unsigned char *const first = filled(1 << 20, 1);
    unsigned char *const empty = filled(0, 0);
    unsigned char *const huge = take_scratch(100 << 20);
    unsigned char *const last = filled(BYTES, 2);
    huge[(100 << 20) - 1] = 3;
    release_scratch(NULL);
    release_if_intact(last, BYTES, 2);
    release_scratch(huge);
    release_scratch(empty);
    release_if_intact(first, 1 << 20, 1);
    assert(!take_scratch(INT64_MAX) && !take_scratch(-1));

    // The next layer finds the same pages, as the last one left them.
    assert(take_scratch(1 << 20) == first);
    release_if_intact(first, 1 << 20, 1);
    unmap_idle_scratch();
    assert(madvise(first, 1, MADV_NORMAL) == -1);

    pthread_t threads[THREADS];
    pthread_barrier_init(&barrier, NULL, THREADS);
    for (intptr_t number = 0; number < THREADS; number++) {
        assert(pthread_create(&threads[number], NULL, use, (void *)number) == 0);
    }
    for (int number = 0; number < THREADS; number++) {
        pthread_join(threads[number], NULL);
    }
    puts("intact");
}
