// Sends a Linear to the kernel for its format.
#include "quantised.h"
#include "reduced_words.h"

static Error run_with_narrow_weights(Call *call, const Linear *linear, const Format *format) {
    return run_nbits(call, &(Nbits){.frame = linear->frame,
                                    .rows = linear->rows,
                                    .depth = linear->depth,
                                    .columns = linear->columns,
                                    .is_in_place = linear->is_in_place,
                                    .left = linear->left,
                                    .prologue = linear->prologue,
                                    .bits = 8,
                                    .block_depth = format->part,
                                    .weights = list_of(format, format->weights),
                                    .scales = list_of(format, format->scales),
                                    .zeros = list_of(format, format->zeros),
                                    .epilogue = linear->epilogue,
                                    .prefetch_epilogue = linear->prefetch_epilogue});
}

Error run_reducedlinear(Call *call, const ReducedLinear *linear) {
    const Format *const format = linear->format;
    if (format->scheme == INT4) {
        return run_with_nibbles(call, linear, format);
    }
    if (format->scheme == INT8_WEIGHTS) {
        return run_with_narrow_weights(call, linear, format);
    }
    Linear own = *linear;
    Reduction reduction;
    own.weights = list_of(format, format->weights);
    if (format->scheme == FLOAT32) {
        own.storage = format->part;
    } else {
        reduction = reduction_of(format, linear->depth);
        own.reduction = &reduction;
    }
    return run_linear(call, &own);
}
