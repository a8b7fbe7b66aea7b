// Layers in reduced precision, as generated code sees them.
//
// Each is its float32 kernel with a `format`, which says what scheme the weights are packed in. So
// one compiled kernel serves every scheme, and a search can try them without the C compiler.
#pragma once

#include "convolution.h"

// As in `reduced/schemes.py`.
typedef enum { ABSENT, FLOAT32, INT16, BFLOAT16, INT8, INT8_WEIGHTS, INT4 } Scheme;

// The start of a layer's packed weights. The other members are where each list begins, in 32-bit
// words from here, or 0 if there is none.
typedef struct {
    int32_t scheme;
    // How many channels share a scale. Where there are more channels, it is a multiple of PANEL.
    // In FLOAT32 it is a Linear's `storage`.
    int32_t part;
    // The greatest magnitude of a weight in INT8.
    int32_t largest;
    int32_t weights;
    // Those of an Nbits.
    int32_t scales;
    int32_t zeros;
} Format;

typedef Linear ReducedLinear;
typedef Convolution ReducedConvolution;
typedef Attention ReducedAttention;

Error run_reducedlinear(Call *call, const ReducedLinear *linear);
Error run_reducedconvolution(Call *call, const ReducedConvolution *convolution);
Error run_reducedattention(Call *call, const ReducedAttention *attention);
