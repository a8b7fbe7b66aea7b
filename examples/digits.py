"""A small digit classifier, written as carelessly as exporters write, so that each pass has work.

    python examples/digits.py digits.onnx

Its weights are random: it shows what compiling does, and recognises no digits.
"""

import sys

import numpy as np
import onnx

GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
digits (float[batch, 1, 28, 28] image) => (float[batch, 10] log_probs)
<int64[1] first = {0}, int64[1] channels = {8}, int64[1] pixels = {196}, float half = {0.5}>
{
    # Conv and BatchNormalization fuse.
    convolved = Conv <pads = [1, 1, 1, 1]> (image, conv_weight, conv_bias)
    normalised = BatchNormalization (convolved, gain, shift, mean, variance)

    # The second Relu is a common subexpression.
    active = Relu (normalised)
    active_again = Relu (normalised)
    doubled = Add (active, active_again)
    averaged = Mul (doubled, half)
    pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (averaged)

    # Dropout and Identity are no-ops, and nothing reads the Sigmoid.
    dropped = Dropout (pooled)
    copied = Identity (dropped)
    unused = Sigmoid (copied)

    # The shape arithmetic and the Transpose of a weight fold; the batch stays dynamic.
    shape = Shape (copied)
    rows = Gather (shape, first)
    columns = Mul (channels, pixels)
    flat_shape = Concat <axis = 0> (rows, columns)
    flat = Reshape (copied, flat_shape)
    transposed = Transpose (linear_weight)

    # MatMul and Add fuse.
    product = MatMul (flat, transposed)
    logits = Add (product, linear_bias)
    log_probs = LogSoftmax <axis = 1> (logits)
}
"""


def build() -> onnx.ModelProto:
    """Make the model, with the same weights every time."""
    rng = np.random.default_rng(0)
    weights = {
        "conv_weight": rng.normal(0, 0.3, (8, 1, 3, 3)),
        "conv_bias": rng.normal(0, 0.1, 8),
        "gain": rng.uniform(0.5, 1.5, 8),
        "shift": rng.normal(0, 0.1, 8),
        "mean": rng.normal(0, 0.1, 8),
        "variance": rng.uniform(0.5, 1.5, 8),
        "linear_weight": rng.normal(0, 0.03, (10, 8 * 196)),
        "linear_bias": rng.normal(0, 0.1, 10),
    }
    model = onnx.parser.parse_model(GRAPH)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array.astype(np.float32), name)
        for name, array in weights.items()
    )
    return model


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    onnx.save(build(), sys.argv[1])
