// The memory for the tensors inside regions.
//
// When each buffer is freed is planned at compile time, but sizes are known only in a run. A buffer
// takes the lowest offset that is free, so a run keeps to as few pages as it can, and to those that
// its last steps have brought into the cache.
//
// The pages are mapped here. ONNX Runtime's own arena would have to be told a size in advance, and
// could not use a block again for a larger one. A mapping costs nothing until it is written to, so
// it can be generous. If it is too small all the same, a larger one continues its offsets for the
// rest of the run, and then takes its place.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "region.h"
#include "scratch.h"

#define ALIGNMENT 64
#define HUGE_PAGE (2 << 20)
#define SMALL_MAPPING ((int64_t)1 << 20)
#define LARGE_MAPPING ((int64_t)256 << 20)
#define GROWTH 4
#define MAX_MAPPINGS 32

typedef struct {
    char *pages;
    int64_t start;
    int64_t end;
    // So many bytes are asked to be in huge pages.
    int64_t huge_bytes;
} Mapping;

typedef struct {
    int64_t start;
    int64_t end;
    int64_t users;
} Buffer;

struct Arena {
    Arena *next_idle;
    Mapping mappings[MAX_MAPPINGS];
    int mapping_count;
    // In the order of their offsets.
    Buffer *buffers;
    int64_t count;
    int64_t room;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Arena *idle;
static int64_t region_count;

static void unmap(const Mapping *mappings, int count) {
    for (int i = 0; i < count; i++) {
        munmap(mappings[i].pages, (size_t)(mappings[i].end - mappings[i].start));
    }
}

void count_regions(int change) {
    pthread_mutex_lock(&lock);
    region_count += change;
    while (region_count == 0 && idle) {
        Arena *const arena = idle;
        idle = arena->next_idle;
        unmap(arena->mappings, arena->mapping_count);
        free(arena->buffers);
        free(arena);
    }
    if (region_count == 0) {
        unmap_idle_scratch();
    }
    pthread_mutex_unlock(&lock);
}

Arena *borrow_arena(void) {
    pthread_mutex_lock(&lock);
    Arena *const arena = idle;
    idle = arena ? arena->next_idle : NULL;
    pthread_mutex_unlock(&lock);
    return arena ? arena : calloc(1, sizeof *arena);
}

void return_arena(Arena *arena) {
    arena->count = 0;
    if (arena->mapping_count > 1) {
        const Mapping last = arena->mappings[arena->mapping_count - 1];
        unmap(arena->mappings, arena->mapping_count - 1);
        arena->mappings[0] = (Mapping){last.pages, 0, last.end - last.start, last.huge_bytes};
        arena->mapping_count = 1;
    }
    pthread_mutex_lock(&lock);
    arena->next_idle = idle;
    idle = arena;
    pthread_mutex_unlock(&lock);
}

static int64_t larger_of(int64_t a, int64_t b) { return a > b ? a : b; }

static char *map(int64_t bytes) {
    void *const pages =
        mmap(NULL, (size_t)bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return pages == MAP_FAILED ? NULL : pages;
}

// Adds a mapping with room for `bytes`, whose offsets go on from `start`.
static Error grow(Arena *arena, int64_t start, int64_t bytes) {
    if (arena->mapping_count == MAX_MAPPINGS) {
        return OUT_OF_MEMORY;
    }
    int64_t size = start == 0 && bytes <= SMALL_MAPPING
                       ? SMALL_MAPPING
                       : larger_of(LARGE_MAPPING, GROWTH * larger_of(start, bytes));
    char *pages = map(size);
    while (!pages && size > bytes) {
        size = larger_of(bytes, size / (2 * ALIGNMENT) * ALIGNMENT);
        pages = map(size);
    }
    if (!pages) {
        return OUT_OF_MEMORY;
    }
    arena->mappings[arena->mapping_count++] = (Mapping){pages, start, start + size, 0};
    return NULL;
}

// Only those that the buffers up to `end` fill, since a run pays for each in full.
static void ask_for_huge_pages(Mapping *mapping, char *end) {
    const int64_t bytes = __builtin_align_down(end, HUGE_PAGE) - mapping->pages;
    if (bytes > mapping->huge_bytes) {
        madvise(mapping->pages, (size_t)bytes, MADV_HUGEPAGE);
        mapping->huge_bytes = bytes;
    }
}

// Moves `start` on until `bytes` fit into one mapping, and returns that mapping's number.
static int fit(const Arena *arena, int number, int64_t *start, int64_t bytes) {
    for (; number < arena->mapping_count && *start + bytes > arena->mappings[number].end;
         number++) {
        *start = larger_of(*start, arena->mappings[number].end);
    }
    return number;
}

Error take_buffer(Arena *arena, int64_t bytes, int64_t *offset, void **data) {
    if (arena->count == arena->room) {
        const int64_t room = (2 * arena->room) + 16;
        Buffer *const buffers = realloc(arena->buffers, (size_t)room * sizeof *buffers);
        if (!buffers) {
            return OUT_OF_MEMORY;
        }
        arena->buffers = buffers;
        arena->room = room;
    }
    bytes = (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    int64_t start = 0;
    int64_t place = 0;
    int number = fit(arena, 0, &start, bytes);
    for (; place < arena->count && start + bytes > arena->buffers[place].start; place++) {
        start = larger_of(start, arena->buffers[place].end);
        number = fit(arena, number, &start, bytes);
    }
    if (number == arena->mapping_count) {
        TRY(grow(arena, start, bytes));
    }
    Buffer *const buffer = &arena->buffers[place];
    memmove(buffer + 1, buffer, (size_t)(arena->count++ - place) * sizeof *buffer);
    *buffer = (Buffer){start, start + bytes, 1};
    *offset = start;
    *data = arena->mappings[number].pages + (start - arena->mappings[number].start);
    ask_for_huge_pages(&arena->mappings[number], (char *)*data + bytes);
    return NULL;
}

static Buffer *buffer_at(Arena *arena, int64_t offset) {
    Buffer *buffer = arena->buffers;
    while (buffer->start != offset) {
        buffer++;
    }
    return buffer;
}

void share_buffer(Arena *arena, int64_t offset) { buffer_at(arena, offset)->users++; }

bool is_shared(Arena *arena, int64_t offset) { return buffer_at(arena, offset)->users > 1; }

void release_buffer(Arena *arena, int64_t offset) {
    Buffer *const buffer = buffer_at(arena, offset);
    if (--buffer->users == 0) {
        const int64_t later = --arena->count - (buffer - arena->buffers);
        memmove(buffer, buffer + 1, (size_t)later * sizeof *buffer);
    }
}
