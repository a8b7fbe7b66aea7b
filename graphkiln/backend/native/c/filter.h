// Depthwise convolution and pooling of a patch.
#pragma once

#include "patches.h"

// Leaves the results in `filtered`, whose pixels are whole panels apart. If that is null, they are
// the results of the whole convolution, and are handed over.
Error filter_patch(const Job *job, Patch patch, Range channels, float *filtered);

#define STRETCH 8

// Up to STRETCH places in one row. Of the pixels that their windows span, those from `first` to
// `end` in `rows` rows are in the image. `band` and `weights` start at the first of these rows.
typedef struct {
    Band band;
    int64_t rows;
    int64_t first;
    int64_t end;
    int64_t count;
    int64_t channels;
    const float *weights;
    int64_t panel_stride;
    const float *bias;
    Clamp clamp;
    float *result;
    int64_t result_stride;
} Stretch;

typedef void (*StretchFunction)(const Stretch *stretch);

// Null if there is none for this filter.
StretchFunction stretch_function(const Job *job);
