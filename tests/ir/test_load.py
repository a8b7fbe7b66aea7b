import os

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import graphkiln
from graphkiln import GraphkilnError
from graphkiln.ir.load import load
from graphkiln.ir.save import save
from graphkiln.ir.tensors import MappedTensor
from tests.graphs import normal, parse, run, write

LINEAR = "g (float[N,64] x) => (float[N,64] y) { y = MatMul (x, w) }"


def refusal(path):
    with pytest.raises(GraphkilnError) as caught:
        load(path, path.parent)
    assert caught.value.code == "invalid_model"
    assert "\n" not in caught.value.message
    return caught.value.message


def round_trip(path, **settings):
    out = path.with_name("out.onnx")
    save(load(path, path.parent).model, out, **settings)
    return out


def test_large_weights_stay_in_the_model_file(tmp_path):
    weights = normal(64, 64)
    path = write(tmp_path / "m.onnx", LINEAR, w=weights)
    tensor = load(path, tmp_path).model.graph.initializers["w"].const_value
    assert isinstance(tensor, MappedTensor)
    assert tensor.span.path == path
    np.testing.assert_array_equal(tensor.numpy(), weights)


def test_reading_many_weights_leaves_no_file_open(tmp_path):
    weights = {f"w{i}": normal(32, 32, seed=i) for i in range(300)}
    path = write(tmp_path / "m.onnx", "g (float[1] x) => (float[1] y) { y = Neg (x) }", **weights)
    values = load(path, tmp_path).model.graph.initializers.values()
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    assert all(v.const_value.numpy().sum() == weights[v.name].sum() for v in values)
    assert len(os.listdir("/dev/fd")) <= before  # noqa: PTH208


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize(
    "dtype", ["FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16", "INT64", "INT8", "UINT16", "BOOL", "INT4"]
)
def test_every_encoding_of_a_weight_survives(tmp_path, dtype, raw, external):
    code = getattr(onnx.TensorProto, dtype)
    array = (np.arange(3 * 1001).reshape(3, 1001) % 7).astype(helper.tensor_dtype_to_np_dtype(code))
    model = parse("g (float[1] x) => (float[1] y) { y = Neg (x) }")
    tensor = numpy_helper.from_array(array, "w")
    model.graph.initializer.append(
        tensor if raw else helper.make_tensor("w", code, (3, 1001), array)
    )
    onnx.save(model, tmp_path / "m.onnx")
    mapped = load(tmp_path / "m.onnx", tmp_path).model.graph.initializers["w"].const_value
    assert mapped.numpy().tobytes() == array.tobytes()
    (saved,) = onnx.load(round_trip(tmp_path / "m.onnx", external=external)).graph.initializer
    assert numpy_helper.to_array(saved).tobytes() == array.tobytes()
    assert (tmp_path / "out.onnx.data").exists() == external


@pytest.mark.parametrize("external", [False, True])
def test_weights_in_subgraphs_and_functions_survive(tmp_path, external):
    model = parse("""
        <ir_version: 10, opset_import: ["" : 18, "f" : 1]>
        g (float[2,64] x, bool c) => (float[2,64] y) {
            t = f.Dense (x)
            y = If (c) <then_branch = a () => (float[2,64] p) { p = MatMul (t, inner) },
                        else_branch = b () => (float[2,64] q) { q = Neg (t) }>
        }
        <domain: "f", opset_import: ["" : 18]>
        Dense (v) => (r) { k = Constant <value = float[1] {0}> () r = MatMul (v, k) }""")
    model.functions[0].node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(normal(64, 64)))
    inner = numpy_helper.from_array(normal(64, 64, seed=1), "inner")
    model.graph.node[1].attribute[0].g.initializer.append(inner)
    onnx.save(model, tmp_path / "m.onnx")
    out = round_trip(tmp_path / "m.onnx", external=external)
    onnx.checker.check_model(out, full_check=True)
    feed = {"x": normal(2, 64), "c": np.array(True)}
    np.testing.assert_array_equal(run(out, feed), run(model, feed))


@pytest.mark.parametrize("as_initializer", [False, True])
def test_sparse_tensors_stay_sparse(tmp_path, as_initializer):
    values = numpy_helper.from_array(np.float32([5, 7]), "k")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64([1, 3])), [4])
    model = parse("g (float[4] x) => (float[4] y) { y = Add (x, k) }")
    if as_initializer:
        model.graph.sparse_initializer.append(sparse)
    else:
        model.graph.node.insert(0, helper.make_node("Constant", [], ["k"], sparse_value=sparse))
    onnx.save(model, tmp_path / "m.onnx")
    saved = onnx.load(round_trip(tmp_path / "m.onnx"))
    assert saved.graph.sparse_initializer == model.graph.sparse_initializer
    assert [list(n.attribute) for n in saved.graph.node] == [
        list(n.attribute) for n in model.graph.node
    ]
    assert run(saved, {"x": np.zeros(4, np.float32)})[0].tolist() == [0, 5, 0, 7]


def test_a_subgraph_may_return_an_outer_value(tmp_path):
    text = """g (float[2] x, bool c) => (float[2] y) {
        y = If (c) <then_branch = a () => (float[2] x) {},
                    else_branch = b () => (float[2] q) { q = Neg (x) }> }"""
    out = round_trip(write(tmp_path / "m.onnx", text))
    assert run(out, {"x": np.float32([1, 2]), "c": np.array(True)})[0].tolist() == [1, 2]


def test_metadata_survives(tmp_path):
    model = parse(LINEAR, w=normal(64, 64))
    model.producer_name, model.doc_string, model.model_version = "exporter", "about", 3
    model.graph.doc_string, model.graph.output[0].doc_string = "graph", "logits"
    helper.set_model_props(model, {"labels": "cat,dog"})
    onnx.save(model, tmp_path / "m.onnx")
    model.graph.node[0].ClearField("domain")  # An empty one is not written.
    assert onnx.load(round_trip(tmp_path / "m.onnx")) == model


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"hello, world\n", "not an ONNX model"),
        (b"PK\x03\x04" + bytes(100), "not an ONNX model"),
        (b'{"model": 1}', "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (b"\x08\x08", "has no graph"),
    ],
)
def test_a_file_that_is_no_model_is_named_as_such(tmp_path, content, cause):
    (tmp_path / "m.onnx").write_bytes(content)
    assert cause in refusal(tmp_path / "m.onnx")


def test_a_missing_file_or_a_folder_is_refused(tmp_path):
    assert "No such file" in refusal(tmp_path / "absent.onnx")
    assert "Is a directory" in refusal(tmp_path)


def test_a_model_cut_anywhere_is_truncated(tmp_path):
    whole = parse(LINEAR, w=normal(64, 64)).SerializeToString()
    for length in (*range(1, 80), *range(80, len(whole), 997), *range(len(whole) - 30, len(whole))):
        (tmp_path / "m.onnx").write_bytes(whole[:length])
        assert "truncated" in refusal(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("a = Add (x, y) y = Neg (a)", "has a cycle"),
        ("y = Add (x, y)", "has a cycle"),
        ("y = Add (x, ghost)", "'ghost', which nothing produces"),
        ("a = Neg (x)", "nothing produces output 'y'"),
        ("y = Neg (x) y = Abs (x)", "'y' is produced twice"),
        ("y = Add (x)", "has 1 inputs, but takes at least 2"),
        ("y = Cast (x)", "lacks attribute 'to'"),
        ("y = Softmax <axis = 1.5> (x)", "must be INT"),
        (
            """c = IsNaN (x)
            y = If (c) <then_branch = a () => (float[1] p) { p = Neg (y) },
                        else_branch = b () => (float[1] q) { q = Neg (x) }>""",
            "has a cycle",
        ),
    ],
)
def test_a_broken_graph_is_refused(tmp_path, body, cause):
    path = write(tmp_path / "m.onnx", f"g (float[1] x) => (float[1] y) {{ {body} }}")
    assert cause in refusal(path)


def test_a_function_that_calls_itself_is_refused(tmp_path):
    text = """<ir_version: 10, opset_import: ["" : 18, "f" : 1]>
        g (float[1] x) => (float[1] y) { y = f.Again (x) }
        <domain: "f", opset_import: ["f" : 1]> Again (v) => (r) { r = f.Again (v) }"""
    assert "'Again' calls itself" in refusal(write(tmp_path / "m.onnx", text))


@pytest.mark.parametrize("size", [4, 64])
def test_a_tensor_with_too_little_data_is_refused(tmp_path, size):
    model = parse(LINEAR, w=normal(size, size))
    model.graph.initializer[0].dims[0] = 10**12
    onnx.save(model, tmp_path / "m.onnx")
    assert "tensor 'w' does not fit" in refusal(tmp_path / "m.onnx")


@pytest.mark.parametrize("node", ["f.Halves", "Split"])
def test_an_omitted_last_output_still_counts(tmp_path, node):
    text = f"""<ir_version: 10, opset_import: ["" : 13, "f" : 1]>
        g (float[4] x) => (float[2] y) {{ y, "" = {node}(x) }}
        <domain: "f", opset_import: ["" : 13]> Halves (a) => (o, p) {{ o, p = Split(a) }}"""
    graphkiln.compile(write(tmp_path / "m.onnx", text), tmp_path / "o.onnx", verify=False)
    assert run(tmp_path / "o.onnx", {"x": np.float32([1, 2, 3, 4])})[0].tolist() == [1, 2]
