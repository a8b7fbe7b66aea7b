// What the integer matmul is built from.
//
// A quad is four bytes that follow one another along the depth. One 32-bit lane holds a quad of a
// column of the weights, and is multiplied with a quad of a row of the left operand.
#pragma once

#include "quantised.h"
#include "tile.h"

#define BAND_ROWS 6
#define QUAD 4
#define PANEL_QUAD_BYTES (PANEL * QUAD)
// A tile takes this many quads at a time.
#define UNROLLED_QUADS 4

// sums += left times a strip of the weights.
typedef struct {
    const uint8_t *left;
    int64_t left_stride;
    const uint8_t *right;
    int64_t quads;
    // So many of those, at the end, are padding that need not be multiplied: 0 or UNROLLED_QUADS.
    int64_t spare_quads;
    // The registers are added to `sums` after each run of quads, and begin the next at `starts`:
    // [run][BAND_ROWS].
    int64_t run_quads;
    const int32_t *starts;
    // [BAND_ROWS][STRIP_COLUMNS], on a cache line.
    int32_t *sums;
    int64_t columns;
    // Memory that a later tile needs. It is prefetched, `ahead_step` bytes for each quad.
    uintptr_t ahead;
    uintptr_t ahead_step;
} IntegerTile;

typedef void (*IntegerTileFunction)(const IntegerTile *tile);

// A way to multiply quads, with a function for each number of rows.
typedef const IntegerTileFunction *Method;

// The CPU's own dot product of quads, or null if it has none that is exact for all weights.
Method dot_product_method(void);

#ifdef __x86_64__
// x86 multiplies the unsigned weights with signed activations, and Arm with unsigned ones.
#define LEFT_CENTRE 128

// For weights of at most 128.
extern const IntegerTileFunction NARROW_METHOD[];
// For a left operand of 16-bit integers, in which each quad has the order 0, 2, 1, 3.
extern const IntegerTileFunction WIDENED_METHOD[];
// For a left operand that `choose_method` has clamped.
extern const IntegerTileFunction RUNS_METHOD[];
#else
#define LEFT_CENTRE 0
#endif

// What a tile leaves out of an activation.
typedef struct {
    int32_t place;
    int32_t excess;
} Outlier;

// A row of activations `a`. Its tile multiplies `a - centre`, but for the outliers.
typedef struct {
    int32_t centre;
    // The sum of `a - centre`.
    int32_t total;
    // What the tile leaves out of every column's sum.
    int32_t constant;
    // Its outliers are those of the band up to here that no earlier row has.
    int32_t outlier_end;
} Row;

// Up to BAND_ROWS rows of the left operand, ready for any strip of the weights.
typedef struct {
    Method method;
    int64_t height;
    Row rows[BAND_ROWS];
    uint8_t *left;
    int64_t left_stride;
    int64_t run_quads;
    int32_t *starts;
    Outlier *outliers;
} Band;

// With more outliers than one in this many activations, runs would gain nothing.
#define OUTLIER_SHARE 24

INLINE int64_t padded_depth(int64_t depth) {
    return divide_upwards(depth, DEPTH_STEP) * DEPTH_STEP;
}

// Chooses the method of a band on an x86 without a dot product, and rewrites the band for it. Each
// row comes as `a - LEFT_CENTRE`, in the first half of its stride.
void choose_method(Band *band, int64_t depth, const WeightBounds *bounds);

// The same, for a band that meets too few weights to repay the planning of runs.
void choose_plain_method(Band *band, int64_t depth, const WeightBounds *bounds);
