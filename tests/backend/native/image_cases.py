"""Small graphs of convolutions and of what lies between them, with the kernels that they get."""

import math

import numpy as np

from tests.backend.native.cases import Case, feed_for
from tests.backend.native.libraries import graph
from tests.graphs import normal

IMAGES = {}
"""Those of one kernel also run under the sanitizers and on the other instruction sets."""

PLANES = "NHW", (1, 9, 11), (2, 5, 30), (0, 6, 6), (1, 37, 41)
LINES = "NW", (1, 40), (3, 13), (1, 701)


def learned(*shape, seed=1):
    return normal(*shape, seed=seed) / np.float32(math.sqrt(math.prod(shape[1:])))


def case(name, forms, inputs, body, sizes=PLANES, *, exact=False, **settings):
    model, (names, *rows) = graph(inputs, body, **settings), sizes
    feeds = [feed_for(model, dict(zip(names, row, strict=True))) for row in rows]
    IMAGES[name] = Case(model, forms.split(), feeds, exact)


def conv(channels, columns, taps, attributes="", groups=1, sizes=None, op="Conv", after="Relu"):
    """The input is stored with its channels last, and so is the result."""
    axes, first, last = ("W", "0,2,1", "0,2,1") if len(taps) == 1 else ("H,W", "0,3,1,2", "0,2,3,1")
    shape = (columns, channels // groups) if op == "Conv" else (channels, columns // groups)
    body = f"""t = Transpose <perm=[{first}]> (x)
        c = {op} <group={groups}{attributes and ", "}{attributes}> (t, w, b)
        {f"r = {after}(c)" if after else ""}
        y = Transpose <perm=[{last}]> ({"r" if after else "c"})"""
    case(
        f"{op} {channels}>{columns}/{groups} {list(taps)} {attributes}",
        "Conv",
        f"float[N,{axes},{channels}] x",
        body,
        sizes or (LINES if len(taps) == 1 else PLANES),
        w=learned(*shape, *taps),
        b=normal(columns, seed=2),
    )


SAME = "pads=[1,1,1,1]"
conv(5, 19, (1, 1))
conv(7, 48, (1, 3))
conv(8, 32, (3, 1), groups=2)
conv(300, 200, (1, 1), sizes=("NHW", (1, 1, 1), (1, 7, 7), (2, 20, 19)))
conv(24, 8, (1, 1), "strides=[2,3]")
conv(3, 16, (3, 3), f"{SAME}, strides=[2,2]")
conv(7, 33, (2, 3), "pads=[0,4,3,1], dilations=[2,3], strides=[1,2]")
conv(6, 10, (3, 3), 'auto_pad="SAME_UPPER", strides=[2,2]')
conv(6, 10, (2, 4), 'auto_pad="SAME_LOWER", strides=[1,3]')
conv(6, 10, (3, 2), 'auto_pad="VALID"')
conv(12, 18, (3, 3), SAME, groups=3)
conv(4, 8, (3, 3), SAME, groups=4)
conv(64, 80, (3, 1), "pads=[1,0,1,0]", groups=2)
conv(96, 144, (9,), "pads=[4,4]", groups=6)
conv(8, 8, (3,), "pads=[600,0], dilations=[300]")
conv(1, 40, (12,), "strides=[4]")
conv(33, 1, (7,), "pads=[3,3]", after=None)
conv(20, 3, (3, 3), f"{SAME}, dilations=[1,2]", after=None)
conv(32, 4, (3,), groups=2, after=None)
conv(3, 5, (3, 3), after=None)
# Depthwise.
conv(21, 21, (3, 3), SAME, groups=21)
conv(208, 208, (5, 5), "pads=[2,2,2,2], strides=[2,1]", groups=208)
conv(16, 16, (3,), "pads=[6,0], dilations=[3]", groups=16)
conv(24, 24, (3, 3), "pads=[4,2,3,5], strides=[2,2]", groups=24)
conv(16, 16, (2, 5), "pads=[0,4,1,1], strides=[1,2]", groups=16)
conv(40, 40, (7,), "pads=[3,3]", groups=40)
conv(48, 48, (3, 3), SAME, groups=48)
conv(32, 32, (7, 7), "pads=[6,6,0,3]", groups=32)
# Winograd's method, with each of its transforms.
WINOGRAD = set(IMAGES)
conv(40, 72, (3, 3), SAME)
conv(100, 36, (3, 3), "pads=[2,3,2,3], dilations=[2,3]")
conv(32, 32, (5, 5), "pads=[2,2,2,2]")
conv(32, 48, (3, 9), "pads=[1,4,1,4]")
conv(64, 64, (7, 1), "pads=[3,0,3,0]")
conv(64, 64, (3,), "pads=[1,1]")
conv(36, 100, (5,), "pads=[24,0], dilations=[6]")
conv(32, 32, (7,), "pads=[9,9], dilations=[3]")
conv(32, 32, (11,), "pads=[5,5]")
WINOGRAD = set(IMAGES) - WINOGRAD
for _columns, _taps, _attributes, _groups in [
    (24, (2, 2), "strides=[2,2]", 1),
    (9, (3, 3), f"{SAME}, strides=[2,2], output_padding=[1,0]", 1),
    (16, (4, 1), "pads=[3,0,1,0], strides=[1,3]", 2),
    (20, (4, 4), f"{SAME}, strides=[2,2]", 20),
    (8, (2, 3), "strides=[1,2], output_padding=[0,1]", 1),
    (8, (3, 4), 'auto_pad="SAME_UPPER", strides=[2,2]', 1),
    (8, (3, 4), 'auto_pad="SAME_LOWER", strides=[2,3]', 1),
    (300, (16,), "pads=[4,4], strides=[8]", 1),
]:
    conv(20, _columns, _taps, _attributes, _groups, op="ConvTranspose")
conv(24, 1, (2, 2), "strides=[2,2]", op="ConvTranspose", after=None)

for _before in ("Identity", "Neg"):
    case(
        f"Conv of planes after {_before}",
        "Conv",
        "float[N,3,H,W] x",
        f"""t = {_before}(x) c = Conv <pads=[0,3,2,0], strides=[1,2], dilations=[2,1]> (t, w)
        y = Transpose <perm=[0,2,3,1]> (c)""",
        w=learned(20, 3, 2, 5),
    )
case(
    "Conv of planes in place",
    "Conv",
    "float[N,3,H,W] x",
    "c = Conv <strides=[4,4]> (x, w) y = Transpose <perm=[0,2,3,1]> (c)",
    w=learned(40, 3, 4, 4),
)

CONV = "c = Conv <pads=[1,1,1,1]> (x, w)"
X, W = "float[N,3,H,W] x", learned(20, 3, 3, 3)


def after_conv(name, forms, body, inputs=X, sizes=PLANES, **settings):
    case(name, forms, inputs, f"{CONV} {body}", sizes, w=W, **settings)


case(
    "small Winograd",
    "Conv",
    "float[N,256,7,7] x",
    CONV.replace("c =", "y ="),
    ("N", (1,), (3,)),
    w=learned(128, 256, 3, 3),
)
case(
    "column",
    "Conv",
    "float[N,32,H,1] x",
    "c = Conv <pads=[2,0,2,0]> (x, w) y = Tanh(c)",
    ("NH", (1, 100), (2, 3)),
    w=learned(32, 32, 5, 1),
)
for _name, _low, _high in ("clamps", -0.5, 0.25), ("crossed clamps", 1, -1):
    case(
        _name,
        "Conv Conv Conv",
        "float[N,3,H,W] x",
        """e = Conv(x, u) a = Clip(e, low, high)
        d = Conv <group=32, pads=[1,1,1,1]> (a, w) h = Clip(d, low, high)
        p = Conv(h, v) q = Clip(p, low, high)
        f = Conv <group=16, pads=[2,2,2,2], dilations=[2,2]> (q, k) y = Clip(f, low, high)""",
        u=learned(32, 3, 1, 1),
        w=learned(32, 1, 3, 3),
        v=learned(16, 32, 1, 1),
        k=learned(16, 1, 3, 3),
        low=np.float32(_low),
        high=np.float32(_high),
    )
for _name, _columns, _end in (
    ("residual", 80, "y = Identity(s)"),
    ("residual and Relu", 32, "y = Relu(s)"),
    ("residual in odd columns", 19, "y = Relu(s)"),
    ("residual and more", 32, "y = Softsign(s)"),
):
    case(
        _name,
        "Conv Conv Conv",
        "float[N,3,H,W] x",
        f"""a = Conv(x, u) b = Conv(a, v) r = Add(b, a) h = Relu(r)
        c = Conv <group={1 + (_columns == 32)}> (h, w) s = Add(h, c) {_end}""",
        u=learned(_columns, 3, 1, 1),
        v=learned(_columns, _columns, 1, 1),
        w=learned(_columns, _columns // (1 + (_columns == 32)), 1, 1, seed=2),
    )
case(
    "separable",
    "Conv",
    "float[N,24,H,W] x",
    """d = Conv <group=24, pads=[1,1,1,1]> (x, w) h = HardSwish(d)
    p = Conv(h, v, b) y = Add(p, x)""",
    w=learned(24, 1, 3, 3),
    v=learned(24, 24, 1, 1),
    b=normal(24),
)
for _op, _attributes in [
    ("MaxPool", f"kernel_shape=[3,3], {SAME}, strides=[2,2]"),
    ("MaxPool", "kernel_shape=[3,2], strides=[2,2], ceil_mode=1"),
    ("MaxPool", 'kernel_shape=[2,2], auto_pad="SAME_UPPER"'),
    ("AveragePool", f"kernel_shape=[3,3], {SAME}"),
    ("AveragePool", f"kernel_shape=[3,3], {SAME}, count_include_pad=1"),
    ("AveragePool", "kernel_shape=[2,3], strides=[2,3], ceil_mode=1"),
    ("AveragePool", "kernel_shape=[2,2], strides=[2,2], ceil_mode=1, count_include_pad=1"),
]:
    _sizes = (*PLANES, (1, 2, 2))
    after_conv(f"{_op} {_attributes}", "Conv Pool", f"y = {_op} <{_attributes}> (c)", X, _sizes)
after_conv(
    "pool and pointwise",
    "Conv Conv",
    "p = AveragePool <kernel_shape=[2,2], strides=[2,2]> (c) y = Conv(p, v)",
    v=learned(9, 20, 1, 1),
)
after_conv(
    "gate",
    "Conv Means Conv Conv",
    """m = GlobalAveragePool(c) e = Conv(m, v) s = Sigmoid(e) g = Mul(c, s)
    y = Conv <strides=[2,2]> (g, v)""",
    v=learned(20, 20, 1, 1),
)
after_conv("mean", "Conv Means", "y = ReduceMean <keepdims=0> (c, a)", a=[-1, 2])
after_conv("greatest", "Conv Loop", "y = GlobalMaxPool(c)")
after_conv("mean of channels", "Conv Loop", "y = ReduceMean(c, a)", a=[1])
after_conv(
    "sum of rows",
    "Conv Loop Conv",
    "s = ReduceSum(c, a) y = Conv(s, v)",
    a=[2],
    v=learned(8, 20, 1, 1),
)
after_conv(
    "a residual that is larger at run time",
    "Conv",
    "y = Add(c, z)",
    f"{X}, float[M,20,P,Q] z",
    (
        "NHWMPQ",
        (1, 1, 7, 3, 5, 7),
        (2, 4, 1, 1, 4, 9),
        (1, 1, 1, 0, 2, 2),
        (2, 3, 5, 2, 3, 5),
        (2, 3, 5, 1, 1, 1),
    ),
)
after_conv(
    "split and concat",
    "Conv Conv Conv",
    """a, b = Split <axis=1> (c, parts) d = Conv <pads=[1,1,1,1]> (b, v) e = Add(b, d)
    j = Concat <axis=1> (a, b, e, x) r = Relu(j) y = Conv(r, u)""",
    parts=[7, 13],
    v=learned(13, 13, 3, 3),
    u=learned(16, 36, 1, 1),
)
after_conv("a concat that is stored", "Conv Loop", "y = Concat <axis=1> (c, x, c)")
after_conv(
    "shuffle",
    "Conv Conv",
    "a = Reshape(c, s) t = Transpose <perm=[0,2,1,3,4]> (a) b = Reshape(t, r) y = Conv(b, v)",
    "float[N,3,6,5] x",
    ("N", (1,), (2,)),
    s=[0, 2, 10, 6, 5],
    r=[0, 20, 6, 5],
    v=learned(8, 20, 1, 1),
)
after_conv(
    "patches",
    "Conv Linear",
    "f = Reshape(c, s) t = Transpose <perm=[0,2,1]> (f) y = MatMul(t, v)",
    sizes=("NHW", (1, 9, 11), (2, 5, 30)),
    s=[0, 20, -1],
    v=learned(20, 8),
)
after_conv("shape", "Conv", "s = Shape <start=1, end=-1> (c) y = ConstantOfShape(s)")
for _attributes, _scales in [
    ('coordinate_transformation_mode="asymmetric", nearest_mode="floor"', (2, 3)),
    ('nearest_mode="round_prefer_floor"', (0.5, 4)),
    ('nearest_mode="round_prefer_ceil", coordinate_transformation_mode="asymmetric"', (2, 0.4)),
    ('nearest_mode="ceil", coordinate_transformation_mode="align_corners"', (3, 2)),
    ('mode="linear"', (2, 2)),
    ('mode="linear", coordinate_transformation_mode="align_corners"', (1, 3)),
    ('mode="linear", coordinate_transformation_mode="pytorch_half_pixel"', (0.25, 0.7)),
]:
    after_conv(
        f"Resize {_attributes}",
        "Conv Loop",
        f'y = Resize <{_attributes}> (c, "", s)',
        s=np.float32([1, 1, *_scales]),
    )
for _mode in ("nearest", "linear"):
    after_conv(
        f"{_mode} Resize to the size of another",
        "Conv Conv",
        f"""s = Shape(c) t = Shape <start=2> (z) k = Slice(s, zero, two) u = Concat <axis=0> (k, t)
        r = Resize <mode="{_mode}"> (c, "", "", u) j = Concat <axis=1> (r, z) y = Conv(j, v)""",
        f"{X}, float[N,4,P,Q] z",
        ("NHWPQ", *((1, 5, 6, p, 23 - p) for p in range(1, 22))),
        zero=[0],
        two=[2],
        v=learned(8, 24, 1, 1),
    )
for _rounding in ("round_prefer_floor", "round_prefer_ceil"):
    after_conv(
        f"ties that rounding misses, {_rounding}",
        "Conv Loop",
        f"""s = Shape <end=2> (c) t = Shape(z) u = Concat <axis=0> (s, t)
        y = Resize <nearest_mode="{_rounding}"> (c, "", "", u)""",
        f"{X}, float[P,Q] z",
        ("NHWPQ", (1, 20, 66, 6, 39), (1, 66, 60, 39, 18)),
    )
for _mode in ("DCR", "CRD"):
    after_conv(_mode, "Conv Loop", f'y = DepthToSpace <blocksize=2, mode="{_mode}"> (c)')
for _mode in ("reflect", "edge", "constant"):
    for _channels in (1, 9):
        case(
            f"{_mode} Pad of {_channels}",
            "Conv",
            f"float[N,{_channels},H,W] x",
            f'p = Pad <mode="{_mode}"> (x, k) y = Conv(p, w)',
            ("NHW", (1, 9, 11), (2, 5, 30)),
            k=[0, 0, 2, 3, 0, 0, 1, 4],
            w=learned(8, _channels, 3, 3),
        )
after_conv(
    "instance norm",
    "Conv GroupNorm",
    "n = InstanceNormalization(c, g, b) y = Relu(n)",
    g=normal(20),
    b=normal(20, seed=3),
)
after_conv(
    "group norm",
    "Conv GroupNorm",
    """r = Reshape(c, s) n = InstanceNormalization(r, g, b) t = Shape(c) o = Reshape(n, t)
    y = Mul(o, k)""",
    "float[N,3,9,40] x",
    ("N", (1,), (2,)),
    s=[0, 4, -1],
    g=normal(4),
    b=normal(4, seed=3),
    k=normal(20, 1, 1),
)
after_conv(
    "GroupNormalization",
    "Conv GroupNorm",
    "y = GroupNormalization <num_groups=5> (c, g, b)",
    sizes=("NHW", (1, 9, 11), (2, 5, 30)),
    outputs="float[N,20,H,W] y",
    g=normal(20),
    b=normal(20, seed=3),
)
after_conv("softmax of channels", "Conv Softmax", "y = Softmax <axis=1> (c)")
after_conv(
    "tokens",
    "Conv Loop",
    "f = Reshape(c, s) y = Transpose <perm=[0,2,1]> (f)",
    sizes=("NHW", (1, 9, 11), (2, 5, 30)),
    s=[0, 20, -1],
)
