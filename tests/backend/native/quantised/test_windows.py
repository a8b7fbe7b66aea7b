"""The kernels of quantised convolutions in ONNX Runtime, against the nodes that they stand for."""

import numpy as np
import onnx
import pytest

from graphkiln.backend.native.quantised import regions
from graphkiln.runtime import host
from tests.backend.native.libraries import Batch, assert_same_bits, graph
from tests.backend.native.quantised.cases import S8, U8, integers, scales
from tests.backend.native.quantised.window_cases import WINDOWS, conv, on_grid, weights
from tests.graphs import run

# Each product is as large as it can be. The first is the deepest whose sums floats still hold.
EXTREMES = {"floats": (1, 258), "just beyond floats": (1, 259), "bytes": (16, 2**15)}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    batch = Batch(tmp_path_factory.mktemp("windows"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(regions, "outrun", lambda *_: set())
        made = {name: batch.add(case.model) for name, case in WINDOWS.items()}
    for name, shape in EXTREMES.items():
        w = np.full((*shape, 1), 255, U8)
        made[name] = batch.add(graph("uint8[n,c,w] x", "y = ConvInteger(x, w)", w=w))
    return made


@pytest.mark.parametrize("name", WINDOWS)
def test_a_kernel_gives_the_bits_of_its_nodes_on_any_number_of_threads(made, name):
    case, sessions = WINDOWS[name], [made[name].session(), made[name].joined_session(3)]
    assert made[name].forms == case.forms, made[name].reasons
    for feed in case.feeds:
        if len(feed["x"]):
            wanted = run(case.model, feed)
        else:  # Some of ONNX Runtime's kernels refuse an empty batch.
            one = np.zeros((1, *feed["x"].shape[1:]), feed["x"].dtype)
            wanted = [each[:0] for each in run(case.model, {"x": one})]
        for session in sessions:
            for want, have in zip(wanted, session.run(None, feed), strict=True):
                assert_same_bits(want, have, str(feed["x"].shape))


@pytest.mark.parametrize("name", EXTREMES)
def test_sums_are_exact_however_large_they_get(made, name):
    depth = EXTREMES[name][1]
    assert made[name].forms == ["IntegerConv"]
    (have,) = made[name].session().run(None, {"x": np.full((1, depth, 7), 255, U8)})
    assert (have == 255 * 255 * depth).all()


@pytest.mark.parametrize("name", ["a residual of uint8", "a MaxPool of int8", "dynamic"])
def test_only_a_transpose_of_the_result_is_left(made, name):
    saved = onnx.load(made[name].path).graph
    assert [node.op_type for node in saved.node if not node.domain] == ["Transpose"]
    assert not {"w", "tw"} & {each.name for each in saved.initializer}


def test_a_chain_of_grids_is_a_table(made):
    def has_table(name):
        (node,) = (each for each in onnx.load(made[name].path).graph.node[:1])
        return "look_up" in str(made[name].batch.sources[node.op_type])

    assert has_table("a table of uint8")
    assert has_table("a table of int8")
    assert not has_table("QLinearConv, padded")


@pytest.mark.parametrize("shape", [(1, 257, 4), (1, 259, 4)])
def test_images_of_other_channels_are_an_error(made, shape):
    for name in ("floats", "bytes"):
        with pytest.raises(Exception, match=r"INVALID_ARGUMENT.*do not fit"):
            made[name].session().run(None, {"x": integers(U8, *shape)})


def layer(body, inputs="", x="uint8[1,16,8,8]", **constants):
    constants = {"w": weights(U8, 16, 16, 3, 3), "s": np.float32(0.5), "k": scales(16)} | constants
    return graph(f"{x} x {inputs}", body, **constants)


def qdq(left="(x, s)", right="<axis=0> (w, k)", conv="Conv(l, r)", **settings):
    return layer(f"l = DequantizeLinear {left} r = DequantizeLinear {right} y = {conv}", **settings)


def qlinear(after="y = Identity(t)", dtype=U8, zero=0, **constants):
    constants = {"w": weights(S8, 16, 16, 3, 3), "o": dtype(9), "z": S8(zero)} | constants
    body = f"t = QLinearConv(x, s, o, w, k, z, s, o) {after}"
    return layer(body, x=f"{dtype.__name__}[1,16,8,8]", **constants)


LOOK_ALIKES = {
    "a scale for each input of the weights": qdq(right="(w, k)"),
    "scales in blocks": qdq(right="<axis=0, block_size=16> (w, k)", k=scales(1, 16, 3, 3)),
    "a scale for each channel of the image": qdq(left="(x, k)"),
    "a scale that is fed": qdq(inputs=", float s"),
    "a bias that is fed": qdq(conv="Conv(l, r, b)", inputs=", float[16] b"),
    "weights that can be fed": qdq(inputs=", uint8[16,16,3,3] w"),
    "weights of 16 bits": qdq(w=weights(S8, 16, 16, 3, 3).astype(np.int16)),
    "an image of 16 bits": qdq(x="int16[1,16,8,8]"),
    "halves": qdq(s=np.float16(0.5), k=scales(16).astype(np.float16)),
    "a transposed convolution": qdq(conv="ConvTranspose(l, r)"),
    "three axes": qdq(x="uint8[1,16,4,4,4]", w=weights(U8, 16, 16, 3, 3, 3)),
    "an infinite scale": qdq(s=np.float32(np.inf)),
    "a zero point for each column": layer(
        "y = ConvInteger(x, w, o, z)", o=U8(1), z=weights(U8, 16)
    ),
    "odd groups whose sums no float holds": layer(
        "y = ConvInteger <group=2> (x, w)", x="uint8[1,600,4]", w=np.full((6, 300, 1), 255, U8)
    ),
    "sums that may overflow": layer(
        "y = ConvInteger(x, w)", x="uint8[1,32769,1]", w=np.full((16, 32769, 1), 255, U8)
    ),
    "a MaxPool with no convolution": layer("y = MaxPool <kernel_shape=[2,2]> (x)"),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_stays(tmp_path, name):
    assert not Batch(tmp_path).add(LOOK_ALIKES[name]).forms


def test_what_those_look_like_is_taken(tmp_path):
    assert Batch(tmp_path).add(qdq()).forms == ["IntegerConv"]


@pytest.mark.parametrize(("second", "forms"), [(1, ["IntegerConv"]), (2, [])])
def test_a_layer_stays_where_the_original_saturates(tmp_path, monkeypatch, second, forms):
    monkeypatch.setattr(host, "saturates", lambda: True)
    w = np.zeros((16, 16, 3, 3), S8)
    w[7, 4:6, 1, 2] = 127, second
    assert Batch(tmp_path).add(qlinear(w=w, zero=1)).forms == forms


def chain(dtype, last="y = Relu(b)"):
    """Two QDQ layers with symmetric weights."""
    body = "r = DequantizeLinear(w, s) " + on_grid("l", "Relu(x)")
    body += on_grid("a", conv("l")) + on_grid("b", conv("a")) + last
    return layer(body, x="float[1,16,8,8]", w=weights(S8, 16, 16, 3, 3), o=dtype(9))


SQUARED_TWICE = "u = com.microsoft.QLinearMul(t, s, o, t, s, o, s, o) "
SQUARED_TWICE += "y = com.microsoft.QLinearMul(u, s, o, u, s, o, s, o)"
# Each with the number of layers that are ours on an x86 with VNNI.
RIVALS = {
    "symmetric weights": (qlinear(), 0),
    "weights with a zero point": (qlinear(zero=1), 1),
    "unsigned weights": (qlinear(w=weights(U8, 16, 16, 3, 3), z=U8(0)), 1),
    "signed activations": (qlinear(dtype=S8), 1),
    "a table after a shallow layer": (
        qlinear(SQUARED_TWICE, w=weights(S8, 16, 16, 1, 1), outputs="uint8[1,16,8,8] y"),
        1,
    ),
    "an unsigned chain": (chain(U8), 0),
    "an unsigned residual": (chain(U8, "y = Add(a, b)"), 0),
    "a signed chain": (chain(S8), 0),
    "a signed residual": (chain(S8, "y = Add(a, b)"), 2),
}


@pytest.mark.parametrize("name", RIVALS)
def test_a_layer_goes_to_the_faster_side(tmp_path, monkeypatch, name):
    monkeypatch.setattr(host, "is_x86", lambda: True)
    monkeypatch.setattr(host, "saturates", lambda: False)
    model, count = RIVALS[name]
    assert Batch(tmp_path).add(model).forms.count("IntegerConv") == count
