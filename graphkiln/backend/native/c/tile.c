#include "tile.h"

#define UNROLLED_STEPS 4
// A tile that is wider than the registers is done in passes, which share its prefetching.
#define PASSES (TILE_COLUMNS / PANEL / TILE_PANELS)

// Where a tile is in its operands. Two pointers and a stride reach all rows, or all panels.
typedef struct {
    const char *left[2];
    const char *right[2];
    int64_t left_stride;
    int64_t panel_stride;
    uintptr_t ahead;
    uintptr_t ahead_step;
} Cursor;

typedef f32v Sums[TILE_ROWS][TILE_PANELS * PANEL_VECTORS];

INLINE void take_steps(Cursor *at, Sums sums, int rows, int panels, int64_t steps) {
#pragma unroll
    for (int64_t k = 0; k < steps; k++) {
        f32v b[TILE_PANELS * PANEL_VECTORS];
#pragma unroll
        for (int64_t v = 0; v < (int64_t)panels * PANEL_VECTORS; v++) {
            const int64_t panel = v / PANEL_VECTORS;
            const float *const right =
                (const float *)(at->right[panel / 2] + (panel % 2 * at->panel_stride));
            b[v] = load_all(right + (k * PANEL) + (v % PANEL_VECTORS * LANES));
        }
        if (k % PASSES == 0) {
            __builtin_prefetch((const void *)at->ahead, 0, 2);
            at->ahead += at->ahead_step;
            PIN_POINTER(at->ahead);
        }
#pragma unroll
        for (int64_t row = 0; row < rows; row++) {
            const f32v a = ((const float *)(at->left[row / 3] + (row % 3 * at->left_stride)))[k];
#pragma unroll
            for (int v = 0; v < panels * PANEL_VECTORS; v++) {
                sums[row][v] = multiply_add(a, b[v], sums[row][v]);
                PIN_VECTOR(sums[row][v]);
            }
        }
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
        if (half * 3 < rows) {
            at->left[half] += steps * (int64_t)sizeof(float);
            PIN_POINTER(at->left[half]);
        }
        if (half * 2 < panels) {
            at->right[half] += steps * PANEL * (int64_t)sizeof(float);
            PIN_POINTER(at->right[half]);
        }
    }
}

// With constant `rows` and `panels`, the sums stay in registers: 24 of AVX-512's 32, 12 of AVX2's
// 16 and 24 of NEON's 32.
INLINE void multiply_in_registers(const Tile *tile, int64_t first_panel, int rows, int panels) {
    const int vectors = panels * PANEL_VECTORS;
    const float *const right = tile->right + (first_panel * tile->panel_stride);
    Cursor at = {.left = {(const char *)tile->left,
                          rows > 3 ? (const char *)(tile->left + (3 * tile->left_stride)) : NULL},
                 .right = {(const char *)right,
                           panels > 2 ? (const char *)(right + (2 * tile->panel_stride)) : NULL},
                 .left_stride = tile->left_stride * (int64_t)sizeof(float),
                 .panel_stride = tile->panel_stride * (int64_t)sizeof(float),
                 .ahead = tile->ahead +
                          (tile->ahead_step * (uintptr_t)(first_panel * tile->depth / PASSES)),
                 .ahead_step = tile->ahead_step};
    Sums sums = {0};
    int64_t steps = tile->depth;
    for (; steps >= UNROLLED_STEPS; steps -= UNROLLED_STEPS) {
        take_steps(&at, sums, rows, panels, UNROLLED_STEPS);
    }
    for (; steps > 0; steps--) {
        take_steps(&at, sums, rows, panels, 1);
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
// So few, such as the colours of an image, are quicker moved one by one.
#define FEW_COLUMNS 4

// `to` gets `rows` by `columns` floats, the transpose of what `strip` has.
static void transpose_strip(const float *strip, float *to, int64_t stride, int64_t rows,
                            int64_t columns) {
    if (columns <= FEW_COLUMNS) {
        for (int64_t column = 0; column < columns; column++) {
#pragma unroll 4
            for (int64_t row = 0; row < rows; row++) {
                to[(row * stride) + column] = strip[(column * STRIP) + row];
            }
        }
        return;
    }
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
    return take_scratch(whole_panels(count + 1) * (int64_t)sizeof(float));
}
