// Convolutions, pooling and the statistics of images, as generated code sees them.
//
// An image is a matrix of pixels by channels, with its pixels row after row. One that has a single
// spatial axis has a height of 1.
#pragma once

#include "library.h"
#include "resampling.h"

// How a window moves along one axis, from an input of `size` to `results`. `before` is the
// padding at the start, or for a transposed convolution what is cropped there.
typedef struct {
    int64_t size;
    int64_t results;
    int64_t taps;
    int64_t stride;
    int64_t dilation;
    int64_t before;
} Axis;

// What is made of a window within each channel.
typedef enum { NO_FILTER, WEIGHTED_SUM, GREATEST, MEAN, MEAN_WITH_PADDING } Combination;

// An activation that the library applies by itself, while the results are in registers.
typedef struct {
    bool has_least;
    bool has_most;
    float least;
    float most;
} Clamp;

// A depthwise convolution or a pooling. Its weights are [channel / PANEL][tap][PANEL].
typedef struct {
    Combination combination;
    const float *weights;
    const float *bias;
    // Changes its tile in place on the way to a pointwise convolution. It may be null.
    BlockFunction epilogue;
    // Comes before that, and only in a depthwise convolution.
    Clamp clamp;
} Filter;

// Winograd's method along one axis: `outputs` results from the products at `points` points. With
// one point, the axis is convolved directly. `winograd.c` has the sizes that exist.
typedef struct {
    int64_t outputs;
    int64_t points;
} Transform;

// A convolution, a filter, or a filter and then a pointwise convolution.
//
// `weights` are [group][column / PANEL][tap][channel][PANEL], or [column][tap][channel] if
// `is_narrow`. A transposed convolution has its taps phase by phase, and backwards. A bias has room
// for a whole panel after any of its elements.
typedef struct {
    const void *frame;
    int64_t images;
    int64_t channels;
    int64_t columns;
    int64_t groups;
    Axis height;
    Axis width;
    bool is_transposed;
    // The input is at `stored`, or else `input` computes it.
    const float *stored;
    Operand input;
    // Whether the input has its channels first, at `planes` or else from a transposed `input`. The
    // weights then have [channel][tap]. It spares an image of few channels the reordering.
    bool is_planar;
    const float *planes;
    Filter filter;
    const float *weights;
    const float *bias;
    bool is_narrow;
    // The weights at Winograd's points, if any: [column / 64][point][panel][tap][channel][PANEL].
    const float *transformed;
    Transform down;
    Transform across;
    // The result goes through `epilogue`, whose blocks start at a whole panel, or else to `output`.
    // If both are given, the epilogue adds any `residual`, which is laid out as the output is,
    // applies `clamp` and stores, and a method may do without it. A filter has no residual.
    BlockFunction epilogue;
    BlockFunction prefetch_epilogue;
    float *output;
    const float *residual;
    Clamp clamp;
    // Whether each block of a prologue or an epilogue must lie within one row of the image.
    bool is_by_rows;
    // The percentage of the second-level cache that a task's input may fill.
    int64_t cache_share;
    // In reduced precision, which takes one group and weights that are neither narrow nor planar.
    const void *format;
    const void *transformed_format;
    const Reduction *reduction;
    const Reduction *transformed_reduction;
} Convolution;

Error run_convolution(Call *call, const Convolution *convolution);

// The mean of each channel over the pixels of each image.
typedef struct {
    const float *x;
    float *y;
    int64_t images;
    int64_t pixels;
    int64_t channels;
} Means;

Error run_means(Call *call, const Means *means);

// Gives `epilogue` the input with mean 0 and variance 1 in each image and group of channels.
typedef struct {
    const void *frame;
    const float *x;
    int64_t images;
    int64_t pixels;
    // No block crosses a multiple of this many pixels.
    int64_t row;
    int64_t channels;
    int64_t groups;
    float epsilon;
    BlockFunction epilogue;
} GroupNorm;

Error run_groupnorm(Call *call, const GroupNorm *norm);
