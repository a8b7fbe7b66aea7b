#include "tile.h"

#include <stdlib.h>

#define PANEL_VECTORS (PANEL / LANES)

// With constant `rows` and `panels`, the sums stay in registers: 24 of AVX-512's 32, 12 of AVX2's
// 16 and 24 of NEON's 32.
INLINE void multiply_in_registers(const Tile *tile, int64_t first_panel, int rows, int panels) {
    const int vectors = panels * PANEL_VECTORS;
    const int64_t depth = tile->depth;
    const uintptr_t ahead_step = tile->ahead_step;
    uintptr_t ahead = tile->ahead;
    const float *left[TILE_ROWS];
    const float *right[TILE_PANELS];
    f32v sums[TILE_ROWS][TILE_PANELS * PANEL_VECTORS] = {0};
#pragma unroll
    for (int row = 0; row < rows; row++) {
        left[row] = tile->left + (row * tile->left_stride);
    }
#pragma unroll
    for (int panel = 0; panel < panels; panel++) {
        right[panel] = tile->right + ((first_panel + panel) * tile->panel_stride);
    }
#pragma unroll 2
    for (int64_t k = 0; k < depth; k++) {
        f32v b[TILE_PANELS * PANEL_VECTORS];
#pragma unroll
        for (int64_t v = 0; v < vectors; v++) {
            b[v] = load_all(right[v / PANEL_VECTORS] + (k * PANEL) + (v % PANEL_VECTORS * LANES));
        }
        __builtin_prefetch((const void *)ahead, 0, 2);
        ahead += ahead_step;
#pragma unroll
        for (int row = 0; row < rows; row++) {
            const f32v a = left[row][k];
#pragma unroll
            for (int v = 0; v < vectors; v++) {
                sums[row][v] = multiply_add(a, b[v], sums[row][v]);
            }
        }
    }
    float *const result = tile->result + (first_panel * PANEL);
    const int64_t stride = tile->result_stride;
    if (tile->accumulates) {
#pragma unroll
        for (int row = 0; row < rows; row++) {
#pragma unroll
            for (int64_t v = 0; v < vectors; v++) {
                sums[row][v] += load_all(result + (row * stride) + (v * LANES));
            }
        }
    }
#pragma unroll
    for (int row = 0; row < rows; row++) {
#pragma unroll
        for (int64_t v = 0; v < vectors; v++) {
            store_all(result + (row * stride) + (v * LANES), sums[row][v]);
        }
    }
}

typedef void (*TileFunction)(const Tile *tile, int64_t first_panel);

#define TILE_FUNCTION(rows, panels)                                                                \
    static void multiply_##rows##_by_##panels(const Tile *tile, int64_t first_panel) {             \
        multiply_in_registers(tile, first_panel, rows, panels);                                    \
    }
#define TILE_NAME(rows, panels) multiply_##rows##_by_##panels,
#define FOR_EACH_HEIGHT(each, panels)                                                              \
    each(1, panels) each(2, panels) each(3, panels) each(4, panels) each(5, panels) each(6, panels)

#if TILE_PANELS == 4
#define FOR_EACH_TILE(each)                                                                        \
    FOR_EACH_HEIGHT(each, 1)                                                                       \
    FOR_EACH_HEIGHT(each, 2) FOR_EACH_HEIGHT(each, 3) FOR_EACH_HEIGHT(each, 4)
#else
#define FOR_EACH_TILE(each) FOR_EACH_HEIGHT(each, 1)
#endif

FOR_EACH_TILE(TILE_FUNCTION)

static const TileFunction TILE_FUNCTIONS[] = {FOR_EACH_TILE(TILE_NAME)};

void multiply_tile(const Tile *tile, int64_t rows, int64_t columns) {
    const int64_t panels = divide_upwards(columns, PANEL);
    for (int64_t first = 0; first < panels; first += TILE_PANELS) {
        const int64_t width = smaller(panels - first, TILE_PANELS);
        TILE_FUNCTIONS[((width - 1) * TILE_ROWS) + rows - 1](tile, first);
    }
}

// How much of a transposed operand is turned at once: PANEL columns of this many rows.
#define STRIP 64

// `to` gets `rows` by `columns` floats, the transpose of what `strip` has.
static void transpose_strip(const float *strip, float *to, int64_t stride, int64_t rows,
                            int64_t columns) {
    for (int64_t column = 0; column < columns; column += LANES) {
        const lanes active = first_lanes(columns - column);
        for (int64_t row = 0; row < rows; row += LANES) {
            f32v square[LANES];
#pragma unroll
            for (int64_t i = 0; i < LANES; i++) {
                square[i] = load_all(strip + ((column + i) * STRIP) + row);
            }
            transpose_square(square);
#pragma unroll
            for (int64_t i = 0; i < LANES; i++) {
                if (row + i < rows) {
                    store_part(to + ((row + i) * stride) + column, square[i], active);
                }
            }
        }
    }
}

Error fetch_rows(const void *frame, Operand operand, Block block) {
    if (block.row == block.row_end || block.column == block.column_end) {
        return NULL;
    }
    if (!operand.is_transposed) {
        return operand.prologue(frame, &block);
    }
    _Alignas(CACHE_LINE) float strip[PANEL * STRIP] = {0};
    for (int64_t column = block.column; column < block.column_end; column += PANEL) {
        const int64_t column_end = smaller(column + PANEL, block.column_end);
        for (int64_t row = block.row; row < block.row_end; row += STRIP) {
            const int64_t row_end = smaller(row + STRIP, block.row_end);
            const Block turned = {block.batch, column, column_end, row, row_end, strip, STRIP};
            TRY(operand.prologue(frame, &turned));
            float *const to =
                block.tile + ((row - block.row) * block.tile_stride) + (column - block.column);
            transpose_strip(strip, to, block.tile_stride, row_end - row, column_end - column);
        }
    }
    return NULL;
}

Error fetch_panels(const void *frame, Operand operand, Block block) {
    const int64_t rows = block.row_end - block.row;
    for (int64_t column = block.column; column < block.column_end; column += PANEL) {
        Block panel = block;
        panel.column = column;
        panel.column_end = smaller(column + PANEL, block.column_end);
        panel.tile += (column - block.column) * rows;
        panel.tile_stride = PANEL;
        if (panel.column_end - column < PANEL) {
            __builtin_memset(panel.tile, 0, (size_t)rows * PANEL * sizeof(float));
        }
        TRY(fetch_rows(frame, operand, panel));
    }
    return NULL;
}

float *allocate_floats(int64_t count) {
    return aligned_alloc(CACHE_LINE, (size_t)whole_panels(count + 1) * sizeof(float));
}
