"""Each allowed optimiser fuses what it is for, and leaves the look-alikes that it gets wrong."""

import dataclasses

import numpy as np
import onnx
import pytest

from graphkiln.backend.optimisers import ALLOWED
from graphkiln.runtime.optimisers import KNOWN
from tests.backend.optimisers import cases as c
from tests.backend.optimisers.cases import Case, feed_for, optimised, original

STEP = 0.2501
"""That of the quantised cases' outputs."""

FUSED = {
    "SimplifiedLayerNormalization": c.RMS_NORM,
    "LayerNormalization": c.LAYER_NORM,
    "SkipLayerNormalization": c.RESIDUAL,
    "BiasGelu": c.GELU,
    "FastGelu": c.TANH_GELU,
    "QuickGelu": c.SWISH,
    "FusedGemm": c.LINEAR,
    "FusedMatMul": c.SCALED,
    "QLinearConv": c.QUANTISED_CONV,
    "QGemm": c.QUANTISED_GEMM,
    "QLinearMatMul": c.QUANTISED_MATMUL,
    "DynamicQuantizeMatMul": c.DYNAMIC,
}
REMOVED = {
    "Transpose": c.TRANSPOSED,
    "Relu": c.CONVOLUTIONS,
    "Add": c.CONVOLUTIONS,
    "Cast": c.CAST_WEIGHTS,
    "Conv": c.FLOAT_BIAS,
}

TWO_BATCHES = Case(
    "float[N,16,4,4] x, float[N,16,4,4] z",
    "float[16,16,1,1] w; float[16] b",
    "p = Conv(x, w, b)  q = Conv(z, w, b)  y = Add(p, q)",
)
ONE_AND_TWO = {"x": np.ones((1, 16, 4, 4), "f"), "z": np.ones((2, 16, 4, 4), "f")}

# Each has the optimiser that must be off, and perhaps the feed that shows why.
LOOK_ALIKES = {
    "fourth power": ("LayerNormFusionL2", c.LAYER_NORM.but("{2}", "{4}")),
    "power of two": ("LayerNormFusionL2", c.LAYER_NORM.but("Pow(c, two)", "Pow(two, c)")),
    "other axis": ("LayerNormFusionL2", c.LAYER_NORM.but("[-1]>(p)", "[1]>(p)")),
    "mean minus x": ("LayerNormFusionL2", c.LAYER_NORM.but("Sub(x, m)", "Sub(m, x)")),
    "epsilon first": ("SimplifiedLayerNormFusion", c.RMS_NORM.but("(v, eps)", "(eps, v)")),
    "inverse": ("SimplifiedLayerNormFusion", c.RMS_NORM.but("Div(x, r)", "Div(r, x)")),
    "gain of a column": ("SimplifiedLayerNormFusion", c.RMS_NORM.but("[8] g", "[8,1] g")),
    "norm of doubles": ("SimplifiedLayerNormFusion", c.RMS_NORM.but("float", "double")),
    "norm that is rounded": (
        "SimplifiedLayerNormFusion",
        c.RMS_NORM.but("y = Mul(n, g)", "s = Mul(n, g) y = Floor(s)"),
    ),
    "norm of two axes": ("SkipLayerNormFusion", c.RESIDUAL.but("=-1", "=1")),
    "gelu of doubles": ("FastGeluFusion", c.TANH_GELU.but("float", "double")),
    "swish that is rounded": (
        "QuickGeluFusion",
        c.SWISH.but("y = Mul(x, s)", "m = Mul(x, s) y = Round(m)"),
    ),
    "half that is read again": ("FastGeluFusion", c.TANH_GELU.but("Neg(g)", "Sub(g, h)")),
    "vector": ("MatmulTransposeFusion", c.TRANSPOSED.but("[N,8,8] z", "[8] z")),
    "tiny factors": ("MatMulScaleFusion", c.SCALED.but("0.125", "1e-30", "{3}", "{1e-30}")),
    "folded factor": (
        "MatMulScaleFusion",
        c.SCALED.but("a = Mul(x, k)", "j = Exp(k) a = Mul(x, j)"),
    ),
    "scores that are tested": (
        "MatMulScaleFusion",
        c.SCALED.but("y = Div(m, l)", "d = Div(m, l) y = IsInf(d)"),
    ),
    "sum that broadcasts": ("ConvAddActivationFusion", TWO_BATCHES, ONE_AND_TWO),
    "blocks that broadcast": ("NchwcTransformer", TWO_BATCHES, ONE_AND_TWO),
    "bias that broadcasts": (
        "MatMulAddFusion",
        Case("float[N,8] x, float[N,8] z", "float[8,8] w", "m = MatMul(x, w) y = Add(m, z)"),
        {"x": np.ones((1, 8), "f"), "z": np.ones((2, 8), "f")},
    ),
    "pool of a mask": (
        "NchwcTransformer",
        Case("float[N,16,4,4] x", "", "y = MaxPool<kernel_shape=[2,2]>(x)"),
        {"x": np.full((1, 16, 4, 4), -np.inf, "f")},
    ),
    "large constant": (
        "ConstantFolding",
        Case(
            "float[N] x",
            "int64[2] s = {1024, 1024}; float k = {1}",
            "e = Expand(k, s) t = Trilu(e) i = Cast<to=7>(x) y = Gather(t, i)",
        ),
    ),
    "scales of rows": ("QDQSelectorActionTransformer", c.QUANTISED_MATMUL.but("axis=1", "axis=0")),
    "scales of inputs": ("QDQSelectorActionTransformer", c.QUANTISED_CONV.but("0>(qw", "1>(qw")),
    "bias on its own grid": (
        "QDQSelectorActionTransformer",
        c.QUANTISED_CONV.but("0.0002,", "0.002,"),
    ),
    "float weights": (
        "WeightBiasQuantization",
        c.FLOAT_BIAS.but(
            "int8[4,4,1,1] qw", "float[4,4,1,1] w", "w = DequantizeLinear<axis=0>(qw, sw, zw)", ""
        ),
    ),
    "softmax of any length": (
        "QDQSelectorActionTransformer",
        Case(
            "float[N] x",
            "float s = {0.1}; float t = {0.004}; uint8 z = {0}",
            """q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) p = Softmax(d)
            r = QuantizeLinear(p, t, z) y = DequantizeLinear(r, t, z)""",
        ),
        {"x": np.ones(1, "f")},
    ),
    "sum that may be empty": (
        "MatmulTransposeFusion",
        c.TRANSPOSED.but("[N,8,8] x", "[N,K,8] x", "[N,8,8] z", "[N,K,8] z"),
        {"x": np.ones((1, 2, 8), "f"), "z": np.ones((1, 2, 8), "f")},
    ),
    "integer sum that may be empty": (
        "QDQSelectorActionTransformer",
        Case(
            "uint8[N,K] x, uint8[K,33] w",
            "float s = {0.5}; uint8 z = {3}",
            "a = DequantizeLinear(x, s, z) b = DequantizeLinear(w, s, z) y = MatMul(a, b)",
        ),
        {"x": np.ones((8, 0), "u1"), "w": np.ones((0, 33), "u1")},
    ),
    "several zero points": (
        "QDQSelectorActionTransformer",
        c.QUANTISED_CONV.but("{0, 0, 0, 0}", "{0, 1, 0, 2}"),
    ),
    "exact sum that is compared": (
        "QDQSelectorActionTransformer",
        Case(
            "float[N] x",
            "float s = {0.05}; float t = {0.1}; uint8 z = {128}",
            """q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) a = Add(d, d)
            r = QuantizeLinear(a, t, z) y = Greater(r, z)""",
        ),
    ),
    "pool of quotients": (
        "NchwcTransformer",
        Case(
            "float[N,16,4,4] x",
            "float k = {-1}",
            "a = Abs(x) q = Div(k, a) y = MaxPool<kernel_shape=[2,2]>(q)",
        ),
        {"x": np.zeros((1, 16, 4, 4), "f")},
    ),
    "infinity beside spare channels": (
        "NchwcTransformer",
        Case(
            "float[N,1,4,4] x",
            "float[4,1,1,1] w = {1, -2, 3, 4}; float[1,4,1,1] v = {1, 2, 3, 4}",
            "c = Conv(x, w) s = Sigmoid(c) y = Conv(s, v)",
        ),
        {"x": np.full((1, 1, 4, 4), np.inf, "f")},
    ),
    "negative scale": ("QDQPropagationTransformer", c.QUANTISED_POOL.but("0.02", "-0.02")),
    "negative clamp": ("ReluQuantRewrite", c.FLOAT_BIAS.but("{0.25}", "{-0.25}")),
    "other zero point": (
        "DynamicQuantizeMatMulFusion",
        c.DYNAMIC.but("w, zx, zw", "w, z, zw", "int8 zw", "uint8 z = {3}; int8 zw"),
    ),
    "scales of rows, dynamic": (
        "MatMulIntegerToFloatFusion",
        c.DYNAMIC.but("[N,8] x", "[8,8] x", "float sw = {0.01}", "float[8,1] sw"),
    ),
}


def assert_right(session, model, feed=None):
    feed = feed or feed_for(model)
    is_quantised = any(node.op_type == "QuantizeLinear" for node in model.graph.node)
    for got, want in zip(session.run(None, feed), original(model, feed), strict=True):
        np.testing.assert_allclose(got, want, 1e-4, STEP if is_quantised else 1e-4, strict=True)


def test_all_that_are_allowed_are_known():
    assert ALLOWED.keys() <= KNOWN


@pytest.mark.parametrize("operator", FUSED)
def test_a_formula_becomes_its_kernel(operator, tmp_path):
    model = FUSED[operator].model()
    session, operators, _ = optimised(model, tmp_path, operator != "LayerNormalization")
    assert operators[operator] == 1
    assert_right(session, model)


@pytest.mark.parametrize("operator", REMOVED)
def test_a_neighbour_is_fused(operator, tmp_path):
    session, operators, _ = optimised(model := REMOVED[operator].model(), tmp_path)
    assert operator not in operators
    assert_right(session, model)


def in_a_function(model):
    inputs, outputs = (
        [value.name for value in ends] for ends in (model.graph.input, model.graph.output)
    )
    inputs += (tensor.name for tensor in model.graph.initializer)
    body = onnx.helper.make_function(
        "local", "F", inputs, outputs, model.graph.node, model.opset_import
    )
    model.functions.append(body)
    model.opset_import.add(domain="local", version=1)
    del model.graph.node[:], model.graph.value_info[:]
    model.graph.node.append(onnx.helper.make_node("F", inputs, outputs, domain="local"))
    return model


def in_a_branch(model):
    (output,) = model.graph.output
    branch = onnx.helper.make_graph(model.graph.node, "branch", [], [output])
    text = "g () => () { dice = RandomUniform<shape=[1]>() is_set = Cast<to=9>(dice) }"
    choice = onnx.helper.make_node(
        "If", ["is_set"], ["chosen"], then_branch=branch, else_branch=branch
    )
    del model.graph.node[:], model.graph.value_info[:]
    model.graph.node.extend([*onnx.parser.parse_graph(text).node, choice])
    output.name = "chosen"
    return model


@pytest.mark.parametrize(
    "place", [lambda model: model, in_a_function, in_a_branch], ids=["graph", "function", "branch"]
)
@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_left_alone(name, place, tmp_path):
    optimiser, case, *feed = LOOK_ALIKES[name]
    for_any_cpu = optimiser != "LayerNormFusionL2"  # For that it is never allowed.
    session, _, spec = optimised(model := place(case.model()), tmp_path, for_any_cpu)
    assert optimiser in spec.disabled_optimizers
    assert optimiser not in spec.vnni_optimizers
    assert_right(session, model, *feed)


def test_axes_of_one_input_are_proven_equal(tmp_path):
    case = dataclasses.replace(TWO_BATCHES, body=TWO_BATCHES.body.replace("Conv(z", "Conv(x"))
    _, operators, _ = optimised(case.model(), tmp_path)
    assert "Add" not in operators


def test_a_sum_that_is_only_empty_with_its_result_gets_an_integer_kernel(tmp_path):
    body = "a = DequantizeLinear(x, s, z) t = Transpose(a) y = MatMul(t, a) "
    body = body.replace("y =", "p =") + "q = QuantizeLinear(p, s, z) d = DequantizeLinear(q, s, z)"
    case = Case("uint8[8,N] x", "float s = {0.5}; uint8 z = {3}", f"{body} y = MatMul(a, d)")
    _, operators, spec = optimised(case.model(), tmp_path)
    assert "MatMul" not in operators or "QDQSelectorActionTransformer" in spec.vnni_optimizers


def test_float_activations_are_not_rounded_for_quantised_weights(tmp_path):
    constants = "int8[64,32] q; float s = {0.01}; int8 z = {0}"
    case = Case(
        "float[N,64] x", constants, "w = DequantizeLinear(q, s, z) y = MatMul(x, w)", opset=21
    )
    session, _, _ = optimised(model := case.model(), tmp_path)
    assert_right(session, model)
