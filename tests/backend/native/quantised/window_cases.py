"""Quantised convolutions in each of their spellings, and what lies between them.

Scales of QDQ cases are powers of two, so the original's floats are exact, and so all must agree.
"""

import numpy as np

from tests.backend.native.libraries import graph
from tests.backend.native.quantised.cases import S8, U8, Case, integers, scales
from tests.graphs import normal

WINDOWS = {}
ONE, TWO = "IntegerConv", "IntegerConv IntegerConv"
SIZES = {
    1: [(1, 9), (0, 9), (3, 10), (1, 333)],
    2: [(1, 7, 5), (0, 7, 6), (2, 8, 13), (1, 33, 30)],
}


def weights(dtype, *shape, seed=0):
    """Those on which ONNX Runtime's own kernels are exact on every CPU."""
    return integers(dtype, *shape, seed=seed) // dtype(2 if dtype == S8 else 1)


def case(name, forms, dtype, channels, body, *, rank=2, **constants):
    def data(images, *sizes):
        shape = images, channels, *sizes
        return normal(*shape) if dtype == np.float32 else integers(dtype, *shape)

    type = "float" if dtype == np.float32 else dtype.__name__
    model = graph(f"{type}[n,{channels},{'h,w'[: 2 * rank - 1]}] x", body, **constants)
    feeds = [{"x": data(*each)} for each in SIZES[rank]]
    WINDOWS[name] = Case(model, forms.split(), feeds, is_exact=True)


# The channels of the input, the shape of the weights, and the attributes.
IN_BYTES = {
    "pointwise": (67, (70, 67, 1, 1), "strides=[1,1]"),
    "strided pointwise": (64, (33, 64, 1, 1), "strides=[2,3]"),
    "padded": (19, (130, 19, 3, 3), "pads=[1,1,1,1]"),
    "a stem": (3, (24, 3, 7, 7), "pads=[3,2,1,4], strides=[2,2]"),
    "dilated": (16, (48, 16, 3, 2), "dilations=[2,3], pads=[2,0,3,1]"),
    "windows of padding alone": (40, (64, 40, 1, 1), "pads=[1,2,0,1]"),
    "same": (24, (17, 24, 2, 4), 'auto_pad="SAME_LOWER", strides=[2,1]'),
    "groups": (33, (96, 11, 3, 3), "group=3, pads=[0,1,2,1]"),
    "one axis": (21, (35, 21, 5), "pads=[3,1], strides=[2], dilations=[2]"),
}
IN_FLOATS = {
    "few weights": (3, (9, 3, 3, 3), "pads=[1,0,1,2], strides=[2,1]"),
    "one column": (20, (1, 20, 3, 3), "pads=[1,1,1,1]"),
    "odd groups": (12, (15, 4, 2, 3), "group=3, pads=[1,1,0,0]"),
    "depthwise": (37, (37, 1, 3, 3), "group=37, pads=[1,1,1,1]"),
    "depthwise and strided": (16, (16, 1, 5, 5), "group=16, pads=[2,2,2,2], strides=[2,2]"),
    "depthwise along one axis": (20, (20, 1, 4), "group=20, pads=[3,0], dilations=[2]"),
}
TYPES = (U8, S8), (S8, S8), (U8, U8)

for number, (name, (channels, shape, settings)) in enumerate((IN_BYTES | IN_FLOATS).items()):
    columns, rank, step = shape[0], len(shape) - 2, np.prod(shape[1:]) ** 0.5
    (left, right), each = TYPES[number % 3], shape[: number % 2]
    case(
        f"QLinearConv, {name}",
        ONE,
        left,
        channels,
        f"y = QLinearConv <{settings}> (x, s, o, w, k, z, ys, yo{', b' * (number % 4 < 3)})",
        rank=rank,
        s=np.float32(0.05),
        o=left(99),
        w=weights(right, *shape),
        k=scales(*each),
        z=np.full(each, 120 if right == U8 else number % 5, right),
        ys=np.float32(step / 50),
        yo=left(70),
        b=(normal(columns) * 5000).astype(np.int32),
    )
    if number % 2:
        body = f"y = ConvInteger <{settings}> (x, w, o, z)"
        constants = {"w": weights(U8, *shape), "o": U8(201), "z": U8(90)}
        case(f"ConvInteger, {name}", ONE, U8, channels, body, rank=rank, **constants)
        continue
    left, right = TYPES[(number + 1) % 3]
    case(
        f"QDQ, {name}",
        ONE,
        left,
        channels,
        f"""l = DequantizeLinear(x, s, o) r = DequantizeLinear <axis=0> (w, k, z)
            b = DequantizeLinear(bi, s) y = Conv <{settings}> (l, r, b)""",
        rank=rank,
        s=np.float32(1 / 4),
        o=left(110),
        w=integers(right, *shape),
        k=np.float32(2.0 ** -(np.arange(columns) % 3 + 6)),
        z=integers(right, columns, spread=5),
        bi=np.arange(columns, dtype=np.int32) - 9,
    )


def on_grid(name, floats, grid="s, o"):
    """`floats` as the bytes `{name}q`, and those as the floats `name`."""
    return f"""{name}f = {floats} {name}q = QuantizeLinear({name}f, {grid})
        {name} = DequantizeLinear({name}q, {grid}) """


def network(name, forms, body, dtype=U8, **constants):
    """`body` goes on from the image `a`, which `conv` has made."""
    start = "l = DequantizeLinear(x, s, o) r = DequantizeLinear(w, k) " + on_grid("a", conv("l"))
    grids = {"s": np.float32(1 / 16), "o": dtype(100 if dtype == U8 else -20)}
    grids |= {"fine": np.float32(1 / 32), "p": dtype(3), "k": np.float32(2**-10)}
    case(name, forms, dtype, 20, start + body, w=weights(S8, 20, 20, 3, 3), **grids | constants)


def conv(x):
    return f"Conv <pads=[1,1,1,1]> ({x}, r)"


for dtype in (U8, S8):
    residual = on_grid("b", conv("a")) + "c = Add(b, a) d = Relu(c) y = QuantizeLinear(d, fine, p)"
    network(f"a residual of {dtype.__name__}", TWO, residual, dtype)
    pool = on_grid("b", "MaxPool <kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]> (a)")
    network(f"a MaxPool of {dtype.__name__}", f"{ONE} Pool {ONE}", f"{pool} y = {conv('b')}", dtype)
    network(
        f"a table of {dtype.__name__}",
        ONE,
        on_grid("b", "Add(a, three)")
        + on_grid("c", "Clip(b, none, six)", "fine, p")
        + on_grid("d", "Mul(a, c)")
        + "e = Div(d, six) y = QuantizeLinear(e, fine, o)",
        dtype,
        three=np.float32(3),
        none=np.float32(0),
        six=np.float32(6),
    )
network(
    "an AveragePool",
    f"{ONE} Pool {ONE}",
    on_grid("b", "AveragePool <kernel_shape=[2,2], strides=[2,2]> (a)") + f"y = {conv('b')}",
)
network(
    "a gate from another input's channels",
    TWO,
    "g = DequantizeLinear(gq, fine) " + on_grid("b", "Mul(a, g)") + f"y = {conv('b')}",
    gq=integers(U8, 20, 1, 1) // U8(8),
)
network(
    "scales that are lists of one",
    ONE,
    "g = DequantizeLinear(zero, one) b = Add(a, g) y = QuantizeLinear(b, one, zero)",
    one=np.float32([1 / 8]),
    zero=U8([17]),
)
network(
    "a Concat and a Resize",
    f"{ONE} Loop {ONE}",
    "b = Concat <axis=2> (a, a) "
    + on_grid("c", 'Resize(b, "", twice)', "fine, o")
    + f"y = {conv('c')}",
    twice=np.float32([1, 1, 2, 2]),
)
network("bytes that leave", TWO, f"y = {conv('a')}", outputs="y aq a")

for dtype in (U8, S8):
    case(
        f"QLinear operators of {dtype.__name__}",
        f"{ONE} Pool",
        dtype,
        20,
        """a = QLinearConv <pads=[1,1,1,1]> (x, s, o, w, k, z, s, p)
           b = com.microsoft.QLinearAdd(a, s, p, x, s, o, wide, o)
           c = com.microsoft.QLinearMul(b, wide, o, a, s, p, wide, p)
           y = MaxPool <kernel_shape=[2,3], pads=[1,1,0,1]> (c)""",
        outputs=f"{dtype.__name__}[n,20,?,?] y",
        s=np.float32(1 / 16),
        wide=np.float32(1 / 4),
        o=dtype(100 if dtype == U8 else -20),
        p=dtype(33),
        w=weights(S8, 20, 20, 3, 3),
        k=np.float32(2**-10),
        z=S8(0),
    )


def dynamic(name, x, settings):
    """As ONNX Runtime's quantiser spells a convolution."""
    return f"""{name}q, {name}s, {name}o = DynamicQuantizeLinear({x})
        {name}i = ConvInteger <{settings}> ({name}q, {name}w, {name}o, z)
        {name}f = Cast <to=1> ({name}i) {name}k = Mul({name}s, k)
        {name}m = Mul({name}f, {name}k) {name} = Add({name}m, b) """


case(
    "dynamic",
    f"Quantise {ONE} Quantise {ONE}",
    np.float32,
    10,
    dynamic("t", "x", "pads=[1,1,1,1]") + "u = Relu(t) " + dynamic("y", "u", "group=40"),
    tw=weights(U8, 40, 10, 3, 3),
    yw=weights(U8, 40, 1, 3, 3),
    z=U8(125),
    k=scales(),
    b=normal(40, 1, 1),
)
