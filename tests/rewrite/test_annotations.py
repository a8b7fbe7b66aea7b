"""What a model says of its nodes and tensors outlasts the rules."""

import numpy as np
import onnx
import pytest

from tests.conformance.judge import assert_settled, compiled
from tests.graphs import normal, parse, run

NETWORK = """g (float[B,3,8,8] x) => (float[B,2,8,8] y) {
    [conv] c = Conv(x, w) [norm] n = BatchNormalization(c, g, b, b, g)
    [act] r = Relu(n) [out] y = Identity(r) }"""
CONSTANTS = {"w": normal(2, 3, 1, 1), "g": np.float32([1.5, 0.5]), "b": normal(2)}
PARAMETERS = {"scale": np.float32([0.1]), "same": np.float32([0.1]), "zero": np.uint8([3])}


def described(text, **constants):
    model = parse(text, **constants)
    for node in model.graph.node:
        node.doc_string = f"about {node.name}"
        node.metadata_props.add(key="namespace", value=f"net/{node.name}")
    return model


def descriptions(model):
    return [(n.name, n.doc_string, n.metadata_props[0].value) for n in model.graph.node]


def annotations(model):
    return {
        entry.tensor_name: [each.value for each in entry.quant_parameter_tensor_names]
        for entry in model.graph.quantization_annotation
    }


def annotate(model, tensor, scale):
    entry = model.graph.quantization_annotation.add(tensor_name=tensor)
    entry.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value=scale)
    entry.quant_parameter_tensor_names.add(key="ZERO_POINT_TENSOR", value="zero")


@pytest.mark.parametrize(
    ("text", "constants", "names"),
    [
        (NETWORK, CONSTANTS, ["conv", "act"]),
        (
            "g (float[B,2] x) => (float[B,2] y) { [dense] m = MatMul(x, w) [add] y = Add(m, b) }",
            {"w": normal(2, 2), "b": normal(2)},
            ["dense"],
        ),
        (
            """g (float[B] x) => (float[B] y) {
                [soft] s = Softplus(x) [tanh] t = Tanh(s) [mish] y = Mul(x, t) }""",
            {},
            ["mish"],
        ),
    ],
)
def test_a_node_that_absorbs_others_keeps_its_description(text, constants, names):
    result, _ = compiled(described(text, **constants))
    assert descriptions(result) == [(name, f"about {name}", f"net/{name}") for name in names]


def test_quantisation_annotations_keep_their_parameters():
    model = parse(NETWORK, **CONSTANTS, **PARAMETERS)
    for tensor, scale in {"x": "scale", "c": "scale", "n": "same", "y": "scale"}.items():
        annotate(model, tensor, scale)
    result, _ = compiled(model)
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in result.graph.initializer}
    assert set(annotations(result)) == {"x", "n", "y"}
    for scale, zero in annotations(result).values():
        assert (stored[scale], stored[zero]) == (np.float32(0.1), 3)
    assert_settled(result)


def test_a_parameter_that_is_computed_is_kept_too():
    text = "g (float[B] x) => (float[B] y) { s = Abs(scale) t = Identity(s) y = Neg(x) }"
    model = parse(text, **PARAMETERS)
    annotate(model, "y", "t")
    result, _ = compiled(model)
    assert set(annotations(result)["y"]) == {each.name for each in result.graph.initializer}


def test_a_replaced_tensor_keeps_its_description():
    model = parse(NETWORK, **CONSTANTS)
    info = onnx.helper.make_tensor_value_info("n", onnx.TensorProto.FLOAT, [None] * 4, "normalised")
    info.type.tensor_type.shape.dim[1].denotation = "DATA_CHANNEL"
    info.type.denotation = "IMAGE"
    info.metadata_props.add(key="unit", value="lux")
    model.graph.value_info.append(info)
    (kept,) = compiled(model)[0].graph.value_info
    assert (kept.name, kept.doc_string, kept.type.denotation) == ("n", "normalised", "IMAGE")
    assert kept.metadata_props == info.metadata_props
    assert kept.type.tensor_type.shape.dim[1].denotation == "DATA_CHANNEL"


def test_axes_of_one_name_are_not_declared_equal():
    text = """g (float[n,2] x, float[n,2] z, float[m] w) => (float[n,2] y, float[m] u) {
        a = Neg(x) b = Abs(z) s = Add(a, b) y = Exp(s) c = Neg(w) u = Exp(c) }"""
    result, _ = compiled(parse(text))
    names = {v.name: v.type.tensor_type.shape.dim[0].dim_param for v in result.graph.value_info}
    assert len({"n", names["a"], names["b"], names["s"]}) == 4
    assert names["c"] == "m"
    feed = {"x": normal(1, 2), "z": normal(3, 2), "w": normal(2)}
    np.testing.assert_equal(run(result, feed), run(parse(text), feed))


def test_a_size_that_is_declared_as_zero_is_not_folded():
    result, _ = compiled(parse("g (float[0,3] x) => (int64[2] y) { y = Shape(x) }"))
    assert [node.op_type for node in result.graph.node] == ["Shape"]
