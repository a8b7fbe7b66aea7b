// Scratch space comes from stacks whose pages stay in place between runs.
//
// `malloc` hands large blocks back to the system once they are freed, and the next layer then takes
// a page fault for each page again. That can take as long as the layer's arithmetic.
//
// A thread holds a stack only while it has room in it, so a thread that ends leaves nothing behind.
// It tries the stack that it had last first, as that one is in its core's cache.
#include "scratch.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>

#define STACK_COUNT 256
// Only pages that are written to take memory. What does not fit comes from `malloc`, and under the
// address sanitizer everything does, so that each block's ends are guarded.
#if __has_feature(address_sanitizer)
#define STACK_BYTES 0
#else
#define STACK_BYTES (32 << 20)
#endif

typedef struct {
    _Alignas(CACHE_LINE) atomic_bool is_held;
    char *pages;
} Stack;

static Stack stacks[STACK_COUNT];
// The thread holds the stack with this number as long as it uses any bytes of it.
static _Thread_local struct {
    int number;
    int64_t used;
} own;

static bool try_to_hold(Stack *stack) {
    return !atomic_exchange_explicit(&stack->is_held, true, memory_order_acquire);
}

static void let_go(Stack *stack) {
    atomic_store_explicit(&stack->is_held, false, memory_order_release);
}

static char *map_stack(void) {
    void *const pages =
        mmap(NULL, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) {
        return NULL;
    }
    madvise(pages, STACK_BYTES, MADV_NOHUGEPAGE); // Or each thread would take 2 MB at the least.
    return pages;
}

static bool hold_a_stack(void) {
    for (int next = 0; !try_to_hold(&stacks[own.number]); own.number = next++) {
        if (next == STACK_COUNT) {
            return false;
        }
    }
    Stack *const stack = &stacks[own.number];
    stack->pages = stack->pages ? stack->pages : map_stack();
    if (!stack->pages) {
        let_go(stack);
        return false;
    }
    return true;
}

void *take_scratch(int64_t bytes) {
    if (bytes < 0 || bytes > INT64_MAX - CACHE_LINE) {
        return NULL;
    }
    bytes = __builtin_align_up(bytes ? bytes : 1, CACHE_LINE);
    if (bytes > STACK_BYTES - own.used || !(own.used || hold_a_stack())) {
        return aligned_alloc(CACHE_LINE, (size_t)bytes);
    }
    char *const room = stacks[own.number].pages + own.used;
    own.used += bytes;
    return room;
}

void release_scratch(void *room) {
    Stack *const stack = &stacks[own.number];
    const uintptr_t offset = own.used ? (uintptr_t)room - (uintptr_t)stack->pages : 0;
    if (offset >= (uintptr_t)own.used) {
        free(room);
        return;
    }
    own.used = (int64_t)offset;
    if (!own.used) {
        let_go(stack);
    }
}

void unmap_idle_scratch(void) {
    for (Stack *stack = stacks; stack < stacks + STACK_COUNT; stack++) {
        if (try_to_hold(stack)) {
            if (stack->pages) {
                munmap(stack->pages, STACK_BYTES);
            }
            stack->pages = NULL;
            let_go(stack);
        }
    }
}
