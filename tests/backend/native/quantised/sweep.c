// Sweeps the quantised layers over sizes, data and methods, against scalar loops.
//
// The integer layers are compiled here a second time, so that they take the method that the sweep
// chooses. Two of those are the tiles for VNNI, with plain arithmetic for their one instruction.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "quantised_integers.h"

static Method chosen;

#define dot_product_method() chosen
#define run_qgemm run_with_chosen_method
#ifdef __x86_64__
static long runs_of[(UNROLLED_QUADS << RUN_LENGTHS)], outliers, narrow_bands, widened_bands;

static void choose_and_count(Band *band, int64_t depth, const WeightBounds *bounds) {
    choose_method(band, depth, bounds);
    if (band->method == RUNS_METHOD) {
        runs_of[band->run_quads]++;
    }
    outliers += band->rows[band->height - 1].outlier_end;
    narrow_bands += band->method == NARROW_METHOD;
    widened_bands += band->method == WIDENED_METHOD;
}
#define choose_method choose_and_count
#endif
#include "quantised_linear.c"
#define Work ConvolutionWork
#define run_qconv convolve_with_chosen_method
#include "quantised_convolution.c"
#undef dot_product_method

#ifdef __x86_64__
// What `vpdpbusd` does.
static __attribute__((noinline)) void add_quads(int32_t *sums, const uint8_t *right,
                                                const int8_t *left, size_t bytes) {
    for (size_t i = 0; i < bytes; i++) {
        sums[i / QUAD] += right[i] * left[i];
    }
}

#define TARGET __attribute__((no_sanitize("address", "undefined")))
#define PARTS 1
#define RIGHT(quads, part) (quads)
#define TOTAL(sums) (sums)
#define VPDPBUSD(sums, right, left)                                                                \
    add_quads((void *)&sums, (void *)&right, (void *)&left, sizeof sums)

#define METHOD LIKE_VNNI_512
#define WIDTH 16
#define PANELS 4
#define STEP VPDPBUSD
#include "quantised_tile.h"
#undef WIDTH
#undef PANELS

#define METHOD LIKE_VNNI_256
#define WIDTH 8
#define PANELS 1
#define STEP VPDPBUSD
#include "quantised_tile.h"

#define OTHER_METHODS NULL, LIKE_VNNI_512, LIKE_VNNI_256
#else
extern const IntegerTileFunction WIDENING_METHOD[];

#define OTHER_METHODS WIDENING_METHOD
#endif

#define COUNT(array) (int)(sizeof(array) / sizeof *(array))

int64_t thread_count(const Call *) { return 16; }

// Backwards, as threads may take the tasks in any order.
Error run_tasks(Call *, Task task, const void *work, int64_t count) {
    while (count-- > 0) {
        TRY(task(work, count));
    }
    return NULL;
}

typedef struct {
    int64_t rows;
    int64_t depth;
    int64_t columns;
} Sizes;

typedef struct {
    Sizes sizes;
    const float *left;
    float *result;
} Frame;

static long compared;

static void check(bool is_right, const char *what, Sizes sizes) {
    compared++;
    if (!is_right) {
        fprintf(stderr, "%s: %ld by %ld by %ld\n", what, sizes.rows, sizes.depth, sizes.columns);
        exit(1);
    }
}

static Error keep(const void *shared, const Block *block) {
    const Frame *const frame = shared;
    for (int64_t row = block->row; row < block->row_end; row++) {
        __builtin_memcpy(frame->result + (row * frame->sizes.columns) + block->column,
                         block->tile + ((row - block->row) * block->tile_stride),
                         (size_t)(block->column_end - block->column) * sizeof(float));
    }
    return NULL;
}

static void bound_squares(WeightBounds *bounds, const uint8_t *weights, Sizes sizes) {
    for (int length = 0; length < RUN_LENGTHS; length++) {
        int64_t most = 1;
        for (int64_t column = 0; column < sizes.columns; column++) {
            int64_t squares[2] = {0};
            for (int64_t k = 0; k < sizes.depth; k++) {
                if (k % (16 << length) == 0) {
                    squares[0] = squares[1] = 0;
                }
                const int64_t weight = weights[(k * sizes.columns) + column] - bounds->centre;
                squares[k / 2 % 2] += weight * weight;
                most = squares[k / 2 % 2] > most ? squares[k / 2 % 2] : most;
            }
        }
        bounds->most_squares[length] = (int32_t)(INT16_MAX * INT16_MAX / most);
    }
}

typedef struct {
    // [depth][columns]
    uint8_t *plain;
    uint8_t *packed;
    int32_t *terms;
    WeightBounds bounds;
} Weights;

static int64_t term_of(int64_t column) { return column + (column / STRIP_COLUMNS * STRIP_COLUMNS); }

static Weights random_weights(Sizes sizes, int greatest) {
    const int64_t depth = sizes.depth, columns = sizes.columns;
    const int64_t strips = divide_upwards(columns, STRIP_COLUMNS), padded = padded_depth(depth);
    Weights made = {malloc((size_t)(depth * columns)),
                    calloc((size_t)(strips * padded), STRIP_COLUMNS),
                    calloc((size_t)strips, 2 * STRIP_COLUMNS * sizeof(int32_t)),
                    {.is_narrow = greatest <= 128, .centre = greatest / 2}};
    for (int64_t column = 0; column < columns; column++) {
        int32_t *const own = made.terms + term_of(column);
        own[0] = (int32_t)(random() % 256);
        for (int64_t k = 0; k < depth; k++) {
            const uint8_t weight = made.plain[(k * columns) + column] = random() % (greatest + 1);
            made.packed[(((column / PANEL * padded) + (k / QUAD * QUAD)) * PANEL) +
                        (column % PANEL * QUAD) + (k % QUAD)] = weight;
            own[STRIP_COLUMNS] += weight - own[0];
        }
    }
    bound_squares(&made.bounds, made.plain, sizes);
    return made;
}

// They are within `spread` of a level, but one spread has outliers.
static uint8_t *random_activations(int64_t count, int spread, bool is_signed) {
    uint8_t *const left = malloc((size_t)count);
    const long level = random() % (257 - spread);
    for (int64_t i = 0; i < count; i++) {
        const long a = i % 64 || spread != 12 ? level + (random() % spread) : random();
        left[i] = (uint8_t)(a - (128 * is_signed));
    }
    return left;
}

// Frees `left`, `weights` and `result`.
static void check_sums(Sizes sizes, uint8_t *left, uint8_t zero, bool is_signed, Weights weights,
                       int32_t *result) {
    for (int64_t i = 0; i < sizes.rows * sizes.columns; i++) {
        const int64_t column = i % sizes.columns;
        int32_t sum = 0;
        for (int64_t k = 0; k < sizes.depth; k++) {
            const uint8_t a = left[(i / sizes.columns * sizes.depth) + k];
            sum += (is_signed ? (int8_t)a - (int8_t)zero : a - zero) *
                   (weights.plain[(k * sizes.columns) + column] - weights.terms[term_of(column)]);
        }
        check(result[i] == sum, "integer sums", sizes);
    }
    free(left), free(weights.plain), free(weights.packed), free(weights.terms), free(result);
}

static void sweep_integers(Sizes sizes, int greatest, int spread) {
    const bool is_signed = random() % 2;
    const uint8_t zero = (uint8_t)random();
    uint8_t *const left = random_activations(sizes.rows * sizes.depth, spread, is_signed);
    const Weights weights = random_weights(sizes, greatest);
    int32_t *const result = malloc((size_t)(sizes.rows * sizes.columns) * sizeof *result);
    const Qgemm qgemm = {.frame = &(Frame){sizes, NULL, (float *)result},
                         .rows = sizes.rows,
                         .depth = sizes.depth,
                         .columns = sizes.columns,
                         .left_rows = sizes.rows,
                         .left = left,
                         .is_signed = is_signed,
                         .zero = &zero,
                         .weights = weights.packed,
                         .column_terms = weights.terms,
                         .bounds = (const int32_t *)&weights.bounds,
                         .epilogue = keep};
    check(!run_qgemm(NULL, &qgemm), "an error", sizes);
    check_sums(sizes, left, zero, is_signed, weights, result);
}

// Its size may be 0, and its windows may lie wholly in the padding.
static Axis random_axis(void) {
    return (Axis){.size = random() % 8,
                  .results = 1 + (random() % 4),
                  .taps = 1 + (random() % 3),
                  .stride = 1 + (random() % 2),
                  .dilation = 1 + (random() % 3 / 2),
                  .before = random() % 3};
}

// The place in the image of a result's tap, or -1.
static int64_t place_of(Axis axis, int64_t result, int64_t tap) {
    const int64_t place = (result * axis.stride) + (tap * axis.dilation) - axis.before;
    return place >= 0 && place < axis.size ? place : -1;
}

static void sweep_windows(int64_t channels, int64_t columns, int greatest, int spread) {
    const Axis down = random_axis(), across = random_axis();
    const Sizes sizes = {down.results * across.results, down.taps * across.taps * channels,
                         columns};
    const bool is_signed = random() % 2, is_planar = random() % 2;
    const uint8_t zero = (uint8_t)random();
    const int64_t pixels = down.size * across.size;
    uint8_t *const image = random_activations(pixels * channels, spread, is_signed);
    uint8_t *const windows = malloc((size_t)(sizes.rows * sizes.depth));
    for (int64_t i = 0; i < sizes.rows * sizes.depth; i++) {
        const int64_t row = i / sizes.depth, tap = i % sizes.depth / channels, own = i % channels;
        const int64_t y = place_of(down, row / across.results, tap / across.taps);
        const int64_t x = place_of(across, row % across.results, tap % across.taps);
        const int64_t pixel = (y * across.size) + x;
        const int64_t at = is_planar ? (own * pixels) + pixel : (pixel * channels) + own;
        windows[i] = y < 0 || x < 0 ? zero : image[at];
    }
    const Weights weights = random_weights(sizes, greatest);
    int32_t *const result = malloc((size_t)(sizes.rows * columns) * sizeof *result);
    const Qconv qconv = {.frame = &(Frame){sizes, NULL, (float *)result},
                         .images = 1,
                         .channels = channels,
                         .columns = columns,
                         .groups = 1,
                         .height = down,
                         .width = across,
                         .input = image,
                         .is_planar = is_planar,
                         .is_signed = is_signed,
                         .zero = &zero,
                         .weights = weights.packed,
                         .column_terms = weights.terms,
                         .bounds = (const int32_t *)&weights.bounds,
                         .epilogue = keep,
                         .is_by_rows = random() % 2};
    check(!run_qconv(NULL, &qconv), "an error", sizes);
    check_sums(sizes, windows, zero, is_signed, weights, result);
    free(image);
}

static Error copy_left(const void *shared, const Block *block) {
    const Frame *const frame = shared;
    for (int64_t row = block->row; row < block->row_end; row++) {
        __builtin_memcpy(block->tile + ((row - block->row) * block->tile_stride),
                         frame->left + (row * frame->sizes.depth) + block->column,
                         (size_t)(block->column_end - block->column) * sizeof(float));
    }
    return NULL;
}

static uint8_t *random_bytes(int64_t count, int limit) {
    uint8_t *const bytes = malloc((size_t)count);
    for (int64_t i = 0; i < count; i++) {
        bytes[i] = (uint8_t)(random() % limit);
    }
    return bytes;
}

static float *random_floats(int64_t count) {
    float *const floats = malloc((size_t)count * sizeof *floats);
    for (int64_t i = 0; i < count; i++) {
        floats[i] = ((float)(random() % 2001) / 1000) - 1;
    }
    return floats;
}

static void sweep_blocks(Sizes sizes, int bits, int64_t block_depth) {
    const int64_t rows = sizes.rows, depth = sizes.depth, columns = sizes.columns;
    const int64_t blocks = divide_upwards(depth, block_depth),
                  grids = divide_upwards(columns, TILE_COLUMNS) * TILE_COLUMNS * blocks;
    float *const left = random_floats(rows * depth);
    float *const scales = random_floats(grids);
    float *const result = random_floats(rows * columns);
    uint8_t *const weights = random_bytes(grids * block_depth * bits / 8, 256);
    uint8_t *const zeros = random() % 2 ? random_bytes(grids, 1 << bits) : NULL;
    const Nbits nbits = {&(Frame){sizes, left, result},
                         rows,
                         depth,
                         columns,
                         random() % 4,
                         left,
                         copy_left,
                         bits,
                         block_depth,
                         weights,
                         scales,
                         zeros,
                         keep,
                         NULL};
    check(!run_nbits(NULL, &nbits), "an error", sizes);
    for (int64_t i = 0; i < rows * columns; i++) {
        const int64_t panel = i % columns / PANEL, lane = i % columns % PANEL;
        double sum = 0;
        double size = 0;
        for (int64_t k = 0; k < depth; k++) {
            const int64_t piece = (((panel / 4 * blocks) + (k / block_depth)) * 4) + (panel % 4);
            const int64_t grid = (piece * PANEL) + lane;
            const int byte = weights[(((piece * block_depth) + (k % block_depth)) * bits / 8 * PANEL) + lane];
            const int weight = bits == 8 ? byte : byte >> (k % 2 * 4) & 15;
            const double term = (double)left[(i / columns * depth) + k] * scales[grid] *
                                (weight - (zeros ? zeros[grid] : 1 << (bits - 1)));
            sum += term;
            size += fabs(term);
        }
        check(fabs(result[i] - sum) <= 1e-6 * size, "sums of blocks", sizes);
    }
    free(left), free(scales), free(result), free(weights), free(zeros);
}

static void sweep_quantise(int64_t count) {
    float *const x = random_floats(count);
    uint8_t *const y = malloc((size_t)count);
    float scale = 0, low = 0, high = 0;
    uint8_t zero = 0;
    const Sizes sizes = {1, 1, count};
    check(!run_quantise(NULL, &(Quantise){x, count, y, &scale, &zero}), "an error", sizes);
    for (int64_t i = 0; i < count; i++) {
        low = fminf(low, x[i]);
        high = fmaxf(high, x[i]);
        check(y[i] == fminf(fmaxf(rintf(x[i] / scale) + zero, 0), 255), "rounding", sizes);
    }
    check(scale == (count ? (high - low) / 255 : 1) && zero == rintf(-low / scale), "grid", sizes);
    free(x), free(y);
}

int main(void) {
    const Sizes sizes[] = {
        {0, 5, 5},    {1, 1, 1},    {2, 3, 15},   {3, 16, 16},  {4, 31, 17},
        {5, 32, 48},  {6, 33, 63},  {7, 65, 64},  {1, 256, 65}, {2, 97, 129},
        {13, 257, 5}, {3, 600, 20}, {133, 9, 70}, {260, 17, 3}, {30, 560, 2},
    };
    const Method methods[] = {dot_product_method(), OTHER_METHODS};
    const int spreads[] = {2, 7, 12, 20, 35, 60, 110, 256};
    for (int i = 0; i < COUNT(sizes); i++) {
        for (int method = 0; method < COUNT(methods); method++) {
            chosen = methods[method];
            // Only without a dot product do the data decide anything.
            for (int each = chosen ? COUNT(spreads) - 1 : 0; each < COUNT(spreads); each++) {
                sweep_integers(sizes[i], 128, spreads[each]);
                sweep_integers(sizes[i], 255, spreads[each]);
            }
        }
        for (int bits = 4; bits <= 8; bits += 4) {
            sweep_blocks(sizes[i], bits, 16);
            sweep_blocks(sizes[i], bits, 32 << (i % 5));
        }
        sweep_quantise(sizes[i].rows * sizes[i].depth);
    }
    const int64_t channels[] = {1, 3, 16, 21, 32, 64, 70};
    for (int i = 0; i < 8 * COUNT(channels); i++) {
        for (int method = 0; method < COUNT(methods); method++) {
            chosen = methods[method];
            sweep_windows(channels[i % COUNT(channels)], i % 3 ? 49 + (i % 20) : 7,
                          random() % 2 ? 128 : 255, spreads[i % COUNT(spreads)]);
        }
    }
#ifdef __x86_64__
    for (int length = 0; length < RUN_LENGTHS; length++) {
        check(runs_of[UNROLLED_QUADS << length], "a length of run is never taken", sizes[0]);
    }
    check(outliers && narrow_bands && widened_bands, "a method is never taken", sizes[0]);
#endif
    printf("%ld\n", compared);
    return 0;
}
