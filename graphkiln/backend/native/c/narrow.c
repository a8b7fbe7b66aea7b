#include "narrow.h"

#define MOST_PANELS (TILE_COLUMNS / PANEL)
// So many vectors of sums that one need not wait for the one before, as far as registers allow.
#define PANELS(rows) (LANES == 16 || (rows) == 1 ? MOST_PANELS : 1)

// PANELS(rows) of them, from `column` on.
INLINE void multiply_panels(const Tile *tile, int64_t column, int rows, Storage storage) {
    const int vectors = PANELS(rows) * PANEL_VECTORS;
    f32v sums[FEW_ROWS][MOST_PANELS * PANEL_VECTORS] = {0};
#pragma unroll 2
    for (int64_t k = 0; k < tile->depth; k++) {
        const float *const right = tile->right + (k * NARROW_ROW);
        __builtin_prefetch((const void *)((uintptr_t)right + STREAM_DISTANCE));
        __builtin_prefetch((const void *)((uintptr_t)right + STREAM_DISTANCE + CACHE_LINE));
#pragma unroll
        for (int64_t v = 0; v < vectors; v++) {
            const f32v weights = load_narrow(right, storage, column + (v * LANES), 1, ALL_LANES);
#pragma unroll
            for (int64_t row = 0; row < rows; row++) {
                sums[row][v] =
                    multiply_add(tile->left[(row * tile->left_stride) + k], weights, sums[row][v]);
            }
        }
    }
#pragma unroll
    for (int64_t row = 0; row < rows; row++) {
#pragma unroll
        for (int64_t v = 0; v < vectors; v++) {
            float *const to = tile->result + (row * tile->result_stride) + column + (v * LANES);
            store_all(to, tile->accumulates ? sums[row][v] + load_all(to) : sums[row][v]);
        }
    }
}

typedef void (*PanelFunction)(const Tile *tile, int64_t column);

#define PANEL_FUNCTION(rows, storage)                                                              \
    static void multiply_##rows##_##storage(const Tile *tile, int64_t column) {                    \
        multiply_panels(tile, column, rows, storage);                                              \
    }
#define PANEL_NAME(rows, storage) multiply_##rows##_##storage,

FOR_FEW_ROWS(PANEL_FUNCTION, AS_BFLOAT16)
FOR_FEW_ROWS(PANEL_FUNCTION, AS_FLOAT16)

static const PanelFunction PANEL_FUNCTIONS[][FEW_ROWS] = {{FOR_FEW_ROWS(PANEL_NAME, AS_BFLOAT16)},
                                                          {FOR_FEW_ROWS(PANEL_NAME, AS_FLOAT16)}};

void multiply_narrow_tile(const Tile *tile, int64_t storage, int64_t rows, int64_t columns) {
    for (int64_t column = 0; column < columns; column += (int64_t)PANELS(rows) * PANEL) {
        PANEL_FUNCTIONS[storage == AS_FLOAT16][rows - 1](tile, column);
    }
}

INLINE void widen_rows(const float *from, int64_t depth, int64_t columns, float *to,
                       Storage storage) {
    for (int64_t k = 0; k < depth; k++, from += NARROW_ROW, to += PANEL) {
#pragma unroll
        for (int64_t at = 0; at < TILE_COLUMNS; at += LANES) {
            if (at / PANEL * PANEL < columns) {
                store_all(to + (at / PANEL * PANEL * depth) + (at % PANEL),
                          load_narrow(from, storage, at, 1, ALL_LANES));
            }
        }
    }
}

void widen_panels(const Tile *tile, int64_t storage, int64_t columns, float *to) {
    storage == AS_BFLOAT16 ? widen_rows(tile->right, tile->depth, columns, to, AS_BFLOAT16)
                           : widen_rows(tile->right, tile->depth, columns, to, AS_FLOAT16);
}
