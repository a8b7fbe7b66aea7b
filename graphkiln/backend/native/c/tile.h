// What the matmul and attention kernels are built from.
#pragma once

#include "library.h"
#include "scratch.h"

// The most rows and columns that `multiply_tile` takes.
#define TILE_ROWS 6
#define TILE_COLUMNS 64
// Up to so many rows wait for their weights, and prefetch those that lie so many bytes ahead.
#define FEW_ROWS 4
#define STREAM_DISTANCE 8192
#define FOR_FEW_ROWS(each, kind) each(1, kind) each(2, kind) each(3, kind) each(4, kind)
// A tile of fewer columns has too few sums to keep the multipliers busy.
#define LEAST_COLUMNS (LANES == 16 ? 2 * PANEL : PANEL)
#define PANEL_VECTORS (PANEL / LANES)
// About the cycles of one multiplication in a tile, of reading one float that is not in the core's
// own caches, and of fetching one such through a prologue.
#define MULTIPLY_CYCLES (0.5 / LANES)
#define READ_CYCLES 0.25
#define PACK_CYCLES 1.0

// The optimiser must not see through a pinned value. It would otherwise load several steps ahead
// and keep a pointer for each row, and then run out of registers.
#define PIN_POINTER(x) __asm__("" : "+r"(x))
#if defined(__aarch64__) || defined(VECTOR_HEADER)
#define PIN_VECTOR(x) (void)(x)
#else
#define PIN_VECTOR(x) __asm__ volatile("" : "+v"(x) : : "memory")
#endif

// result = left times right, or result += left times right.
typedef struct {
    const float *left;
    int64_t left_stride;
    // Whole panels, `panel_stride` floats apart. The result is written in whole panels too.
    const float *right;
    int64_t panel_stride;
    int64_t depth;
    float *result;
    int64_t result_stride;
    bool accumulates;
    // Memory that a later tile needs. It is prefetched, `ahead_step` bytes at each step of depth.
    uintptr_t ahead;
    uintptr_t ahead_step;
} Tile;

void multiply_tile(const Tile *tile, int64_t rows, int64_t columns);

INLINE int64_t whole_panels(int64_t columns) { return divide_upwards(columns, PANEL) * PANEL; }

// Where part `number` begins if `count` things are cut into `parts` that differ by at most one.
INLINE int64_t part_start(int64_t count, int64_t parts, int64_t number) {
    return (count / parts * number) + smaller(number, count % parts);
}

// Computes a block of an operand into `block.tile`, whichever way round its prologue works.
Error fetch_rows(const void *frame, Operand operand, Block block);

// The same, as panels at `block.tile` whose spare columns are zero. Its stride is not used.
Error fetch_panels(const void *frame, Operand operand, Block block);

// Room for `count` floats that starts on a cache line, or null. `release_scratch` gives it back.
float *allocate_floats(int64_t count);
