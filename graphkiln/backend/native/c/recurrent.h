// LSTM and GRU, as generated code sees them.
#pragma once

#include "library.h"

// What a block of PANEL hidden units has besides weights: a bias for each gate, and then either the
// peepholes of an LSTM, or the bias that a GRU adds to its state's product before the reset gate.
#define UNIT_VECTORS 7

// Tensors are laid out as in ONNX. Those from `lengths` on may be null.
//
// Weights have a panel for each gate of each block of units, so that one tile holds all that those
// units need: [direction][block][gate][depth][PANEL]. The gates are in ONNX's order.
typedef struct {
    int64_t steps;
    int64_t batch;
    int64_t inputs;
    int64_t units;
    int64_t directions;
    // The second of two directions always is.
    bool is_reversed;
    bool is_lstm;
    bool has_peepholes;
    bool is_linear_before_reset;
    float clip;
    // Whether a gate takes `clip` for NaN.
    bool clips_nan;
    const float *x;
    const float *input_weights;
    const float *state_weights;
    // [direction][block][UNIT_VECTORS][PANEL]
    const float *vectors;
    const int32_t *lengths;
    const float *initial_hidden;
    const float *initial_cell;
    float *y;
    float *last_hidden;
    float *last_cell;
} Recurrent;

Error run_recurrent(Call *call, const Recurrent *layer);
