"""Small networks from ONNX Runtime's quantiser, through the whole compiler."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic, quantize_static

import graphkiln
from tests.backend.native.libraries import host_isa
from tests.graphs import normal, parse

NETWORK = """net (float[n,3,20,20] x) => (float[n,40,5,5] y) <float low = {0}, float high = {6}> {
    a = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, stem, bias)  b = Relu (a)
    c = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (b)
    d = Conv <pads = [1, 1, 1, 1]> (c, dense, bias)  e = Add (d, c)  f = Relu (e)
    g = Conv <pads = [1, 1, 1, 1], group = 24> (f, depthwise)  h = Clip (g, low, high)
    i = GlobalAveragePool (h)  j = Sigmoid (i)  k = Mul (h, j)  y = Conv (k, pointwise) }"""
SHAPES = {"stem": (24, 3, 3, 3), "bias": (24,), "dense": (24, 24, 3, 3)}
SHAPES |= {"depthwise": (24, 1, 3, 3), "pointwise": (40, 24, 1, 1)}
UNSIGNED = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
STATIC = {
    "QDQ": {"per_channel": True},
    "operators": {"quant_format": QuantFormat.QOperator, **UNSIGNED},
}


@pytest.mark.parametrize("kind", [*STATIC, "dynamic"])
def test_each_convolution_is_native_and_the_session_is_verified(tmp_path, kind):
    host_isa()
    weights = {
        name: normal(*shape, seed=seed) / np.float32(np.prod(shape[1:]) ** 0.5)
        for seed, (name, shape) in enumerate(SHAPES.items())
    }
    floats, model = tmp_path / "floats.onnx", tmp_path / "model.onnx"
    onnx.save(parse(NETWORK, 17, 8, **weights), floats)
    feeds = [{"x": normal(2, 3, 20, 20, seed=seed)} for seed in range(2)]
    if kind in STATIC:
        pending = iter(feeds)
        reader = SimpleNamespace(get_next=lambda: next(pending, None))
        quantize_static(floats, model, reader, **STATIC[kind])
    else:
        quantize_dynamic(floats, model, weight_type=QuantType.QUInt8)
    report = graphkiln.compile(model, tmp_path / "out", samples=feeds, measure=False)
    assert (report.summary.verdict, report.warnings) == ("verified", [])
    kernels = report.native.kernels
    assert sum(each.nodes for each in kernels if each.name.startswith("IntegerConv")) == 4
