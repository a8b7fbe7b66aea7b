// The register tile of a convolution. Unlike a matmul's, its rows start anywhere, and have gaps.
#include "patches.h"

#define TILE_VECTORS (TILE_PANELS * PANEL_VECTORS)
#define MOST_VECTORS 4
// A lower tile would be no faster, as each sum waits for its previous step.
#define LEAST_ROWS 3
#define PART_LENGTH 32

typedef struct {
    const float *windows[TILE_ROWS];
    int64_t k;
    const char *weights[2];
    int64_t panel_stride;
    uintptr_t ahead;
    uintptr_t ahead_step;
} Cursor;

// Row after row, with as many vectors in each as the tile has.
typedef f32v Sums[TILE_ROWS * TILE_VECTORS];

INLINE void take_steps(Cursor *at, Sums sums, int rows, int vectors, int64_t steps,
                       int prefetches) {
#pragma unroll
    for (int64_t k = 0; k < steps; k++) {
        f32v b[MOST_VECTORS];
#pragma unroll
        for (int64_t v = 0; v < vectors; v++) {
            const int64_t panel = v / PANEL_VECTORS;
            const float *const weights =
                (const float *)(at->weights[panel / 2] + (panel % 2 * at->panel_stride));
            b[v] = load_all(weights + (k * PANEL) + (v % PANEL_VECTORS * LANES));
        }
#pragma unroll
        for (int each = 0; each < (prefetches + (k % 2)) / 2; each++) {
            __builtin_prefetch((const void *)at->ahead, 0, 2);
            at->ahead += at->ahead_step;
            PIN_POINTER(at->ahead);
        }
#pragma unroll
        for (int64_t row = 0; row < rows; row++) {
            const f32v a = at->windows[row][at->k + k];
#pragma unroll
            for (int v = 0; v < vectors; v++) {
                sums[(row * vectors) + v] = multiply_add(a, b[v], sums[(row * vectors) + v]);
                PIN_VECTOR(sums[(row * vectors) + v]);
            }
        }
    }
    at->k += steps;
    PIN_POINTER(at->k);
#pragma unroll
    for (int half = 0; half < 2; half++) {
        if (half * 2 * PANEL_VECTORS < vectors) {
            at->weights[half] += steps * PANEL * (int64_t)sizeof(float);
            PIN_POINTER(at->weights[half]);
        }
    }
}

// Stores the first `count` rows of `sums`, or adds them to what is there.
INLINE void put_sums(float *result, int64_t stride, Sums sums, int64_t count, int rows, int vectors,
                     bool adds) {
#pragma unroll
    for (int64_t row = 0; row < rows; row++, result += stride) {
        if (row < count) {
#pragma unroll
            for (int64_t v = 0; v < vectors; v++) {
                float *const to = result + (v * LANES);
                store_all(to, adds ? load_all(to) + sums[(row * vectors) + v]
                                   : sums[(row * vectors) + v]);
            }
        }
    }
}

INLINE void add_tile(Sums sums, const float *from, int64_t stride, int64_t count, int rows,
                     int vectors) {
#pragma unroll
    for (int64_t row = 0; row < rows; row++, from += stride) {
        if (row < count) {
#pragma unroll
            for (int64_t v = 0; v < vectors; v++) {
                sums[(row * vectors) + v] += load_all(from + (v * LANES));
            }
        }
    }
}

INLINE void prefetch_tile(const float *at, int64_t stride, int rows, int vectors) {
#pragma unroll
    for (int64_t row = 0; row < rows; row++) {
#pragma unroll
        for (int64_t v = 0; v < vectors; v += PANEL_VECTORS) {
            __builtin_prefetch(at + (row * stride) + (v * LANES));
        }
    }
}

// `prefetches` is for every two steps.
INLINE void take_run(Cursor *at, Sums sums, int rows, int vectors, int64_t length, int prefetches) {
    const int64_t last = at->k + length - 4;
    while (at->k <= last) {
        take_steps(at, sums, rows, vectors, 4, prefetches);
    }
#pragma unroll
    for (int step = 0; step < 3; step++) {
        if (at->k < last + 4) {
            take_steps(at, sums, rows, vectors, 1, prefetches);
        }
    }
}

// Of the places from `first` on.
INLINE void convolve_in_registers(WindowTile *tile, const Places *places, int64_t first,
                                  int64_t column, int rows, int vectors, bool is_in_parts) {
    const float *const weights = tile->weights + (column / PANEL * tile->weights_stride);
    const bool is_wide = vectors > 2 * PANEL_VECTORS;
    Cursor at = {.weights = {(const char *)weights,
                             is_wide ? (const char *)(weights + (2 * tile->weights_stride)) : NULL},
                 .panel_stride = tile->weights_stride * (int64_t)sizeof(float),
                 .ahead = tile->ahead,
                 .ahead_step = tile->ahead_step};
    Sums sums;
#pragma unroll
    for (int64_t row = 0; row < rows; row++) {
        at.windows[row] = places->windows[first + row];
#pragma unroll
        for (int64_t v = 0; v < vectors; v++) {
            sums[(row * vectors) + v] =
                is_in_parts ? 0 : load_all(tile->bias + column + (v * LANES));
        }
    }
    const Taps *const taps = &tile->taps;
    float *const result = tile->result + (first * tile->result_stride) + column;
    const float *const residual =
        !is_in_parts && tile->residual ? tile->residual + (result - tile->result) : NULL;
    const int64_t count = rows > LEAST_ROWS ? rows : places->count - first;
    if (residual) {
        prefetch_tile(residual, tile->result_stride, rows, vectors);
    }
    if (!is_in_parts && tile->is_cold) {
        prefetch_tile(result, tile->result_stride, rows, vectors);
    }
    bool has_part = false;
    for (int64_t y = 0; y < taps->rows; y++) {
        for (int64_t run = 0; run < taps->runs; run++) {
            at.k = taps->offset + (y * taps->row_step) + (run * taps->run_step);
            if (!is_in_parts) {
                take_run(&at, sums, rows, vectors, taps->length, 1);
                continue;
            }
            for (const int64_t end = at.k + taps->length; at.k < end; has_part = true) {
                take_run(&at, sums, rows, vectors, smaller(end - at.k, PART_LENGTH), TILE_PANELS);
                if (has_part) {
                    put_sums(result, tile->result_stride, sums, count, rows, vectors, true);
                } else {
                    put_sums(result, tile->result_stride, sums, count, rows, vectors, false);
                }
                __builtin_memset(sums, 0, sizeof sums);
            }
        }
    }
    tile->ahead = at.ahead;
    if (residual) {
        add_tile(sums, residual, tile->result_stride, count, rows, vectors);
    }
    if (!is_in_parts) {
        clamp_all(sums, rows * vectors, &tile->clamp);
        put_sums(result, tile->result_stride, sums, count, rows, vectors, false);
    }
}

// The tallest takes all the whole tiles, and the others what is left.
typedef void (*TileFunction)(WindowTile *tile, const Places *places, int64_t first, int64_t column);

#define TILE_FUNCTION(name, rows, vectors, is_in_parts)                                            \
    static void name##_##rows##_by_##vectors(WindowTile *tile, const Places *places,               \
                                             int64_t first, int64_t column) {                      \
        do {                                                                                       \
            convolve_in_registers(tile, places, first, column, rows, vectors, is_in_parts);        \
            first += (rows);                                                                       \
        } while ((rows) == TILE_ROWS && first + (rows) <= places->count);                          \
    }
#define BOTH_FUNCTIONS(rows, vectors)                                                              \
    TILE_FUNCTION(whole, rows, vectors, false) TILE_FUNCTION(parts, rows, vectors, true)
#define WHOLE_NAME(rows, vectors) whole_##rows##_by_##vectors,
#define PARTS_NAME(rows, vectors) parts_##rows##_by_##vectors,
#define FOR_EACH_HEIGHT(each, vectors)                                                             \
    each(3, vectors) each(4, vectors) each(5, vectors) each(6, vectors)

#if TILE_VECTORS == 4
#define FOR_EACH_TILE(each)                                                                        \
    FOR_EACH_HEIGHT(each, 1)                                                                       \
    FOR_EACH_HEIGHT(each, 2) FOR_EACH_HEIGHT(each, 3) FOR_EACH_HEIGHT(each, 4)
#else
#define FOR_EACH_TILE(each) FOR_EACH_HEIGHT(each, 1) FOR_EACH_HEIGHT(each, 2)
#endif

FOR_EACH_TILE(BOTH_FUNCTIONS)

static const TileFunction WHOLE_TILES[] = {FOR_EACH_TILE(WHOLE_NAME)};
static const TileFunction TILES_IN_PARTS[] = {FOR_EACH_TILE(PARTS_NAME)};

#if TILE_VECTORS == 2
// A tile of one vector has too few sums to keep the core busy, so it joins the two before it.
static void convolve_three_vectors(WindowTile *tile, const Places *places, int64_t column) {
    for (int64_t first = 0; first < places->count; first += LEAST_ROWS) {
        if (tile->bias) {
            convolve_in_registers(tile, places, first, column, LEAST_ROWS, 3, false);
        } else {
            convolve_in_registers(tile, places, first, column, LEAST_ROWS, 3, true);
        }
    }
}
#endif

void convolve_tile(WindowTile *tile, const Places *places, int64_t columns) {
    const TileFunction *const functions = tile->bias ? WHOLE_TILES : TILES_IN_PARTS;
    const int64_t rest = places->count % TILE_ROWS;
    for (int64_t column = 0; column < columns; column += (int64_t)TILE_VECTORS * LANES) {
#if TILE_VECTORS == 2
        if (divide_upwards(columns - column, LANES) == 3) {
            convolve_three_vectors(tile, places, column);
            return;
        }
#endif
        const int64_t vectors = smaller((columns - column + LANES - 1) / LANES, TILE_VECTORS);
        const TileFunction *const by_height =
            functions + ((vectors - 1) * (TILE_ROWS - LEAST_ROWS + 1));
        if (places->count >= TILE_ROWS) {
            by_height[TILE_ROWS - LEAST_ROWS](tile, places, 0, column);
        }
        if (rest) {
            by_height[larger(rest - LEAST_ROWS, 0)](tile, places, places->count - rest, column);
        }
    }
}

INLINE float total_of(f32v x) {
#if LANES == 16
    const auto half = x.lo + x.hi;
    const auto four = half.lo + half.hi;
#elif LANES == 8
    const auto four = x.lo + x.hi;
#else
    const auto four = x;
#endif
    const auto two = four.lo + four.hi;
    return two.x + two.y;
}

INLINE void add_products(f32v sums[TILE_ROWS], const float *const *windows, int64_t k,
                         const float *weights, lanes active) {
    const f32v b = load_part(weights, active);
#pragma unroll
    for (int64_t row = 0; row < TILE_ROWS; row++) {
        sums[row] = multiply_add(load_part(windows[row] + k, active), b, sums[row]);
    }
}

// The lanes run along the taps.
INLINE void add_along_taps(const WindowTile *tile, const Places *places, int64_t first,
                           int64_t columns) {
    const Taps taps = tile->taps;
    for (int64_t column = 0; column < columns; column++) {
        const float *weights = tile->weights + (column * tile->weights_stride);
        f32v sums[TILE_ROWS] = {0};
        for (int64_t y = 0; y < taps.rows; y++) {
            for (int64_t run = 0; run < taps.runs; run++, weights += taps.length) {
                const int64_t start = taps.offset + (y * taps.row_step) + (run * taps.run_step);
                int64_t k = 0;
                for (; k + LANES <= taps.length; k += LANES) {
                    add_products(sums, places->windows + first, start + k, weights + k, ALL_LANES);
                }
                if (k < taps.length) {
                    const lanes active = (1U << (taps.length - k)) - 1;
                    __builtin_assume(active != ALL_LANES);
                    add_products(sums, places->windows + first, start + k, weights + k, active);
                }
            }
        }
#pragma unroll
        for (int64_t row = 0; row < TILE_ROWS; row++) {
            if (first + row < places->count) {
                tile->result[((first + row) * tile->result_stride) + column] =
                    total_of(sums[row]) + tile->bias[column];
            }
        }
    }
}

void convolve_narrow_tile(const WindowTile *tile, const Places *places, int64_t columns) {
    for (int64_t first = 0; first < places->count; first += TILE_ROWS) {
        add_along_taps(tile, places, first, columns);
    }
}
