// Attention's two matmuls in reduced precision.
//
// Each query and each key has its own scale. So has each key's row of values, and that scale moves
// into the key's weight. A key that is masked then changes no bit of the result, so a sequence
// gives the same whatever it is padded to.
#include "attention.h"
#include "reduced_words.h"

typedef struct {
    Reduction scoring;
    Reduction mixing;
    const Attention *attention;
    float *keys;
    float *values;
    float *weights;
    float *queries;
    _Alignas(CACHE_LINE) float value_scales[SLICE_KEYS];
} Head;

// In floats, for the largest slice.
typedef struct {
    int64_t keys;
    int64_t values;
    int64_t weights;
    int64_t queries;
} Rooms;

static Rooms rooms_of(const Attention *attention, int64_t rows) {
    const int64_t keys = whole_panels(smaller(SLICE_KEYS, attention->keys));
    const int64_t depth_words = reduction_of(attention->format, attention->depth).words;
    const int64_t key_words = reduction_of(attention->format, keys).words;
    return (Rooms){keys * depth_words, key_words * whole_panels(attention->columns),
                   TILE_ROWS * key_words, rows * depth_words};
}

static int64_t room(const Attention *attention, int64_t rows) {
    const Rooms each = rooms_of(attention, rows);
    return (int64_t)(sizeof(Head) / sizeof(float)) + each.keys + each.values + each.weights +
           each.queries;
}

static void take_queries(void *own, const Attention *attention, const float *queries,
                         int64_t rows) {
    Head *const head = own;
    const Rooms rooms = rooms_of(attention, rows);
    head->attention = attention;
    head->scoring = reduction_of(attention->format, attention->depth);
    head->keys = (float *)(head + 1);
    head->values = head->keys + rooms.keys;
    head->weights = head->values + rooms.values;
    head->queries = head->weights + rooms.weights;
    round_rows(&head->scoring, (Rows){queries, attention->depth, head->queries, rows});
}

// Divides each key's values by their greatest magnitude, which goes to `scales`.
static void normalise(float *values, int64_t count, int64_t columns, float *scales) {
    for (int64_t first = 0; first < whole_panels(count); first += LANES) {
        const int64_t keys = smaller(LANES, count - first);
        i32v peaks[LANES] = {0};
        for (int64_t column = 0; column < columns; column += LANES) {
            const int64_t start = (column / PANEL * count * PANEL) + (column % PANEL);
#pragma unroll
            for (int64_t key = 0; key < LANES; key++) {
                if (key < keys) {
                    const f32v x = load_all(values + start + ((first + key) * PANEL));
                    peaks[key] = GREATER(peaks[key], magnitude_bits(x));
                }
            }
        }
        COMBINE_EACH(peaks, GREATER)
        const f32v peak = BITS(f32v, peaks[0]);
        float inverses[LANES];
        store_all(scales + first, peak);
        store_all(inverses, 1.0F / above(LEAST_SCALE, peak));
        for (int64_t column = 0; column < columns; column += LANES) {
            const int64_t start = (column / PANEL * count * PANEL) + (column % PANEL);
            for (int64_t key = 0; key < keys; key++) {
                float *const at = values + start + ((first + key) * PANEL);
                store_all(at, load_all(at) * inverses[key]);
            }
        }
    }
}

static void take_slice(void *own, const float *keys, float *values, int64_t count) {
    Head *const head = own;
    const Attention *const attention = head->attention;
    head->mixing = reduction_of(attention->format, count);
    for (int64_t key = 0; key < count; key += PANEL) {
        round_panel(&head->scoring, keys + (key * attention->depth), false,
                    head->keys + (key * head->scoring.words));
    }
    if (head->mixing.scheme != BFLOAT16) {
        normalise(values, count, attention->columns, head->value_scales);
        head->mixing.factors = head->value_scales;
    }
    for (int64_t column = 0; column < attention->columns; column += PANEL) {
        round_panel(&head->mixing, values + (column * count), true,
                    head->values + (column * head->mixing.words));
    }
}

static void multiply(const Reduction *reduction, Tile tile, const float *left, const float *right,
                     int64_t rows, int64_t columns) {
    tile.left = left;
    tile.right = right;
    tile.left_stride = tile.depth = reduction->words;
    tile.panel_stride = reduction->words * PANEL;
    tile.ahead = (uintptr_t)left;
    reduction->multiply(reduction, &tile, rows, columns);
}

static void score(void *own, Tile tile, int64_t row, int64_t rows) {
    const Head *const head = own;
    multiply(&head->scoring, tile, head->queries + (row * head->scoring.words), head->keys, rows,
             head->mixing.channels);
}

static void mix(void *own, Tile tile, int64_t rows) {
    const Head *const head = own;
    round_rows(&head->mixing, (Rows){tile.left, tile.left_stride, head->weights, rows});
    multiply(&head->mixing, tile, head->weights, head->values, rows, head->attention->columns);
}

Error run_reducedattention(Call *call, const ReducedAttention *attention) {
    static const Rounding ROUNDING = {room, take_queries, take_slice, score, mix};
    const Format *const format = attention->format;
    const bool is_rounded = format->scheme != FLOAT32 && attention->depth > 0;
    return attend_with(call, attention, is_rounded ? &ROUNDING : NULL);
}
