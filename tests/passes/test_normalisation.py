import numpy as np

from tests.graphs import normal
from tests.passes.cases import SPECIALS, Fires, Stays, each_of

X = "float[n,3,4] x"
CENTRE = "m = ReduceMean(x, axes) c = Sub(x, m) "
SCALE = (
    """p = Pow({0}, two) v = ReduceMean(p, axes) e = Add(v, eps) r = Sqrt(e) {1} = Div({0}, r) """
)
LAYER, RMS = CENTRE + SCALE.format("c", "y"), SCALE.format("x", "y")
FULL = CENTRE + SCALE.format("c", "u") + "t = Mul(u, gain) y = Add(t, bias)"
K, GAIN = {"two": 2.0, "eps": 1e-5}, normal(4)
FAR = [{"x": np.arange(12).reshape(1, 3, 4) + 10_000}, {"x": np.resize(SPECIALS, (1, 3, 4))}]


CASES = [
    Fires("fuse_layer_norm", X, FULL, "LayerNormalization", axes=[-1], gain=GAIN, bias=-GAIN, **K),
    Fires("fuse_layer_norm", X, LAYER, "LayerNormalization", axes=[2], feeds=FAR, **K),
    Fires("fuse_layer_norm", X, LAYER, "LayerNormalization", axes=[2, 1], **K),
    Fires(
        "fuse_layer_norm",
        X,
        LAYER.replace("n(x, axes)", "n<axes=[2]>(x)").replace("n(p, axes)", "n<axes=[2]>(p)"),
        "LayerNormalization",
        opset=17,
        **K,
    ),
    Stays("fuse_layer_norm", "middle axis", X, LAYER, axes=[1], **K),
    Stays("fuse_layer_norm", "dynamic axis", "float[2,n] x", LAYER, axes=[1], **K),
    Stays(
        "fuse_layer_norm",
        "would store a huge gain",
        "float[600,600] x",
        LAYER,
        axes=[0, 1],
        feeds=[{}],
        **K,
    ),
    Stays(
        "fuse_layer_norm",
        "double",
        "double[n,4] x",
        LAYER,
        axes=[1],
        two=np.float64(2),
        eps=np.float64(1e-9),
    ),
    Fires("fuse_rms_norm", X, RMS, "RMSNormalization", axes=[-1], opset=23, **K),
    Fires("fuse_rms_norm", X, RMS, "RMSNormalization", axes=[-1], opset=23, feeds=FAR, **K),
    Stays("fuse_rms_norm", "old opset", X, RMS, axes=[-1], opset=22, **K),
    Stays("fuse_rms_norm", "fourth power", X, RMS, axes=[-1], opset=23, two=4.0, eps=1e-5),
    Fires(
        "fuse_norm_scale_shift",
        X,
        "t = LayerNormalization(x, gain) y = Add(k, t)",
        "LayerNormalization",
        gain=GAIN,
        k=normal(1, 1, 4),
    ),
    Stays(
        "fuse_norm_scale_shift",
        "has a bias",
        X,
        "t = LayerNormalization(x, one, k) y = Mul(t, k)",
        one=[1.0] * 4,
        k=GAIN,
    ),
    Stays(
        "fuse_norm_scale_shift",
        "other axis",
        X,
        "t = LayerNormalization(x, gain) y = Add(t, k)",
        gain=GAIN,
        k=normal(3, 4),
    ),
    Stays(
        "fuse_norm_scale_shift",
        "mean is read",
        X,
        "t, y2 = LayerNormalization(x, k) y = Add(t, k)",
        k=GAIN,
    ),
]


@each_of(CASES)
def test_rule(case):
    case.check()
