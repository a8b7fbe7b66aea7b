"""The page's example: a small mobile image network with random weights, as exporters spell one."""

import itertools

import numpy as np
import onnx

_WIDTHS = (3, 16, 32, 64, 96)

# A convolution, its normalisation, hard swish in four operators, and a learnt scale and shift.
_BLOCK = """
    conv{i} = Conv <group = {groups}, strides = [{stride}, {stride}], pads = [{p}, {p}, {p}, {p}]>
        (x{i}, weight{i})
    norm{i} = BatchNormalization (conv{i}, gain{i}, shift{i}, mean{i}, variance{i})
    raised{i} = Add (norm{i}, three)
    clipped{i} = Clip (raised{i}, zero, six)
    gated{i} = Mul (norm{i}, clipped{i})
    swish{i} = Div (gated{i}, six)
    scaled{i} = Mul (swish{i}, scale{i})
    x{next} = Add (scaled{i}, offset{i})
"""
_MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
example (float[batch, 3, 224, 224] image) => (float[batch, 10] scores)
<float zero = {{0}}, float three = {{3}}, float six = {{6}}, int64[1] first = {{0}},
 int64[1] rest = {{-1}}>
{{
    x0 = Identity (image)
    {blocks}
    pooled = GlobalAveragePool (x{count})
    dropped = Dropout (pooled)
    shape = Shape (dropped)
    rows = Gather (shape, first)
    flat_shape = Concat <axis = 0> (rows, rest)
    flat = Reshape (dropped, flat_shape)
    transposed = Transpose (classes)
    product = MatMul (flat, transposed)
    logits = Add (product, bias)
    scores = Softmax (logits)
}}
"""


def build() -> bytes:
    """The same bytes every time, so that trying it again is a cache hit."""
    rng = np.random.default_rng(0)
    # Channels in and out, the kernel's size, and groups.
    layers = [(_WIDTHS[0], _WIDTHS[1], 3, 1)]
    for narrow, wide in itertools.pairwise(_WIDTHS[1:]):
        layers += [(narrow, narrow, 3, narrow), (narrow, wide, 1, 1)]
    weights = {"classes": rng.normal(0, 0.1, (10, _WIDTHS[-1])), "bias": rng.normal(0, 0.1, 10)}
    blocks = ""
    for i, (channels, made, size, groups) in enumerate(layers):
        blocks += _BLOCK.format(i=i, next=i + 1, groups=groups, stride=1 + size // 2, p=size // 2)
        spread = (channels // groups * size * size) ** -0.5
        weights[f"weight{i}"] = rng.normal(0, spread, (made, channels // groups, size, size))
        for name, count in {"gain": made, "variance": made, "scale": 1}.items():
            weights[f"{name}{i}"] = rng.uniform(1, 2, count)
        for name, count in {"shift": made, "mean": made, "offset": 1}.items():
            weights[f"{name}{i}"] = rng.normal(0, 0.1, count)
    model = onnx.parser.parse_model(_MODEL.format(blocks=blocks, count=len(layers)))
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array.astype(np.float32), name)
        for name, array in weights.items()
    )
    return model.SerializeToString()
