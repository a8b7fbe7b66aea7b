// The register tile in reduced precision. It adds up one part in integers, and then scales those
// sums and adds them to the result, which is in the first-level cache by then.
#include "cpu.h"
#include "patches.h"
#include "reduced_products.h"

#define TILE_VECTORS (TILE_PANELS * PANEL_VECTORS)
// Every part is a multiple of this many words.
#define UNROLLED_WORDS 2
// Tiles have 2, 4 or 6 rows.
#define HEIGHTS (TILE_ROWS / 2)

typedef i32v Sums[TILE_ROWS][TILE_VECTORS];

// One tile's share of a WindowTile.
typedef struct {
    const float *const *windows;
    int64_t count;
    const float *weights;
    float *result;
    // What the first sums are added to: the bias for each row, or the result itself.
    const float *start;
    int64_t start_stride;
    int64_t part_words;
} Share;

typedef struct {
    const float *windows[TILE_ROWS];
    int64_t k;
    const char *weights[2];
    int64_t panel_stride;
    uintptr_t ahead;
    uintptr_t ahead_step;
} Cursor;

// Vector `v` of the weights, `k` rows on.
INLINE f32v weights_at(const Cursor *at, int64_t k, int64_t v) {
    const int64_t panel = v / PANEL_VECTORS;
    const float *const weights =
        (const float *)(at->weights[panel / 2] + (panel % 2 * at->panel_stride));
    return load_all(weights + (k * PANEL) + (v % PANEL_VECTORS * LANES));
}

INLINE void move_on(Cursor *at, int vectors, int64_t words) {
    at->k += words;
    PIN_POINTER(at->k);
#pragma unroll
    for (int half = 0; half < 2; half++) {
        if (half * 2 * PANEL_VECTORS < vectors) {
            at->weights[half] += words * PANEL * (int64_t)sizeof(float);
            PIN_POINTER(at->weights[half]);
        }
    }
}

INLINE void take_steps(Cursor *at, Sums sums, int rows, int vectors, Scheme scheme,
                       Multiplier multiplier) {
#pragma unroll
    for (int64_t k = 0; k < UNROLLED_WORDS; k++) {
        i32v b[TILE_VECTORS];
#pragma unroll
        for (int v = 0; v < vectors; v++) {
            b[v] = BITS(i32v, weights_at(at, k, v));
        }
        if (k == 1) {
            __builtin_prefetch((const void *)at->ahead, 0, 2);
            at->ahead += at->ahead_step;
            PIN_POINTER(at->ahead);
        }
#pragma unroll
        for (int row = 0; row < rows; row++) {
            int32_t word;
            __builtin_memcpy(&word, at->windows[row] + at->k + k, sizeof word);
#pragma unroll
            for (int v = 0; v < vectors; v++) {
                sums[row][v] = add_products(sums[row][v], word, b[v], scheme, multiplier);
            }
        }
    }
    move_on(at, vectors, UNROLLED_WORDS);
}

// Adds the sums of the part that starts at `head` to the result.
INLINE void put_sums(const Cursor *head, Share *share, int64_t stride, Sums sums, int rows,
                     int vectors, Scheme scheme) {
    float *result = share->result;
    const float *start = share->start;
    f32v scales[TILE_VECTORS];
#pragma unroll
    for (int v = 0; v < vectors; v++) {
        scales[v] = scheme == BFLOAT16 ? 1 : weights_at(head, 0, v);
    }
#pragma unroll
    for (int row = 0; row < rows; row++, result += stride, start += share->start_stride) {
        if (row == rows - 1 && share->count < rows) {
            break;
        }
        const f32v scale = scheme == BFLOAT16 ? 1 : head->windows[row][head->k];
        const f32v offset = scheme == INT8 ? head->windows[row][head->k + 1] : 0;
#pragma unroll
        for (int64_t v = 0; v < vectors; v++) {
            const f32v before = load_all(start + (v * LANES));
            f32v sum = CONVERT(f32v, sums[row][v]);
            sum = scheme == INT8 ? multiply_add(offset, weights_at(head, 1, v), sum) : sum;
            store_all(result + (v * LANES), scheme == BFLOAT16
                                                ? before + BITS(f32v, sums[row][v])
                                                : multiply_add(sum * scales[v], scale, before));
        }
    }
    share->start = share->result;
    share->start_stride = stride;
}

INLINE void convolve_in_registers(WindowTile *tile, Share share, int rows, int vectors,
                                  Scheme scheme, Multiplier multiplier) {
    const bool is_wide = vectors > 2 * PANEL_VECTORS;
    Cursor at = {
        .weights = {(const char *)share.weights,
                    is_wide ? (const char *)(share.weights + (2 * tile->weights_stride)) : NULL},
        .panel_stride = tile->weights_stride * (int64_t)sizeof(float),
        .ahead = tile->ahead,
        .ahead_step = tile->ahead_step};
#pragma unroll
    for (int row = 0; row < rows; row++) {
        at.windows[row] = share.windows[row];
    }
    const Taps *const taps = &tile->taps;
    Sums sums = {0};
    for (int64_t y = 0; y < taps->rows; y++) {
        for (int64_t run = 0; run < taps->runs; run++) {
            at.k = taps->offset + (y * taps->row_step) + (run * taps->run_step);
            for (const int64_t end = at.k + taps->length; at.k < end;) {
                const int64_t words = smaller(share.part_words, end - at.k);
                const int64_t part_end = at.k + words;
                move_on(&at, vectors, HEAD_WORDS);
                do {
                    take_steps(&at, sums, rows, vectors, scheme, multiplier);
                } while (at.k < part_end);
                if (scheme != BFLOAT16) {
                    Cursor head = at;
                    move_on(&head, vectors, -words);
                    put_sums(&head, &share, tile->result_stride, sums, rows, vectors, scheme);
                    __builtin_memset(sums, 0, sizeof sums);
                }
            }
        }
    }
    // A phase of a transposed convolution may have no taps.
    if (scheme == BFLOAT16 || taps->rows * taps->runs == 0) {
        put_sums(&at, &share, tile->result_stride, sums, rows, vectors, BFLOAT16);
    }
    tile->ahead = at.ahead;
}

typedef void (*TileFunction)(WindowTile *tile, const Share *share);

// The tiles of one scheme and multiplier, by their vectors and then by their rows. Those that are
// only there to be right on any CPU have just the smallest.
struct Tiles {
    int64_t rows;
    int64_t vectors;
    const TileFunction *functions;
};

#define TILE_FUNCTION(scheme, multiplier, rows, vectors)                                           \
    static void scheme##_##multiplier##_##rows##_by_##vectors(WindowTile *tile,                    \
                                                              const Share *share) {                \
        convolve_in_registers(tile, *share, rows, vectors, scheme, multiplier);                    \
    }
#define TILE_NAME(scheme, multiplier, rows, vectors) scheme##_##multiplier##_##rows##_by_##vectors,
#define FOR_EACH_HEIGHT(each, scheme, multiplier, vectors)                                         \
    each(scheme, multiplier, 2, vectors) each(scheme, multiplier, 4, vectors)                      \
        each(scheme, multiplier, 6, vectors)

#if TILE_VECTORS == 4
#define FOR_EACH_TILE(each, ...)                                                                   \
    FOR_EACH_HEIGHT(each, __VA_ARGS__, 1)                                                          \
    FOR_EACH_HEIGHT(each, __VA_ARGS__, 2)                                                          \
    FOR_EACH_HEIGHT(each, __VA_ARGS__, 3) FOR_EACH_HEIGHT(each, __VA_ARGS__, 4)
#else
#define FOR_EACH_TILE(each, ...)                                                                   \
    FOR_EACH_HEIGHT(each, __VA_ARGS__, 1) FOR_EACH_HEIGHT(each, __VA_ARGS__, 2)
#endif

#define ALL_TILES(scheme, multiplier)                                                              \
    FOR_EACH_TILE(TILE_FUNCTION, scheme, multiplier)                                               \
    static const Tiles scheme##_##multiplier = {                                                   \
        TILE_ROWS, TILE_VECTORS,                                                                   \
        (const TileFunction[]){FOR_EACH_TILE(TILE_NAME, scheme, multiplier)}};
#define ONE_TILE(scheme, multiplier)                                                               \
    TILE_FUNCTION(scheme, multiplier, 2, 1)                                                        \
    static const Tiles scheme##_##multiplier = {                                                   \
        2, 1, (const TileFunction[]){TILE_NAME(scheme, multiplier, 2, 1)}};

ALL_TILES(INT16, PLAIN)
ONE_TILE(INT8, PLAIN)
ONE_TILE(BFLOAT16, PLAIN)
#ifndef VECTOR_HEADER
ALL_TILES(INT8, DOT)
#endif
#if IS_X86
ALL_TILES(INT16, DOT)
ALL_TILES(INT8, IN_PAIRS)
#endif
#if IS_X86 && LANES == 16
ALL_TILES(BFLOAT16, DOT)
#endif

static const Tiles *tiles_of_scheme(const Format *format) {
    const Scheme scheme = (Scheme)format->scheme;
    [[maybe_unused]] const Extensions has = cpu_extensions();
#if IS_X86 && LANES == 16
    if (scheme == BFLOAT16 && has.bf16_512) {
        return &BFLOAT16_DOT;
    }
#endif
#if IS_X86
    if (scheme != BFLOAT16 && (LANES == 16 ? has.vnni_512 : has.vnni_256)) {
        return scheme == INT16 ? &INT16_DOT : &INT8_DOT;
    }
    if (scheme == INT8 && format->largest <= 64) {
        return &INT8_IN_PAIRS;
    }
#elif !defined(VECTOR_HEADER)
    if (scheme == INT8 && has.dot_product) {
        return &INT8_DOT;
    }
#endif
    return scheme == INT16 ? &INT16_PLAIN : scheme == INT8 ? &INT8_PLAIN : &BFLOAT16_PLAIN;
}

static const float NO_BIAS[TILE_COLUMNS];

// Adds the residual to the results of one tile, which start at `offset`, and clamps them.
INLINE void finish_tile(const WindowTile *tile, int64_t offset, int64_t rows, int64_t vectors) {
    const Clamp clamp = tile->clamp;
    for (int64_t v = 0; v < vectors; v++) {
        float *const result = tile->result + offset + (v * LANES);
        const int64_t stride = tile->result_stride;
        f32v sums[TILE_ROWS];
#pragma unroll
        for (int64_t row = 0; row < TILE_ROWS; row++) {
            const int64_t at = row < rows ? row * stride : 0;
            sums[row] = load_all(result + at);
            sums[row] += tile->residual ? load_all(tile->residual + offset + (v * LANES) + at) : 0;
        }
        clamp_all(sums, TILE_ROWS, &clamp);
#pragma unroll
        for (int64_t row = 0; row < TILE_ROWS; row++) {
            store_all(result + (row < rows ? row * stride : 0), sums[row]);
        }
    }
}

INLINE void prefetch_tile(const float *tensor, int64_t offset, int64_t stride, int64_t vectors) {
#pragma unroll
    for (int64_t row = 0; row < TILE_ROWS; row++) {
#pragma unroll
        for (int64_t v = 0; v < TILE_VECTORS; v += PANEL_VECTORS) {
            prefetch(tensor, offset + (row * stride) + (v < vectors ? v * LANES : 0));
        }
    }
}

// `windows` has a spare row if `count` is odd. A tile is too brief to hide the wait for its own
// results, so it prefetches those of the one below it.
INLINE void convolve_rows(const Reduction *reduction, WindowTile *tile, const float *const *windows,
                          int64_t count, int64_t columns, bool accumulates) {
    const Tiles *const tiles = reduction->tiles;
    const int64_t stride = tile->result_stride;
    const bool has_more = tile->residual || tile->clamp.has_least || tile->clamp.has_most;
    Share share = {.start_stride = accumulates ? stride : 0, .part_words = reduction->part_words};
    for (int64_t first = 0; first < count; first += tiles->rows) {
        share.windows = windows + first;
        share.count = smaller(count - first, tiles->rows);
        for (int64_t column = 0; column < columns; column += tiles->vectors * LANES) {
            const int64_t vectors =
                smaller(divide_upwards(columns - column, LANES), tiles->vectors);
            const int64_t offset = (first * stride) + column;
            if (tile->is_cold) {
                prefetch_tile(tile->result, offset + (TILE_ROWS * stride), stride, vectors);
            }
            if (tile->residual) {
                prefetch_tile(tile->residual, offset + (TILE_ROWS * stride), stride, vectors);
            }
            share.weights =
                tile->weights + (column / PANEL * tile->weights_stride) + (column % PANEL);
            share.result = tile->result + offset;
            share.start = accumulates ? share.result : tile->bias ? tile->bias + column : NO_BIAS;
            tiles->functions[((vectors - 1) * HEIGHTS) + ((share.count - 1) / 2)](tile, &share);
            if (has_more) {
                finish_tile(tile, offset, share.count, vectors);
            }
        }
    }
}

static void convolve(const Reduction *reduction, WindowTile *tile, const Places *places,
                     int64_t columns) {
    convolve_rows(reduction, tile, places->windows, places->count, columns, false);
}

static void multiply(const Reduction *reduction, const Tile *tile, int64_t rows, int64_t columns) {
    const float *windows[TILE_ROWS];
#pragma unroll
    for (int64_t row = 0; row < TILE_ROWS; row++) {
        windows[row] = tile->left + (row < rows ? row * tile->left_stride : 0);
    }
    WindowTile window = {.taps = {.rows = 1, .runs = 1, .length = tile->depth},
                         .weights = tile->right,
                         .weights_stride = tile->panel_stride,
                         .result = tile->result,
                         .result_stride = tile->result_stride,
                         .ahead = tile->ahead,
                         .ahead_step = tile->ahead_step * 2 * TILE_PANELS * PANEL / TILE_COLUMNS};
    convolve_rows(reduction, &window, windows, rows, whole_panels(columns), tile->accumulates);
}

Reduction reduction_of(const Format *format, int64_t channels) {
    const Scheme scheme = (Scheme)format->scheme;
    const int64_t step = channels_in_word(scheme);
    const int64_t padded = divide_upwards(channels, CHANNEL_STEP) * CHANNEL_STEP;
    return (Reduction){.scheme = scheme,
                       .channels = channels,
                       .part = format->part,
                       .largest = format->largest,
                       .part_words = HEAD_WORDS + (format->part / step),
                       .words =
                           (divide_upwards(channels, format->part) * HEAD_WORDS) + (padded / step),
                       .tiles = tiles_of_scheme(format),
                       .round_rows = round_rows,
                       .convolve = convolve,
                       .multiply = multiply};
}
