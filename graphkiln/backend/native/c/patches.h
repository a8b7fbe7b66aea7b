// What the methods of convolution share.
//
// The results are cut into patches. For each, a method first prepares the input in a buffer that
// fits the second-level cache, and then multiplies that with the weights, a block of columns at a
// time. `convolution.c` decides the sizes, and which thread does what.
#pragma once

#include "convolution.h"
#include "reduced_words.h"

// An axis as an ordinary convolution has it: a window at each of `places`. A transposed one makes
// `spread` results at each place, from a share of its `kernel` taps each, and drops `crop`.
typedef struct {
    int64_t size;
    int64_t places;
    int64_t taps;
    int64_t stride;
    int64_t dilation;
    int64_t before;
    int64_t spread;
    int64_t kernel;
    int64_t crop;
    int64_t results;
} Sweep;

// A rectangle in one image: of places, or of the input's pixels, with those of the padding.
typedef struct {
    int64_t image;
    int64_t top;
    int64_t left;
    int64_t rows;
    int64_t width;
} Patch;

// Channels, columns or images.
typedef struct {
    int64_t first;
    int64_t end;
} Range;

// Pixels in memory.
typedef struct {
    const float *at;
    int64_t row_stride;
    int64_t pixel_stride;
} Band;

typedef struct Job Job;

// The input of the patch that comes next. It is prefetched bit by bit behind the arithmetic.
typedef struct {
    Patch pixels;
    int64_t y;
    int64_t x;
    // How many pixels each call of `look_ahead` takes.
    int64_t step;
} Lookahead;

typedef struct {
    // How many floats a patch of this size takes once it is prepared.
    int64_t (*room)(const Job *job, int64_t rows, int64_t width);
    Error (*prepare)(const Job *job, Patch patch, Range channels, float *prepared);
    Error (*multiply)(const Job *job, Patch patch, Range columns, const float *prepared,
                      Lookahead *next);
} Method;

extern const Method DIRECT;
extern const Method PLANAR;
extern const Method SEPARABLE;
extern const Method FILTER;
extern const Method WINOGRAD;

// Winograd's method has met an input that would spoil the results round it.
extern const char OUTLIER[];
#define WINOGRAD_COLUMNS 64

struct Job {
    const Convolution *given;
    const Method *method;
    Range images;
    Sweep down;
    Sweep across;
    // A filter and a transform take this many channels at a time.
    int64_t slice;
    // The weights of this many columns stay in the cache while a patch goes by.
    int64_t block_columns;
    // Whether a tile may write its whole vectors into the output.
    bool skips_epilogue;
};

// How many tiles of Winograd's method cover `places`, and how many groups of taps each adds up.
INLINE int64_t tiles_of(const Sweep *sweep, Transform transform, int64_t places) {
    return divide_upwards(places, transform.outputs * sweep->dilation) * sweep->dilation;
}

INLINE int64_t tap_groups(const Sweep *sweep, Transform transform) {
    const int64_t beyond = sweep->taps - (transform.points - transform.outputs + 1);
    return 1 + (beyond > 0 ? divide_upwards(beyond, transform.outputs) : 0);
}

// Room for a task's own use. `release_scratch(large)` gives it back.
typedef struct {
    float *large;
    _Alignas(CACHE_LINE) float small[4096];
} Scratch;

// `count` floats that start on a cache line, or null. A small layer gets them at no cost.
float *take_floats(Scratch *scratch, int64_t count);

// The part of `pixels` that is in the image.
Patch clipped(const Job *job, Patch pixels);

// The pixels that the windows of `patch` cover.
Patch covered(const Job *job, Patch patch);

// Whether `pixels` can be read where the input is stored. `band` is then set to them.
bool find_stored(const Job *job, Patch pixels, Band *band);

// Writes `channels` of `pixels` to `to`, with no gaps between rows, and `padding` round the image.
Error fetch_pixels(const Job *job, Patch pixels, Range channels, float *to, int64_t pixel_stride,
                   float padding);

// Writes `pixels` of each channel to `to`, one channel after the other, with zeros round the image.
Error fetch_planes(const Job *job, Patch pixels, float *to);

// For the input of `patch`. One that is all zero does nothing.
Lookahead lookahead_of(const Job *job, Patch patch);

INLINE void pace(Lookahead *next, int64_t calls) {
    next->step = divide_upwards(next->pixels.rows * next->pixels.width, calls);
}

void look_ahead(const Job *job, Lookahead *next);

// Prefetches what `finish_block` would read and write.
Error prefetch_block(const Job *job, const Block *block);

// Hands over the results in `block`, whose rows are pixels.
Error finish_block(const Job *job, const Block *block);

#define MOST_PLACES (8 * TILE_ROWS)

// Places that follow one another in a patch, and where their windows start. The spare rows of the
// last tile repeat the first.
struct Places {
    int64_t count;
    int64_t y;
    int64_t x;
    const float *windows[MOST_PLACES + TILE_ROWS];
};

// Goes through a patch. A step in `band` is from place to place.
typedef struct {
    Band band;
    int64_t width;
    int64_t steps;
    int64_t rest;
    // Each step takes `count` places, and the first `taller` steps one more.
    int64_t count;
    int64_t taller;
    int64_t y;
    int64_t x;
} Walk;

// In steps of `tiles` tiles. Single tiles are of nearly equal size, as a very low one is slow.
INLINE Walk walk_through(Band band, int64_t rows, int64_t width, int64_t tiles) {
    const int64_t places = rows * width;
    const int64_t steps = divide_upwards(places, tiles * TILE_ROWS);
    return (Walk){.band = band,
                  .width = width,
                  .steps = steps,
                  .rest = places,
                  .count = tiles > 1 ? tiles * TILE_ROWS : places / steps,
                  .taller = tiles > 1 ? 0 : places % steps};
}

// How many tiles make a step that is worth its bookkeeping, if each place takes so many
// multiplications. The `floats` that each place reads and writes should stay in the first cache.
INLINE int64_t tiles_in_step(int64_t multiplications, int64_t floats) {
    const int64_t wanted = divide_upwards(32768, larger(multiplications, 1));
    const int64_t fitting = 4096 / (TILE_ROWS * larger(floats, 1));
    return larger(smaller(smaller(wanted, fitting), MOST_PLACES / TILE_ROWS), 1);
}

INLINE bool next_places(Walk *walk, Places *places) {
    const int64_t count = smaller(walk->count + (walk->taller-- > 0), walk->rest);
    if (count <= 0) {
        return false;
    }
    __builtin_assume(count <= MOST_PLACES);
    places->count = count;
    places->y = walk->y;
    places->x = walk->x;
    walk->rest -= count;
    for (int64_t done = 0; done < count;) {
        const int64_t stretch = smaller(count - done, walk->width - walk->x);
        __builtin_assume(stretch > 0 && done >= 0);
        const int64_t step = walk->band.pixel_stride;
        const float *const first =
            walk->band.at + (walk->y * walk->band.row_stride) + (walk->x * step);
#pragma unroll 2
        for (int64_t i = 0; i < stretch; i++) {
            places->windows[done + i] = first + (i * step);
        }
        done += stretch;
        walk->x += stretch;
        if (walk->x == walk->width) {
            walk->x = 0;
            walk->y++;
        }
    }
#pragma unroll
    for (int64_t spare = 0; spare < TILE_ROWS; spare++) {
        places->windows[count + spare] = places->windows[0];
    }
    return true;
}

// Does to the first `count` of `sums` what `clamp` says.
INLINE void clamp_all(f32v *sums, int count, const Clamp *clamp) {
    if (clamp->has_least) {
#pragma unroll
        for (int i = 0; i < count; i++) {
            sums[i] = above(clamp->least, sums[i]);
        }
    }
    if (clamp->has_most) {
#pragma unroll
        for (int i = 0; i < count; i++) {
            sums[i] = below(clamp->most, sums[i]);
        }
    }
}

INLINE bool is_one_stretch(const Job *job, Patch patch, const Places *places) {
    return places->x + places->count <= patch.width ||
           (patch.width == job->across.results && !job->given->is_by_rows);
}

// Where the results of `places` go, if they may be written there with no epilogue. Otherwise null.
INLINE float *output_of(const Job *job, Patch patch, const Places *places) {
    const Convolution *const given = job->given;
    if (!given->output || !job->skips_epilogue || !is_one_stretch(job, patch, places)) {
        return NULL;
    }
    const int64_t row = (patch.image * job->down.results) + patch.top + places->y;
    return given->output +
           (((row * job->across.results) + patch.left + places->x) * given->columns);
}

typedef Error (*Finish)(const Job *job, const Block *block);

Error finish_stretches(const Job *job, Patch patch, const Places *places, int64_t row_phase,
                       Block block, Finish finish);

// Calls `finish` for the results of `places` in the phase `row_phase`, a stretch of a row at a
// time. `block` has all but their pixels, which are set in it.
INLINE Error finish_places(const Job *job, Patch patch, const Places *places, int64_t row_phase,
                           Block *block, Finish finish) {
    const int64_t width = job->across.results;
    if (!is_one_stretch(job, patch, places) || job->across.spread * job->down.spread > 1) {
        return finish_stretches(job, patch, places, row_phase, *block, finish);
    }
    block->row = ((patch.top + places->y) * width) + patch.left + places->x;
    block->row_end = block->row + places->count;
    return finish(job, block);
}

// The taps of a window, as `rows` by `runs` runs of `length` floats from `offset` on.
typedef struct {
    int64_t offset;
    int64_t rows;
    int64_t row_step;
    int64_t runs;
    int64_t run_step;
    int64_t length;
} Taps;

// result = bias + windows times weights, for a tile of places.
struct WindowTile {
    Taps taps;
    const float *weights;
    // From panel to panel, or if the weights are narrow from column to column.
    int64_t weights_stride;
    // Without one, the sum is made of short parts, each from zero. Its rounding error then hardly
    // grows with the number of taps, which matters where a transform magnifies it.
    const float *bias;
    float *result;
    int64_t result_stride;
    // If given, this is added before the clamp. It has the stride of the result.
    const float *residual;
    Clamp clamp;
    // Whether `result` is unlikely to be in the cache.
    bool is_cold;
    // Weights that a later tile needs. They are prefetched, `ahead_step` bytes at every other tap,
    // and TILE_PANELS times as often without a bias: a transform leaves few tiles to do that.
    uintptr_t ahead;
    uintptr_t ahead_step;
};

// Writes whole vectors, and moves `tile->ahead` on.
void convolve_tile(WindowTile *tile, const Places *places, int64_t columns);

// The same for narrow weights. It writes only its columns.
void convolve_narrow_tile(const WindowTile *tile, const Places *places, int64_t columns);

// The `ahead_step` with which `tiles` tiles prefetch as many weights as each of them reads.
INLINE uintptr_t prefetch_step(int64_t tiles) {
    return (uintptr_t)smaller(CACHE_LINE,
                              divide_upwards((int64_t)2 * TILE_PANELS * CACHE_LINE, tiles));
}

// Joins the runs of a row if nothing lies between them.
INLINE Taps joined(Taps taps) {
    if (taps.run_step == taps.length) {
        taps.length *= taps.runs;
        taps.runs = 1;
    }
    return taps;
}
