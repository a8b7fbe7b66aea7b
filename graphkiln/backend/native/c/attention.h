// What attention asks of reduced precision.
#pragma once

#include "tile.h"

#define SLICE_KEYS (LANES == 16 ? 512 : 256)

// Both matmuls of one head, on operands that are rounded first. `own` is a task's room.
typedef struct {
    // How many floats that is, for a block of `rows`.
    int64_t (*room)(const Attention *attention, int64_t rows);
    // This comes first for each head.
    void (*take_queries)(void *own, const Attention *attention, const float *queries, int64_t rows);
    // Panels of `count` keys, and of their values. It may change the values.
    void (*take_slice)(void *own, const float *keys, float *values, int64_t count);
    // Each does what the float32 `tile` would. The queries are those from `row` on.
    void (*score)(void *own, Tile tile, int64_t row, int64_t rows);
    void (*mix)(void *own, Tile tile, int64_t rows);
} Rounding;

// In float32 if `rounding` is null.
Error attend_with(Call *call, const Attention *attention, const Rounding *rounding);
