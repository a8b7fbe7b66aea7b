"""Each case is lowered, finished by ONNX Runtime and run, with no verifier to catch a fault."""

import numpy as np
import onnx
import pytest

from graphkiln.backend import lowering
from graphkiln.backend.recipe import Recipe
from graphkiln.ort.session import open_session
from graphkiln.runtime.host import host_isa
from tests.conformance.judge import assert_same_values, try_run
from tests.graphs import normal, run
from tests.passes.cases import INF, Case, each_of
from tests.sessions import built

GROUP_OF = {rule.name: group for group, rules in lowering.GROUPS.items() for rule in rules}


class Lowers(Case):
    """`rule` fires; or, given a reason `unless`, it does not."""

    def __init__(self, rule, inputs, nodes, unless=None, **details):
        super().__init__(inputs, nodes, **details)
        self.rule, self.unless = rule, unless
        self.label = f"{rule} stays: {unless}" if unless else f"{rule} fires"


def lowered(case, groups, folder, more_feeds=lambda feed, model: ()):
    """Check the session's values; return the rules that fired and the session's operators."""
    model, feeds = case.build()
    onnx.save(model, folder / "m.onnx")
    artifact = built(folder / "m.onnx", Recipe(threads=1, groups=frozenset(groups)))
    session = open_session(artifact.folder, artifact.specs[0])
    others = [feed for feed in more_feeds(feeds[0], model) if try_run(model, feed) is not None]
    for feed in (*feeds, *others):
        assert_same_values(run(model, feed), session.run(None, feed))
    nodes = onnx.load(artifact.graphs[0]).graph.node
    return {firing.rule for firing in artifact.trace.firings}, [node.op_type for node in nodes]


def weights(*shape, seed=0):
    return normal(*shape, seed=seed) / np.float32(np.sqrt(np.prod(shape) / max(shape[0], 1)) * 4)


ONE_HOT = "e = Equal(x, classes) c = Cast<to=1>(e) y = MatMul(c, w)"
TABLE = {"w": normal(5, 3), "classes": np.arange(5)}
LOOKUP = "t = Gather(w, x) a = Add(t, k) s = Sigmoid(a) y = Mul(a, s)"
INDICES = [{"x": [0, 4, -1]}]

GELU = "d = Div(x, r) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)"
TANH_GELU = """p = Pow(x, three) c = Mul(p, k) s = Add(x, c) u = Mul(s, r) t = Tanh(u)
    a = Add(t, one) h = Mul(x, half) y = Mul(h, a)"""
HALVES = {"one": 1.0, "half": 0.5, "opset": 13}
RMS = """p = Pow({0}, two) v = ReduceMean<axes=[{1}]>(p) e = Add(v, eps) r = Sqrt(e) u = Div({0}, r)
    {2} = Mul(u, gain)"""
LAYER_NORM = "m = ReduceMean<axes=[{1}]>(x) c = Sub(x, m) " + RMS + " y = Add(n, bias)"
NORM = {"two": 2.0, "eps": 1e-5, "gain": normal(4), "bias": normal(4, seed=1), "opset": 11}

HEADS = "float[b,3,2,4,s] x"
SPLIT = """q0 = Gather<axis=1>(x, i0) k = Gather<axis=1>(x, i1) v0 = Gather<axis=1>(x, i2)
    q = Transpose<perm=[0,1,3,2]>(q0) v = Transpose<perm=[0,1,3,2]>(v0) """
PARTS = {"i0": 0, "i1": 1, "i2": 2, "c": 0.4}
ATTEND = SPLIT + "p = MatMul(q, k) s = Div(p, c) w = Softmax<axis={}>(s) y = MatMul(w, v)"
MASKED = (
    SPLIT
    + """a = Mul(q, c) b = Mul(c, k) p = MatMul(a, b) s = Add(p, mask) w = Softmax(s)
    y = MatMul(w, v)"""
)
GUARDED = (
    SPLIT
    + """p = MatMul(q, k) mask = Where(keep, zero, low) s = Add(p, mask) w = Softmax(s) n = IsNaN(w)
    g = Where(n, zero, w) y = MatMul(g, v)"""
)
KEEPS = {"zero": 0.0, "feeds": [{"keep": [[1, 0, 1], [0, 0, 0], [1, 1, 1]]}], **PARTS}
GUARDED_INPUTS = "float[1,3,2,4,3] x, bool[3,3] keep"
WHOLE_INPUTS, OF_WHOLE = "int8[1,3,2,4,3] n0, bool[3,3] keep", "x = Cast<to=1>(n0) " + GUARDED

ROWS = "float[a,b,64] x"
DENSE = {"w": weights(64, 80), "bias": normal(80), "w2": weights(80, 64, seed=1)}
FEED_FORWARD = "p = MatMul(x, w) t = Add(bias, p) s = Sigmoid(t) m = Mul(t, s) y = MatMul(m, w2)"

IMAGE = "float[n,16,4,5] x"
CONVS = {"w1": weights(32, 16, 1, 1), "w2": weights(16, 32, 3, 3, seed=1)}
BETWEEN = "a = Conv(x, w1) r = Relu(a) {} y = Conv<pads=[1,1,1,1]>(t, w2)"
GATED = "p = GlobalAveragePool(x) t = Tanh(p) g = {}(t) m = Mul(g, x) y = Add(x, m)"
NARROW = {"w1": weights(18, 16, 1, 1), "b1": normal(18), "w2": weights(16, 18, 1, 1)}
UP = {"w": weights(16, 8, 2, 2), "b": normal(8), "w2": weights(8, 1, 2, 2), "b2": normal(1)}
TWICE_UP = """a = ConvTranspose<strides=[2,2]>(x, w, b) r = Relu(a)
    t = ConvTranspose<strides=[2,2]>(r, w2, b2) y = Sigmoid(t)"""

SIGNAL = "float[n,16,t] x"
WAVE = {"w": weights(16, 16, 3), "b": normal(16), "k": normal(16, 1), "up": weights(16, 32, 8)}
RESIDUAL = """a = Conv<pads=[3,1], dilations=[2]>(x, w, b) r = LeakyRelu(a) m = Mul(r, k)
    c = Conv<auto_pad="SAME_UPPER">(m, w) y = Add(c, x)"""

ROTARY = """f = Mul(positions, rates) e = Concat<axis=-1>({}) c = Cos(e) s = Sin(e)
    low = Slice(x, i0, i2, last) high = Slice(x, i2, i4, last) n = Neg({})
    r = Concat<axis=-1>(n, {}) a = Mul(x, c) b = Mul(s, r) y = Add(a, b)"""
ROTATE = ROTARY.format("f, f", "high", "low")
TURNS = {"rates": [1.0, 0.1], "i0": [0], "i2": [2], "i4": [4], "last": [-1]}
SPLIT_ROTARY = """c = Gather(table, ids) s = Sin(c) low, high = Split<axis=3, num_outputs=2>(x)
    n = Neg(high) r = Concat<axis=3>(n, low) a = Mul(x, c) b = Mul(s, r) y = Add(a, b)"""
POSITIONS = "float[2,3,5,4] x, int64[2,1,5] ids"

QKV = "p = MatMul(x, w) r = Relu(p) q = MatMul(x, w3) y1 = Add(bias, q) y = Neg(r)"
SIBLINGS = {"w3": weights(64, 80, seed=2), **DENSE}

WIDE = {"b": normal(128), "w33": weights(128, 128, 3, 3), "w15": weights(128, 128, 1, 5)}

OLD_RESIZE = "p = MatMul(x, w) y = Resize(p, scales)"

TOKENS = "float[b,s,4] x"
LAST_LAYER = """n = LayerNormalization(x, gain, bias) m = MatMul(n, w) t = Tanh(m) r = Add(t, x)
    y = Gather<axis=1>(r, i)"""
LAYER = {"gain": normal(4), "bias": normal(4, seed=1), "w": normal(4, 4), "i": -1}
PICKED = "{} y = Gather<axis={}>(r, i)"

CASES = [
    Lowers("select_before_layer", TOKENS, LAST_LAYER, **LAYER),
    Lowers(
        "select_before_layer",
        "float[b,3,4] x",
        PICKED.format("r = Mul(x, k)", 1),
        k=normal(1, 4),
        i=2,
    ),
    Lowers(
        "select_before_layer", TOKENS, PICKED.format("r = MatMul(x, w)", 0), w=normal(4, 5), i=0
    ),
    Lowers(
        "select_before_layer", TOKENS, PICKED.format("r = MatMul(x, w)", 2), "a column", **LAYER
    ),
    Lowers("select_before_layer", TOKENS, PICKED.format("r = Tanh(x) y2 = Neg(r)", 1), "used", i=0),
    Lowers("select_before_layer", TOKENS, PICKED.format("r = Tanh(x)", 1), "a list", i=[0, 0]),
    Lowers(
        "select_before_layer",
        f"{TOKENS}, float[b,t,4] z",
        PICKED.format("r = Add(x, z)", 1),
        "either may be broadcast",
        i=0,
    ),
    Lowers(
        "select_before_layer",
        "float[b,3,4] x",
        PICKED.format("r = LayerNormalization<axis=1>(x, gain)", 1),
        "the norm goes across positions",
        gain=normal(3, 4),
        i=0,
    ),
    Lowers("winograd_conv", "float[n,256,1,512] x", "y = Conv(x, w)", w=weights(256, 256, 1, 5)),
    Lowers(
        "winograd_conv",
        "float[1,256,14,14] x",
        "y = Conv(x, w)",
        "small",
        w=weights(256, 256, 3, 3),
    ),
    Lowers("winograd_conv", "float[1,128,28,28] x", "y = Conv(x, w33)", "narrow", **WIDE),
    Lowers("use_attention_kernel", f"{HEADS}, float[b,1,s,s] mask", MASKED, **PARTS),
    Lowers("use_attention_kernel", f"{HEADS}, float[s] mask", MASKED, **PARTS),
    Lowers(
        "use_attention_kernel",
        "float[b,3,1,4,5] x",
        MASKED,
        "more heads",
        mask=normal(2, 5, 5),
        **PARTS,
    ),
    Lowers(
        "product_to_conv",
        "float[1,2,9,64] x",
        OLD_RESIZE,
        "its Resize would change",
        opset=10,
        scales=[1.0, 1, 0.7, 1],
        **DENSE,
    ),
    Lowers(
        "product_to_conv",
        "float[2,a,b,64] x",
        "p = MatMul(x, w) y = Softmax<axis=2>(p)",
        opset=11,
        **DENSE,
    ),
    Lowers(
        "compute_in_table",
        "int64[3] x",
        LOOKUP,
        "wider",
        w=normal(5, 1),
        k=normal(3),
        feeds=INDICES,
    ),
    Lowers(
        "use_gelu_kernel",
        "float x",
        TANH_GELU,
        "a scalar",
        three=3.0,
        k=0.044715,
        r=(2 / np.pi) ** 0.5,
        **HALVES,
    ),
    Lowers("use_rotary_kernel", "float[b,3,5,4] x, float[5,1] positions", ROTATE, **TURNS),
    Lowers("use_rotary_kernel", "float[2,3,5,4] x, float[2,1,5,1] positions", ROTATE, **TURNS),
    Lowers(
        "use_rotary_kernel",
        POSITIONS,
        SPLIT_ROTARY,
        table=np.tile(normal(90, 2), 2),
        feeds=[{"ids": np.arange(10).reshape(2, 1, 5)}],
    ),
    Lowers(
        "use_rotary_kernel",
        POSITIONS,
        SPLIT_ROTARY,
        "unequal halves",
        table=normal(90, 4),
        feeds=[{"ids": np.arange(10).reshape(2, 1, 5)}],
    ),
    Lowers(
        "use_rotary_kernel", "float[2,3,5,4] x, float[3,5,1] positions", ROTATE, "by head", **TURNS
    ),
    Lowers(
        "use_rotary_kernel", "float[2,3,1,4] x, float[5,1] positions", ROTATE, "widening", **TURNS
    ),
    Lowers(
        "use_rotary_kernel",
        "float[2,3,5,4] x, float[5,1] positions",
        ROTARY.format("f, f", "low", "high"),
        "halves not swapped",
        **TURNS,
    ),
    Lowers(
        "use_rotary_kernel",
        "float[2,3,5,4] x, float[5,1] positions",
        ROTARY.format("f, positions, positions", "high", "low"),
        "other angles",
        **TURNS,
    ),
    Lowers("merge_parallel_layers", ROWS, QKV, **SIBLINGS),
    Lowers(
        "merge_parallel_layers",
        "float[n,64] x",
        "y = Gemm(x, w) y1 = Gemm<transB=1>(x, w2, bias)",
        **DENSE,
    ),
    Lowers(
        "merge_parallel_layers",
        "float[n,64] x",
        "y = Gemm(x, w) y1 = Gemm<alpha=2.0>(x, w3)",
        "scaled",
        **SIBLINGS,
    ),
    Lowers(
        "merge_parallel_layers",
        IMAGE,
        "y = Conv(x, w1, b1) y1 = Conv(x, w3)",
        w3=weights(5, 16, 1, 1),
        **NARROW,
    ),
    Lowers(
        "merge_parallel_layers",
        IMAGE,
        "y = Conv(x, w1) y1 = Conv<strides=[2,2]>(x, w1)",
        "other strides",
        **NARROW,
    ),
    Lowers(
        "winograd_conv_of_any_size",
        "float[n,128,13,12] x",
        "y = Conv<pads=[1,0,2,1]>(x, w33, b)",
        **WIDE,
    ),
    Lowers(
        "winograd_conv_of_any_size",
        "float[n,128,1,144] x",
        "c = Conv(x, w15, b) y = Relu(c)",
        **WIDE,
    ),
    Lowers(
        "winograd_conv_of_any_size",
        "float[n,128,13,12] x",
        "y = Conv<strides=[1,2]>(x, w33)",
        "strided",
        **WIDE,
    ),
    Lowers(
        "winograd_conv_of_any_size",
        "float[n,128,13,12] x",
        "y = Conv<dilations=[2,1]>(x, w33)",
        "dilated",
        **WIDE,
    ),
    Lowers(
        "winograd_conv",
        "float[n,128,h,w] x",
        "y = Conv<pads=[1,1,1,1]>(x, w33)",
        "may be small",
        **WIDE,
    ),
    Lowers(
        "winograd_conv_of_any_size",
        "float[n,128,h,w] x",
        "y = Conv<pads=[1,1,1,1]>(x, w33)",
        **WIDE,
    ),
    Lowers(
        "winograd_conv_of_any_size",
        "float[n,128,h,w] x",
        "y = Conv<pads=[0,3,0,1]>(x, w15, b)",
        **WIDE,
    ),
    Lowers(
        "winograd_conv_of_any_size",
        "float[n,128,h,w] x",
        "y = Conv<pads=[1,3,0,1]>(x, w15, b)",
        "it may be over padding alone",
        **WIDE,
    ),
    Lowers(
        "winograd_conv_of_any_size",
        "float[n,128,13,12] x",
        "c = Conv(x, w33) y = Equal(c, zero)",
        "its zeros are seen",
        zero=0.0,
        **WIDE,
    ),
    Lowers(
        "winograd_conv_of_any_size",
        "float[n,128,13,12] x",
        "c = Conv(x, w33, b) y = Shape(c) y1 = ArgMax<axis=1>(c)",
        **WIDE,
    ),
    Lowers(
        "use_rotary_kernel",
        "float[b,2,s,4] x",
        "positions = ReduceMax(x, axes) " + ROTATE,
        axes=[1, 3],
        **TURNS,
    ),
    Lowers("guard_in_mask", WHOLE_INPUTS, OF_WHOLE, low=-INF, **KEEPS),
    Lowers(
        "guard_in_mask",
        "int8[1,3,2,4,3] n0, float[3,3] mask",
        OF_WHOLE.replace("mask = Where(keep, zero, low)", ""),
        zero=0.0,
        **PARTS,
    ),
    Lowers("guard_in_mask", GUARDED_INPUTS, GUARDED, "scores may overflow", low=-INF, **KEEPS),
    Lowers("one_hot_matmul_to_gather", "int64[n,4,1] x", ONE_HOT, **TABLE),
    Lowers("one_hot_matmul_to_gather", "int64[n,5] x", ONE_HOT, "no one-hot", **TABLE),
    Lowers(
        "one_hot_matmul_to_gather",
        "int64[n,1] x",
        ONE_HOT,
        "other classes",
        w=TABLE["w"],
        classes=[0, 1, 1, 3, 4],
    ),
    Lowers("compute_in_table", "int64[3] x", LOOKUP, w=TABLE["w"], k=normal(1, 3), feeds=INDICES),
    Lowers(
        "compute_in_table",
        "int64[3] x",
        LOOKUP,
        "by position",
        w=TABLE["w"],
        k=normal(3, 3),
        feeds=INDICES,
    ),
    Lowers("use_gelu_kernel", "float[n,4] x", GELU, r=2**0.5, **HALVES),
    Lowers(
        "use_gelu_kernel",
        "float[n,4] x",
        TANH_GELU,
        three=3.0,
        k=0.044715,
        r=(2 / np.pi) ** 0.5,
        **HALVES,
    ),
    Lowers("use_gelu_kernel", "float[n,4] x", GELU, "another constant", r=1.5, **HALVES),
    Lowers("use_layer_norm_kernel", "float[n,4,4] x", LAYER_NORM.format("c", 2, "n"), **NORM),
    Lowers(
        "use_layer_norm_kernel",
        "float[n,4,4] x",
        LAYER_NORM.format("c", 1, "n"),
        "inner axis",
        **NORM,
    ),
    Lowers("use_rms_norm_kernel", "float[n,4,4] x", RMS.format("x", -1, "y"), **NORM),
    Lowers("use_rms_norm_kernel", "float[n,4,4] x", RMS.format("x", 1, "y"), "inner axis", **NORM),
    Lowers("use_attention_kernel", HEADS, ATTEND.format(-1), **PARTS),
    Lowers("use_attention_kernel", "float[b,3,2,4,5] x", MASKED, mask=normal(5), **PARTS),
    Lowers("use_attention_kernel", "float[b,3,2,4,5] x", MASKED, mask=normal(1, 2, 5, 5), **PARTS),
    Lowers(
        "use_attention_kernel",
        "float[1,3,2,4,5] x",
        MASKED,
        mask=normal(2, 1, 5, 5),
        **PARTS,
    ),
    Lowers("use_attention_kernel", HEADS, ATTEND.format(2), "over the queries", **PARTS),
    Lowers(
        "use_kernel_for_long_attention",
        "float[b,3,1,4,512] x",
        ATTEND.format(3),
        **PARTS | {"c": 40.0},
    ),
    Lowers("use_kernel_for_long_attention", HEADS, ATTEND.format(3), "short", **PARTS),
    Lowers("remove_nan_guard", WHOLE_INPUTS, OF_WHOLE, low=-3.4e38, **KEEPS),
    Lowers("remove_nan_guard", GUARDED_INPUTS, GUARDED, "it may overflow", low=-3.4e38, **KEEPS),
    Lowers("guard_after_product", GUARDED_INPUTS, GUARDED, low=-3.4e38, **KEEPS),
    Lowers("remove_nan_guard", WHOLE_INPUTS, OF_WHOLE, "a row may be -inf", low=-INF, **KEEPS),
    Lowers(
        "guard_after_product",
        GUARDED_INPUTS,
        GUARDED.replace("Add(p, mask)", "Where(keep, p, low)"),
        low=-INF,
        **KEEPS,
    ),
    Lowers("product_to_conv", ROWS, "y = MatMul(x, w)", **DENSE),
    Lowers("product_to_conv", ROWS, "y = MatMul(x, w)", opset=11, **DENSE),
    Lowers("product_to_conv", "float[2,b,64] x", "y = MatMul(x, w)", **DENSE),
    Lowers("product_to_conv", "float[n,64] x", "y = Gemm<transB=1>(x, w2, bias)", **DENSE),
    Lowers("product_to_conv", "float[n,64] x", "y = Gemm<alpha=2.0>(x, w)", "scaled", **DENSE),
    Lowers("product_to_conv", "float[n,8] x", "y = MatMul(x, w)", "narrow", w=weights(8, 80)),
    Lowers("product_to_conv", "float[16384,64] x", "y = MatMul(x, w)", "beyond caches", **DENSE),
    Lowers("bias_into_product_conv", ROWS, FEED_FORWARD, **DENSE),
    Lowers(
        "bias_into_product_conv",
        "float[3,64] x",
        FEED_FORWARD,
        "by row",
        **DENSE | {"bias": normal(3, 80)},
    ),
    Lowers("activate_product_conv", ROWS, FEED_FORWARD, **DENSE),
    Lowers(
        "activate_product_conv",
        "float[n,1,64] x, float[1,n,64] z",
        "p = MatMul(x, w) q = MatMul(z, w) y = Mul(p, q)",
        "broadcast",
        **DENSE,
    ),
    Lowers(
        "scale_shift_on_blocks",
        IMAGE,
        BETWEEN.format("m = Mul(r, s) t = Sub(m, k)"),
        s=0.7,
        k=normal(32, 1, 1),
        **CONVS,
    ),
    Lowers(
        "scale_shift_on_blocks",
        "float[1,16,2,32] x",
        BETWEEN.format("t = Mul(r, s)"),
        "along the width",
        s=normal(32),
        **CONVS,
    ),
    Lowers(
        "activation_on_blocks", IMAGE, BETWEEN.format("s = Add(r, a) t = LeakyRelu(s)"), **CONVS
    ),
    Lowers("activation_on_blocks", IMAGE, "y = LeakyRelu(x)", "no Conv near"),
    Lowers("pad_channels", IMAGE, "a = Conv(x, w1, b1) r = Relu(a) y = Conv(r, w2)", **NARROW),
    Lowers(
        "pad_channels", IMAGE, "y1 = Conv(x, w1, b1) y = Conv(y1, w2)", "read outside", **NARROW
    ),
    Lowers("factor_gated_residual", IMAGE, GATED.format("Sigmoid")),
    Lowers("factor_gated_residual", IMAGE, GATED.format("Tanh"), "the gate may be negative"),
    Lowers("tiling_conv_transpose_to_conv", IMAGE, TWICE_UP, **UP),
    Lowers("tiling_conv_transpose_to_conv", IMAGE, "y = ConvTranspose(x, w)", "overlapping", **UP),
    Lowers("activate_before_shuffle", IMAGE, TWICE_UP, **UP),
    Lowers("convolve_before_shuffle", IMAGE, TWICE_UP, **UP),
    Lowers("lift_conv", SIGNAL, RESIDUAL, **WAVE),
    Lowers("lift_conv", SIGNAL, "y = Conv<strides=[2], pads=[1,1]>(x, w)", opset=11, **WAVE),
    Lowers("lift_elementwise", SIGNAL, RESIDUAL, **WAVE),
    Lowers(
        "lift_elementwise",
        "float[n,16,5] x",
        "a = Conv(x, w) y = Mul(a, k)",
        w=WAVE["w"],
        k=normal(3),
    ),
    Lowers(
        "lift_conv_transpose",
        SIGNAL,
        "y = ConvTranspose<strides=[4], pads=[2,1]>(x, up, c)",
        c=normal(32),
        **WAVE,
    ),
    Lowers("lift_conv_transpose", SIGNAL, "y = ConvTranspose<strides=[8]>(x, up)", **WAVE),
    Lowers(
        "lift_conv_transpose",
        SIGNAL,
        "y = ConvTranspose<strides=[3]>(x, up)",
        "uneven phases",
        **WAVE,
    ),
]


@each_of(CASES)
def test_rule(case, tmp_path):
    fired, _ = lowered(case, [GROUP_OF[case.rule]], tmp_path, unusual)
    assert (case.rule in fired) == (case.unless is None)


@each_of(CASES)
def test_all_groups_together_keep_the_values(case, tmp_path):
    _, operators = lowered(case, lowering.GROUPS, tmp_path)
    assert operators


def unusual(feed, model):
    """The feed with each named size at zero, and with a NaN or an infinity in each input."""
    axes = {
        value.name: [dim.dim_param for dim in value.type.tensor_type.shape.dim]
        for value in model.graph.input
    }
    for size in sorted(set().union(*axes.values()) - {""}):
        cuts = {name: [slice(0 if n == size else None) for n in axes[name]] for name in feed}
        yield {name: feed[name][*cuts[name], ...].copy() for name in feed}
    for name in (name for name in feed if feed[name].dtype == np.float32):
        for special in (np.nan, INF, -INF):
            spoilt = feed[name].copy()
            spoilt.flat[spoilt.size // 2] = special
            yield feed | {name: spoilt}


def test_every_rule_has_a_case_where_it_fires():
    assert {case.rule for case in CASES if case.unless is None} == set(GROUP_OF)


@pytest.mark.parametrize(
    "case",
    [
        Case(IMAGE, BETWEEN.format("m = Mul(r, s) t = Add(m, s)"), s=0.7, **CONVS),
        Case(ROWS, FEED_FORWARD, **DENSE),
        Case(SIGNAL, RESIDUAL.replace("Add(c, x)", "Tanh(c)"), **WAVE),
    ],
)
def test_a_region_is_reordered_once_each_way(case, tmp_path):
    _, operators = lowered(case, lowering.GROUPS, tmp_path)
    reorders = [each for each in operators if each.startswith("Reorder")]
    assert reorders == (["ReorderInput", "ReorderOutput"] if "avx" in host_isa() else [])


def test_a_gelu_with_its_bias_and_a_layer_norm_with_its_residual_reach_their_kernels(tmp_path):
    nodes = "t = Add(x, bias) " + GELU.replace("(x", "(t").replace("y =", "g =")
    nodes += " s = Add(g, x) y = LayerNormalization(s, gain, bias)"
    case = Case("float[2,3,4] x", nodes, r=2**0.5, **NORM | HALVES | {"opset": 17})
    assert lowered(case, ["fused"], tmp_path)[1] == ["BiasGelu", "SkipLayerNormalization"]


def test_a_selection_moves_up_through_a_residual_block(tmp_path):
    _, operators = lowered(Case(TOKENS, LAST_LAYER, **LAYER), ["selections"], tmp_path)
    assert (operators[0], operators.count("Gather")) == ("Gather", 1)


def test_a_whole_activation_is_computed_in_the_table(tmp_path):
    case = Case("int64[3] x", LOOKUP, w=normal(300, 64), k=normal(64), feeds=INDICES)
    assert lowered(case, ["lookup"], tmp_path)[1] == ["Gather"]


@pytest.mark.parametrize("scaling", ["Mul", "Div"])
def test_a_scale_and_a_shift_share_one_depthwise_conv(scaling, tmp_path):
    case = Case(IMAGE, BETWEEN.format(f"m = {scaling}(r, s) t = Add(m, s)"), s=0.7, **CONVS)
    _, operators = lowered(case, ["blocked"], tmp_path)
    assert len([each for each in operators if not each.startswith("Reorder")]) == 3


@pytest.mark.parametrize(
    ("inputs", "start", "is_guarded"),
    [("float[1,128,13,12] x", "", True), ("bool[1,128,13,12] n", "x = Cast<to=1>(n) ", False)],
)
def test_winograd_is_only_guarded_where_its_input_may_be_large(inputs, start, is_guarded, tmp_path):
    case = Case(inputs, start + "y = Conv(x, w)", w=WIDE["w33"] / (1 if is_guarded else 16))
    fired, operators = lowered(case, ["winograd"], tmp_path)
    assert "winograd_conv_of_any_size" in fired
    assert ("If" in operators) == is_guarded


@pytest.mark.parametrize("outlier", [1e5, -1e10])
def test_an_outlier_does_not_spoil_the_rest_of_its_tile(outlier, tmp_path):
    x = normal(1, 128, 13, 12)
    x[0, 5, 6, 6] = outlier
    model, (feed,) = Case(
        "float[1,128,13,12] x", "y = Conv(x, w)", feeds=[{"x": x}], w=WIDE["w33"]
    ).build()
    onnx.save(model, tmp_path / "m.onnx")
    artifact = built(tmp_path / "m.onnx", Recipe(threads=1, groups=frozenset({"winograd"})))
    assert "winograd_conv_of_any_size" in {firing.rule for firing in artifact.trace.firings}
    (got,) = open_session(artifact.folder, artifact.specs[0]).run(None, feed)
    np.testing.assert_allclose(got, run(model, feed)[0], 1e-4, 1e-5)


@pytest.mark.parametrize("scaled", ["p = MatMul(x, w)", "m = MatMul(x, w) p = Div(m, four)"])
@pytest.mark.parametrize("rest", ["y = Identity(g)", "y = MatMul(g, v)"])
def test_a_guard_still_catches_finite_scores_that_overflow(scaled, rest, tmp_path):
    nodes = f"{scaled} s = Softmax(p) n = IsNaN(s) g = Where(n, zero, s) {rest}"
    constants = {"w": [[1.0, 2, 3], [4, 5, 6]], "v": normal(3, 2), "zero": 0.0, "four": 4.0}
    case = Case("float[2,2] x", nodes, feeds=[{"x": [[3e38, 1], [0.5, 1]]}], **constants)
    model, (feed,) = case.build()
    assert not run(model, feed)[0][0].any()
    lowered(case, lowering.GROUPS, tmp_path)


def test_a_mask_update_finds_the_same_holes(tmp_path):
    mask = np.ones((1, 128, 16, 16))
    mask[:, :, 3:12, 4:13] = 0
    nodes = "c = Conv<pads=[1,1,1,1]>(x, ones) y = Equal(c, zero)"
    ones = np.ones((128, 128, 3, 3), np.float32)
    case = Case("float[1,128,16,16] x", nodes, feeds=[{"x": mask}], ones=ones, zero=0.0)
    assert "winograd_conv_of_any_size" not in lowered(case, lowering.GROUPS, tmp_path)[0]
