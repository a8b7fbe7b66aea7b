// Gives a Convolution the weights of its formats.
#include "reduced_words.h"

// Null for weights in float32, or for none.
static const Reduction *open_format(const Format *format, int64_t channels, Reduction *room,
                                    const float **weights) {
    *weights = format ? list_of(format, format->weights) : NULL;
    if (!*weights || format->scheme == FLOAT32) {
        return NULL;
    }
    *room = reduction_of(format, channels);
    return room;
}

Error run_reducedconvolution(Call *call, const ReducedConvolution *convolution) {
    Convolution own = *convolution;
    Reduction direct;
    Reduction transformed;
    own.reduction = open_format(own.format, own.channels, &direct, &own.weights);
    own.transformed_reduction =
        open_format(own.transformed_format, own.channels, &transformed, &own.transformed);
    return run_convolution(call, &own);
}
