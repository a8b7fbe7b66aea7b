from tests.graphs import normal
from tests.passes.cases import Fires, Stays, each_of

X, W, P = "float[n,2,4] x", normal(3, 2, 3), [0, 0, 1, 0, 0, 2]
CONV = " y = Conv<pads=[1,0]>(t, w)"


SPREAD = "t = Pad(x, p) y = ConvTranspose<strides=[2], pads=[{}]>(t, w)"
SPREADING = {"p": [0, 0, 1, 0, 0, 0], "w": normal(2, 3, 4)}

CASES = [
    Fires(
        "fuse_pad_conv_transpose",
        "float[n,2,4] x",
        SPREAD.format("3,1"),
        "ConvTranspose",
        **SPREADING,
    ),
    Stays(
        "fuse_pad_conv_transpose", "crops less", "float[n,2,4] x", SPREAD.format("1,3"), **SPREADING
    ),
    Fires("fuse_pad_conv", X, "t = Pad(x, p)" + CONV, "Conv", p=P, w=W),
    Fires("fuse_pad_conv", X, "t = Pad<pads=[0,0,1,0,0,2]>(x)" + CONV, "Conv", w=W, opset=10),
    Fires(
        "fuse_pad_conv",
        X,
        't = Pad(x, p, z, a) y = Conv<auto_pad="VALID">(t, w)',
        "Conv",
        p=[1, 2],
        z=[0.0],
        a=[-1],
        w=W,
    ),
    Stays("fuse_pad_conv", "not zeros", X, "t = Pad(x, p, k)" + CONV, p=P, k=1.0, w=W),
    Stays(
        "fuse_pad_conv",
        "not zeros, as an attribute",
        X,
        "t = Pad<pads=[0,0,1,0,0,2], value=1.0>(x)" + CONV,
        w=W,
        opset=10,
    ),
    Stays("fuse_pad_conv", "reflects", X, 't = Pad<mode="reflect">(x, p)' + CONV, p=P, w=W),
    Stays("fuse_pad_conv", "crops", X, "t = Pad(x, p)" + CONV, p=[0, 0, -1, 0, 0, 1], w=W),
    Stays("fuse_pad_conv", "pads the batch", X, "t = Pad(x, p)" + CONV, p=[1, 0, 0, 0, 0, 0], w=W),
    Fires(
        "fuse_pad_average_pool",
        X,
        "t = Pad(x, p) y = AveragePool<kernel_shape=[3]>(t)",
        "AveragePool",
        p=P,
    ),
    Stays(
        "fuse_pad_average_pool",
        "own padding",
        X,
        "t = Pad(x, p) y = AveragePool<kernel_shape=[4], pads=[1,0]>(t)",
        p=P,
    ),
    Stays(
        "fuse_pad_average_pool",
        "window of padding",
        X,
        "t = Pad(x, p) y = AveragePool<kernel_shape=[2]>(t)",
        p=P,
    ),
    Stays(
        "fuse_pad_average_pool",
        "rounds up",
        X,
        "t = Pad(x, p) y = AveragePool<kernel_shape=[3], strides=[3], ceil_mode=1>(t)",
        p=P,
    ),
    Stays(
        "fuse_pad_average_pool",
        "may be empty",
        "float[1,2,n] x",
        "t = Pad(x, p) y = AveragePool<kernel_shape=[3]>(t)",
        p=P,
    ),
]


@each_of(CASES)
def test_rule(case):
    case.check()
