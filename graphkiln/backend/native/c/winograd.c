// Convolves with fewer multiplications, by Winograd's minimal filtering along one axis or both.
//
// A tile of results is part of a product of polynomials, which its values at a few points decide.
// The input is transformed into one plane for each point. Each plane is multiplied with the weights
// at its point, and the products are transformed back:
//
//     pixels -> [point][tile][channel] -> [point][tile][column] -> results
//
// The points are 0, pairs of opposite numbers, and for an even count infinity, in this order. A
// kernel that is longer than the transform's is cut into groups of taps that are one tile apart, so
// each plane is itself convolved. With a dilation, that many tiles are interleaved.
#include "patches.h"

#define MOST_POINTS 8
#define MOST_OUTPUTS 4
// A result's rounding error is relative to the largest input of its tile, also one outside of its
// window. So the direct method takes over at a NaN, an infinity or a number that could overflow,
// and where a large number, such as a mask's, shares a tile with a pixel that is smaller by this
// factor.
#define LARGEST_INPUT 1e15F
#define WIDEST_RANGE 64.0F

const char OUTLIER[] = "an input is too large for Winograd's method";

// As in `winograd.py`. They are near 1, which keeps the transforms well conditioned.
static const float PAIRS[][3] = {{0}, {1}, {0.625F, 1.5F}, {0.5F, 1, 2}};

// Every other element of `x`, weighted by the polynomial whose roots are the pairs but `skipped`.
INLINE f32v with_roots(const f32v *x, int pairs, int skipped) {
    f32v terms[MOST_POINTS / 2];
    int count = pairs + (skipped < 0);
#pragma unroll
    for (int64_t i = 0; i < MOST_POINTS / 2; i++) {
        terms[i] = i < count ? x[2 * i] : 0;
    }
#pragma unroll
    for (int pair = 0; pair < pairs; pair++) {
        if (pair != skipped) {
            const float root = PAIRS[pairs][pair];
            count--;
#pragma unroll
            for (int i = 0; i < (MOST_POINTS / 2) - 1; i++) {
                terms[i] = i < count ? multiply_add(terms[i], -root * root, terms[i + 1]) : 0;
            }
        }
    }
    return terms[0];
}

// A transform of `count` floats that lie side by side. A step is from one point or tap to the next.
typedef struct {
    const float *from;
    int64_t from_step;
    float *to;
    int64_t to_step;
    int64_t count;
    // It is done for so many tiles, each further on by these distances.
    int64_t tiles;
    int64_t from_tile;
    int64_t to_tile;
} Pass;

INLINE Pass for_tile(const Pass *pass, int64_t tile) {
    Pass own = *pass;
    own.from += tile * pass->from_tile;
    own.to += tile * pass->to_tile;
    return own;
}

INLINE void to_points(Pass pass, int64_t at, int points, lanes active) {
    const int pairs = (points - 1) / 2;
    f32v x[MOST_POINTS];
#pragma unroll
    for (int64_t i = 0; i < points; i++) {
        x[i] = load_part(pass.from + (i * pass.from_step) + at, active);
    }
    float *const to = pass.to + at;
    store_part(to, with_roots(x, pairs, -1), active);
#pragma unroll
    for (int64_t pair = 0; pair < pairs; pair++) {
        const f32v even = with_roots(x + 2, pairs, (int)pair);
        const f32v odd = with_roots(x + 1, pairs, (int)pair);
        const float root = PAIRS[pairs][pair];
        store_part(to + (((2 * pair) + 1) * pass.to_step), multiply_add(odd, root, even), active);
        store_part(to + (((2 * pair) + 2) * pass.to_step), multiply_add(odd, -root, even), active);
    }
    if (points % 2 == 0) {
        store_part(to + ((points - 1) * pass.to_step), with_roots(x + 1, pairs, -1), active);
    }
}

INLINE void all_to_points(Pass pass, int points) {
    int64_t at = 0;
    for (; at + LANES <= pass.count; at += LANES) {
        to_points(pass, at, points, ALL_LANES);
    }
    if (at < pass.count) {
        to_points(pass, at, points, first_lanes(pass.count - at));
    }
}

// It takes whole vectors. `bias` may be null.
INLINE void all_from_points(Pass pass, const float *bias, int points, int outputs) {
    const int pairs = (points - 1) / 2;
    for (int64_t at = 0; at < pass.count; at += LANES) {
        const float *const from = pass.from + at;
        f32v y[MOST_OUTPUTS];
#pragma unroll
        for (int i = 0; i < outputs; i++) {
            y[i] = bias ? load_all(bias + at) : 0;
        }
        y[0] += load_all(from);
        if (points % 2 == 0) {
            y[outputs - 1] += load_all(from + ((points - 1) * pass.from_step));
        }
#pragma unroll
        for (int64_t pair = 0; pair < pairs; pair++) {
            const f32v plus = load_all(from + (((2 * pair) + 1) * pass.from_step));
            const f32v minus = load_all(from + (((2 * pair) + 2) * pass.from_step));
            float power = 1;
#pragma unroll
            for (int i = 0; i < outputs; i++) {
                y[i] = multiply_add(i % 2 ? plus - minus : plus + minus, power, y[i]);
                power *= PAIRS[pairs][pair];
            }
        }
#pragma unroll
        for (int64_t i = 0; i < outputs; i++) {
            store_all(pass.to + (i * pass.to_step) + at, y[i]);
        }
    }
}

#define FOR_EACH_TRANSFORM(each) each(1, 1) each(4, 2) each(6, 4) each(7, 4) each(8, 4)

#define TRANSFORM_FUNCTIONS(points, outputs)                                                       \
    static void to_##points##_points(const Pass *given) {                                          \
        const Pass pass = *given;                                                                  \
        for (int64_t tile = 0; tile < pass.tiles; tile++) {                                        \
            all_to_points(for_tile(&pass, tile), points);                                          \
        }                                                                                          \
    }                                                                                              \
    static void from_##points##_points(const Pass *given, const float *bias) {                     \
        const Pass pass = *given;                                                                  \
        for (int64_t tile = 0; tile < pass.tiles; tile++) {                                        \
            all_from_points(for_tile(&pass, tile), bias, points, outputs);                         \
        }                                                                                          \
    }
#define TO_NAME(points, outputs) [points] = to_##points##_points,
#define FROM_NAME(points, outputs) [points] = from_##points##_points,

FOR_EACH_TRANSFORM(TRANSFORM_FUNCTIONS)

static void (*const TO_POINTS[])(const Pass *) = {FOR_EACH_TRANSFORM(TO_NAME)};
static void (*const FROM_POINTS[])(const Pass *, const float *) = {FOR_EACH_TRANSFORM(FROM_NAME)};

static float largest_of(const float *x, int64_t count) {
    // As integers, the magnitudes keep their order, and a NaN is the greatest.
    i32v most = 0;
    int64_t at = 0;
    for (; at + LANES <= count; at += LANES) {
        most = __builtin_elementwise_max(most, BITS(i32v, load_all(x + at)) & INT32_MAX);
    }
    const f32v rest = load_part(x + at, lanes_below(count - at));
    most = __builtin_elementwise_max(most, BITS(i32v, rest) & INT32_MAX);
    return BITS(float, __builtin_reduce_max(most));
}

// The tiles of a patch along one axis.
typedef struct {
    int64_t outputs;
    int64_t points;
    int64_t dilation;
    int64_t groups;
    int64_t tiles;
    // With those that only further groups of taps read.
    int64_t planes;
    int64_t pixels;
} Tiling;

static Tiling tiling_of(const Sweep *sweep, Transform transform, int64_t places) {
    const int64_t groups = tap_groups(sweep, transform);
    const int64_t tiles = tiles_of(sweep, transform, places);
    const int64_t planes = tiles + ((groups - 1) * sweep->dilation);
    const int64_t overlap = (transform.points - transform.outputs) * sweep->dilation;
    return (Tiling){transform.outputs,
                    transform.points,
                    sweep->dilation,
                    groups,
                    tiles,
                    planes,
                    (planes * transform.outputs) + overlap};
}

static typeof(*TO_POINTS[0]) *to_points_by(const Tiling *tiling) {
    __builtin_assume(tiling->points > 0 && tiling->points <= MOST_POINTS);
    const auto function = TO_POINTS[tiling->points];
    __builtin_assume(function != NULL);
    return function;
}

static typeof(*FROM_POINTS[0]) *from_points_by(const Tiling *tiling) {
    __builtin_assume(tiling->points > 0 && tiling->points <= MOST_POINTS);
    const auto function = FROM_POINTS[tiling->points];
    __builtin_assume(function != NULL);
    return function;
}

// Where a tile starts, from where the one before it does.
INLINE int64_t next_start(const Tiling *tiling, int64_t start, int64_t *phase) {
    if (++*phase < tiling->dilation) {
        return start + 1;
    }
    *phase = 0;
    return start + 1 + ((tiling->outputs - 1) * tiling->dilation);
}

// An odd number of cache lines, so that the planes do not compete for one set of the cache.
INLINE int64_t spaced(int64_t floats) { return whole_panels(floats) | PANEL; }

typedef struct {
    Tiling down;
    Tiling across;
    // From plane to plane of the prepared input.
    int64_t plane;
} Grid;

static Grid grid_of(const Job *job, int64_t rows, int64_t width) {
    Grid grid = {tiling_of(&job->down, job->given->down, rows),
                 tiling_of(&job->across, job->given->across, width), 0};
    grid.plane = spaced(grid.down.planes * grid.across.planes * job->given->channels);
    return grid;
}

static int64_t room_for_planes(const Job *job, int64_t rows, int64_t width) {
    const Grid grid = grid_of(job, rows, width);
    return grid.down.points * grid.across.points * grid.plane;
}

// The pixels of `inside` that a tile reads along one axis, if it starts at `start`.
static Range reach_of(const Tiling *tiling, int64_t start, Range inside) {
    const int64_t pixels = ((tiling->groups - 1) * tiling->outputs) + tiling->points;
    const int64_t skipped = divide_upwards(larger(inside.first - start, 0), tiling->dilation);
    return (Range){start + (skipped * tiling->dilation),
                   smaller(start + (pixels * tiling->dilation), inside.end)};
}

// Whether one of these pixels is large, and another far smaller.
static bool is_uneven(const Grid *grid, const float *band, int64_t count, Range rows,
                      Range columns) {
    float most = 0;
    float least = INF;
    for (int64_t y = rows.first; y < rows.end; y += grid->down.dilation) {
        for (int64_t x = columns.first; x < columns.end; x += grid->across.dilation) {
            const float size = largest_of(band + (((y * grid->across.pixels) + x) * count), count);
            most = size > most ? size : most;
            least = size < least ? size : least;
        }
    }
    return most > WIDEST_RANGE && least * WIDEST_RANGE < most;
}

// `band` has `count` channels of `pixels`. Each tile is judged alone, so that the answer for the
// whole image does not depend on how that is cut into patches.
static bool has_outlier(const Job *job, const Grid *grid, const float *band, Patch pixels,
                        int64_t count) {
    const float largest = largest_of(band, pixels.rows * pixels.width * count);
    if (largest <= WIDEST_RANGE || !(largest <= LARGEST_INPUT)) {
        return !(largest <= WIDEST_RANGE);
    }
    const Range rows = {-pixels.top, job->down.size - pixels.top};
    const Range columns = {-pixels.left, job->across.size - pixels.left};
    for (int64_t tile_y = 0, y = 0, row_phase = 0; tile_y < grid->down.tiles; tile_y++) {
        for (int64_t tile_x = 0, x = 0, phase = 0; tile_x < grid->across.tiles; tile_x++) {
            if (is_uneven(grid, band, count, reach_of(&grid->down, y, rows),
                          reach_of(&grid->across, x, columns))) {
                return true;
            }
            x = next_start(&grid->across, x, &phase);
        }
        y = next_start(&grid->down, y, &row_phase);
    }
    return false;
}

// `band` has `count` channels. `half` takes a row of tiles that is transformed downwards only.
static void transform_band(const Grid *grid, const float *band, int64_t count, float *half,
                           float *planes, int64_t channels) {
    const Tiling *const down = &grid->down;
    const Tiling *const across = &grid->across;
    const int64_t row = across->pixels * count;
    const int64_t step = across->dilation * count;
    Pass pass = {NULL,
                 step,
                 NULL,
                 grid->plane,
                 count,
                 across->planes / across->dilation,
                 across->outputs * step,
                 across->dilation * channels};
    for (int64_t tile_y = 0, y = 0, row_phase = 0; tile_y < down->planes; tile_y++) {
        const float *rows = band + (y * row);
        if (down->points > 1) {
            to_points_by(down)(
                &(Pass){rows, down->dilation * row, half, spaced(row), row, 1, 0, 0});
            rows = half;
        }
        for (int64_t point = 0; point < down->points; point++) {
            float *const first = planes + (point * across->points * grid->plane) +
                                 (tile_y * across->planes * channels);
            for (int64_t phase = 0; phase < across->dilation; phase++) {
                pass.from = rows + (point * spaced(row)) + (phase * count);
                pass.to = first + (phase * channels);
                to_points_by(across)(&pass);
            }
        }
        y = next_start(down, y, &row_phase);
    }
}

static Error prepare_planes(const Job *job, Patch patch, Range channels, float *prepared) {
    const Grid grid = grid_of(job, patch.rows, patch.width);
    Patch pixels = covered(job, patch);
    pixels.rows = grid.down.pixels;
    pixels.width = grid.across.pixels;
    const int64_t half_floats = grid.down.points * spaced(pixels.width * job->slice);
    Scratch scratch;
    float *const half =
        take_floats(&scratch, half_floats + (pixels.rows * pixels.width * job->slice));
    if (!half) {
        return OUT_OF_MEMORY;
    }
    float *const band = half + half_floats;
    Error error = NULL;
    for (int64_t first = channels.first; first < channels.end && !error; first += job->slice) {
        const int64_t count = smaller(job->slice, channels.end - first);
        error = fetch_pixels(job, pixels, (Range){first, first + count}, band, count, 0);
        if (!error && has_outlier(job, &grid, band, pixels, count)) {
            error = OUTLIER;
        }
        if (!error) {
            transform_band(&grid, band, count, half, prepared + first, job->given->channels);
        }
    }
    release_scratch(scratch.large);
    return error;
}

// The products of a block of columns, and room for a row of tiles on its way back.
typedef struct {
    int64_t stride;
    int64_t plane;
    float *products;
    float *half;
    float *results;
} Buffers;

// Prefetches for the epilogue of the next `count` results of `patch`, from the one at `done` on.
static void prefetch_results(const Job *job, Patch patch, Range columns, int64_t *done,
                             int64_t count) {
    const int64_t end = smaller(*done + count, patch.rows * patch.width);
    while (*done < end) {
        const int64_t x = *done % patch.width;
        const int64_t first =
            ((patch.top + (*done / patch.width)) * job->across.results) + patch.left + x;
        const int64_t stretch = smaller(end - *done, patch.width - x);
        prefetch_block(job, &(Block){patch.image, first, first + stretch, columns.first,
                                     columns.end, NULL, 0});
        *done += stretch;
    }
}

static void multiply_planes(const Job *job, const Grid *grid, Patch patch, Range columns,
                            const float *prepared, const Buffers *buffers, Lookahead *next) {
    const Reduction *const reduction = job->given->transformed_reduction;
    const int64_t channels = reduction ? reduction->words : job->given->channels;
    const int64_t points = grid->down.points * grid->across.points;
    const int64_t depth = grid->down.groups * grid->across.groups * channels;
    const int64_t row = grid->across.planes * channels;
    const int64_t count = columns.end - columns.first;
    const float *weights = job->given->transformed + (columns.first * points * depth);
    const Taps taps = {0,
                       grid->down.groups,
                       grid->down.dilation * row,
                       grid->across.groups,
                       grid->across.dilation * channels,
                       channels};
    WindowTile tile = {.taps = reduction ? taps : joined(taps),
                       .weights_stride = depth * PANEL,
                       .result_stride = buffers->stride};
    const int64_t tiles = larger(tiles_in_step(depth * count, depth + count), reduction ? 2 : 1);
    const Walk start =
        walk_through((Band){prepared, row, channels}, grid->down.tiles, grid->across.tiles, tiles);
    tile.ahead_step = prefetch_step(divide_upwards(start.rest, TILE_ROWS) * TILE_PANELS);
    const int64_t results_ahead = divide_upwards(patch.rows * patch.width, points * start.steps);
    pace(next, points * start.steps * divide_upwards(job->given->columns, WINOGRAD_COLUMNS));
    for (int64_t point = 0, prefetched = 0; point < points; point++) {
        tile.weights = weights;
        weights += whole_panels(count) * depth;
        tile.ahead = (uintptr_t)weights;
        tile.result = buffers->products + (point * buffers->plane);
        Walk walk = start;
        walk.band.at += point * grid->plane;
        for (Places places; next_places(&walk, &places);) {
            look_ahead(job, next);
            if (job->given->prefetch_epilogue) {
                prefetch_results(job, patch, columns, &prefetched, results_ahead);
            }
            reduction ? reduction->convolve(reduction, &tile, &places, count)
                      : convolve_tile(&tile, &places, count);
            tile.result += places.count * buffers->stride;
        }
    }
}

static Error finish_products(const Job *job, const Grid *grid, Patch patch, Range columns,
                             const Buffers *buffers) {
    const Tiling *const down = &grid->down;
    const Tiling *const across = &grid->across;
    const int64_t stride = buffers->stride;
    const int64_t row = across->tiles * stride;
    const int64_t half_step = down->outputs * row;
    const int64_t step = across->dilation * stride;
    Pass pass = {NULL,
                 0,
                 NULL,
                 step,
                 columns.end - columns.first,
                 across->tiles / across->dilation,
                 step,
                 across->outputs * step};
    for (int64_t tile_y = 0, y = 0, row_phase = 0; tile_y < down->tiles; tile_y++) {
        const float *rows = buffers->products + (tile_y * row);
        pass.from_step = buffers->plane;
        if (down->points > 1) {
            pass.from_step = spaced(half_step);
            for (int64_t point = 0; point < across->points; point++) {
                const Pass downwards = {rows + (point * buffers->plane),
                                        across->points * buffers->plane,
                                        buffers->half + (point * pass.from_step),
                                        row,
                                        row,
                                        1,
                                        0,
                                        0};
                from_points_by(down)(&downwards, NULL);
            }
            rows = buffers->half;
        }
        for (int64_t i = 0; i < down->outputs && y + (i * down->dilation) < patch.rows; i++) {
            for (int64_t phase = 0; phase < across->dilation; phase++) {
                pass.from = rows + (i * row) + (phase * stride);
                pass.to = buffers->results + (phase * stride);
                from_points_by(across)(&pass, job->given->bias + columns.first);
            }
            const int64_t top = patch.top + y + (i * down->dilation);
            const int64_t first = (top * job->across.results) + patch.left;
            TRY(finish_block(job, &(Block){patch.image, first, first + patch.width, columns.first,
                                           columns.end, buffers->results, stride}));
        }
        y = next_start(down, y, &row_phase);
    }
    return NULL;
}

static Error multiply_in_blocks(const Job *job, Grid grid, Patch patch, Range columns,
                                const float *prepared, Lookahead *next) {
    Error error = NULL;
    for (int64_t first = columns.first; first < columns.end && !error; first += WINOGRAD_COLUMNS) {
        const Range block = {first, smaller(first + WINOGRAD_COLUMNS, columns.end)};
        Buffers buffers = {.stride = divide_upwards(block.end - first, LANES) * LANES};
        const int64_t row = grid.across.tiles * buffers.stride;
        buffers.plane = spaced(grid.down.tiles * row);
        const int64_t products = grid.down.points * grid.across.points * buffers.plane;
        const int64_t half = grid.across.points * spaced(grid.down.outputs * row);
        Scratch scratch;
        buffers.products = take_floats(&scratch, products + half + (grid.across.outputs * row));
        if (!buffers.products) {
            return OUT_OF_MEMORY;
        }
        buffers.half = buffers.products + products;
        buffers.results = buffers.half + half;
        multiply_planes(job, &grid, patch, block, prepared, &buffers, next);
        error = finish_products(job, &grid, patch, block, &buffers);
        release_scratch(scratch.large);
    }
    return error;
}

static Error multiply_at_points(const Job *job, Patch patch, Range columns, const float *prepared,
                                Lookahead *next) {
    const Reduction *const reduction = job->given->transformed_reduction;
    const Grid grid = grid_of(job, patch.rows, patch.width);
    if (!reduction) {
        return multiply_in_blocks(job, grid, patch, columns, prepared, next);
    }
    const int64_t points = grid.down.points * grid.across.points;
    const int64_t tiles = grid.down.planes * grid.across.planes;
    Grid rounded = grid;
    rounded.plane = spaced(tiles * reduction->words);
    Scratch scratch;
    float *const words = take_floats(&scratch, points * rounded.plane);
    if (!words) {
        return OUT_OF_MEMORY;
    }
    for (int64_t point = 0; point < points; point++) {
        reduction->round_rows(reduction,
                              (Rows){prepared + (point * grid.plane), reduction->channels,
                                     words + (point * rounded.plane), tiles});
    }
    const Error error = multiply_in_blocks(job, rounded, patch, columns, words, next);
    release_scratch(scratch.large);
    return error;
}

const Method WINOGRAD = {room_for_planes, prepare_planes, multiply_at_points};
