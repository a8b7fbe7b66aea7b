import numpy as np

from tests.passes.cases import END, INF, SPECIALS, Fires, Stays, each_of

X, CUBE, IMAGE = "float[n,4] x", "float[n,1,4] x", "float[n,2,3,3] x"
ODD = [{"x": SPECIALS.reshape(2, 4)}]


def removed(rule, inputs, nodes, **details):
    """`nodes` make `t`, which is `x`."""
    left = "Squeeze Neg" if "hide_rank" in details else "Neg"
    return Fires(rule, inputs, f"{nodes} y = Neg(t)", left, **details)


CASES = [
    Fires(
        "part_narrowing_casts", "float[n] x", "i = Cast<to=6>(x) y = Cast<to=9>(i)", "Cast Abs Cast"
    ),
    Stays(
        "part_narrowing_casts",
        "nothing is lost",
        "int32[n] x",
        "i = Cast<to=12>(x) y = Cast<to=9>(i)",
    ),
    Stays(
        "part_narrowing_casts",
        "sizes fit",
        "float[3,n,8] x",
        "s = Shape(x) i = Cast<to=6>(s) y = Cast<to=9>(i)",
    ),
    removed("remove_identity", X, "t = Identity(x)"),
    Fires("remove_identity", X, "t = Neg(x) y = Identity(t)", "Neg"),
    Stays("remove_identity", "input to output", X, "y = Identity(x)"),
    Stays("remove_identity", "output to output", X, "y = Neg(x) y2 = Identity(y)"),
    removed("remove_dropout", X, "t = Dropout(x)"),
    removed("remove_dropout", X, "t = Dropout(x)", opset=7),
    removed("remove_dropout", X, "t = Dropout(x, r, off)", r=0.5, off=False),
    Fires("remove_dropout", X, "t, y2 = Dropout(x) y = Neg(t)", "Shape Expand Neg"),
    Stays("remove_dropout", "training", X, "y = Dropout<seed=1>(x, r, on)", r=0.5, on=True),
    Stays(
        "remove_dropout",
        "mode is an input",
        X + ", bool on",
        "y = Dropout<seed=1>(x, r, on)",
        r=0.5,
    ),
    Stays("remove_dropout", "old mask", X, "y, y2 = Dropout(x)", opset=10),
    removed("remove_cast", X, "t = Cast<to=1>(x)"),
    removed("remove_cast", X, "t = CastLike(x, k)", k=1.0),
    Stays("remove_cast", "other type", X, "y = Cast<to=11>(x)"),
    Fires("resolve_cast_like", X, "y = CastLike(x, k)", "Cast", k=1),
    removed("merge_casts", X, "d = Cast<to=11>(x) t = Cast<to=1>(d)", feeds=ODD),
    Fires("merge_casts", "int32[4] x", "t = Cast<to=7>(x) y = Cast<to=2>(t)", "Cast"),
    Stays("merge_casts", "truncates", X, "t = Cast<to=6>(x) y = Cast<to=1>(t)"),
    Stays(
        "merge_casts",
        "rounds",
        "int32[1] x",
        "t = Cast<to=1>(x) y = Cast<to=6>(t)",
        feeds=[{"x": [2**24 + 1]}],
    ),
    Stays("merge_casts", "text differs", "bool[2] x", "t = Cast<to=1>(x) y = Cast<to=8>(t)"),
    removed("remove_reshape", X, "t = Reshape(x, s)", s=[-1, 4]),
    removed("remove_reshape", X, "t = Flatten(x)"),
    removed("remove_reshape", X, "s = Shape(x) t = Expand(x, s)"),
    Stays("remove_reshape", "regroups", X, "y = Reshape(x, s)", s=[4, -1]),
    Stays(
        "remove_reshape",
        "axes of one name",
        "float[n] x, float[n] z",
        "s = Shape(z) y = Expand(x, s)",
        feeds=[{"x": [1], "z": [1, 2]}],
    ),
    Fires(
        "remove_repeat_once",
        "float[n,4] z",
        "u = Unsqueeze(x, a) t = Expand(u, k) y = Size(t)",
        "Squeeze Unsqueeze Size",
        hide_rank="z",
        a=[0],
        k=[1],
    ),
    Stays("remove_repeat_once", "adds an axis", X, "y = Expand(x, k)", k=[1, 1, 1]),
    removed("remove_transpose", X, "t = Transpose<perm=[0,1]>(x)"),
    removed("remove_transpose", "float[n] x", "t = Transpose(x)"),
    Stays("remove_transpose", "square", "float[3,3] x", "y = Transpose(x)"),
    removed("remove_slice", X, "t = Slice(x, s, e)", s=[0, -4], e=[END, 9]),
    removed("remove_slice", X, "t = Slice<starts=[0], ends=[4], axes=[1]>(x)", opset=9),
    removed("remove_slice", "float[n,4] z", "t = Slice(x, s, e)", hide_rank="z", s=[0], e=[END]),
    Stays("remove_slice", "axis may be longer", X, "y = Slice(x, s, e)", s=[0], e=[2]),
    Stays("remove_slice", "reverses", X, "y = Slice(x, s, e, a, s)", s=[-1], e=[-END], a=[1]),
    removed("remove_gather", X, "t = Gather<axis=-1>(x, i)", i=[0, 1, 2, 3]),
    Stays("remove_gather", "reorders", X, "y = Gather<axis=1>(x, i)", i=[0, 2, 1, 3]),
    Stays("remove_gather", "axis may be longer", X, "y = Gather(x, i)", i=[0]),
    removed("remove_pad", X, "t = Pad(x, p)", p=[0, 0, 0, 0]),
    removed("remove_pad", X, "t = Pad<pads=[0,0,0,0]>(x)", opset=10),
    Stays("remove_pad", "shifts", X, "y = Pad(x, p)", p=[0, 1, 0, -1]),
    removed(
        "remove_single_part", X, "u = Concat<axis=0>(x) v = Mean(u) t = Split<num_outputs=1>(v)"
    ),
    Stays("remove_single_part", "two parts", X, "y, unused = Split<axis=1, num_outputs=2>(x)"),
    removed("remove_pool", IMAGE, "t = MaxPool<kernel_shape=[1,1]>(x)"),
    Stays("remove_pool", "strides", IMAGE, "y = AveragePool<kernel_shape=[1,1], strides=[2,1]>(x)"),
    Stays("remove_pool", "indices are read", IMAGE, "y, y2 = MaxPool<kernel_shape=[1,1]>(x)"),
    removed("remove_global_pool", "float[n,2,1] x", "t = GlobalAveragePool(x)"),
    Stays("remove_global_pool", "dynamic", "float[1,2,n] x", "y = GlobalMaxPool(x)"),
    removed("remove_reduction", CUBE, "t = ReduceSum(x, a)", a=[-2]),
    removed("remove_reduction", CUBE, "t = ReduceMax<axes=[1]>(x)", opset=11),
    removed("remove_reduction", CUBE, "t = ReduceSum<noop_with_empty_axes=1>(x)"),
    Stays("remove_reduction", "drops the axis", CUBE, "y = ReduceSum<keepdims=0>(x, a)", a=[1]),
    Stays("remove_reduction", "takes magnitudes", CUBE, "y = ReduceL1(x, a)", a=[1]),
    Stays("remove_reduction", "all axes", CUBE, "y = ReduceSum(x, a)", a=np.int64([])),
    removed("remove_resize", IMAGE, 't = Resize(x, "", s)', s=[1.0] * 4),
    removed("remove_resize", IMAGE, "t = Resize(x, s)", s=[1.0] * 4, opset=10),
    Stays("remove_resize", "scale is not one", IMAGE, 'y = Resize(x, "", s)', s=[1, 1, 1, 1.25]),
    removed(
        "remove_neutral_operand",
        X,
        "u = Mul(one, x) t = Add(u, zero)",
        one=1.0,
        zero=[0.0] * 4,
        feeds=ODD,
    ),
    removed("remove_neutral_operand", X, "t = Max(x, low)", low=-INF, feeds=ODD),
    Fires(
        "remove_neutral_operand",
        X,
        "t = Sub(x, z) y = Reciprocal(t)",
        "Reciprocal",
        z=0.0,
        feeds=ODD,
    ),
    Stays("remove_neutral_operand", "negates", X, "y = Sub(zero, x)", zero=0.0),
    Stays("remove_neutral_operand", "may widen", "float[n] x", "y = Mul(x, k)", k=[1.0] * 3),
    Stays(
        "remove_neutral_operand",
        "a default",
        X + ", float k",
        "y = Mul(x, k)",
        k=1.0,
        feeds=[{"k": 2}],
    ),
    Stays("remove_neutral_operand", "zero times NaN", X, "y = Mul(x, zero)", zero=0.0, feeds=ODD),
    Stays(
        "remove_neutral_operand", "divisor", X, "t = Add(x, z) y = Reciprocal(t)", z=0.0, feeds=ODD
    ),
    Stays("remove_neutral_operand", "text", X, "t = Add(x, z) y = Cast<to=8>(t)", z=0.0, feeds=ODD),
    Stays(
        "remove_neutral_operand",
        "divisor, after it was moved",
        X,
        "t = Transpose(x) u = Add(t, z) v = Reciprocal(u) y = Transpose(v)",
        z=0.0,
        feeds=ODD,
    ),
    removed("remove_clip", X, "t = Clip(x, low, high)", low=-INF, high=INF, feeds=ODD),
    Stays("remove_clip", "bounds infinity", X, "y = Clip(x)", feeds=ODD),
    removed("remove_where", X, "t = Where(c, k, x)", c=[False] * 4, k=1.0),
    removed("remove_where", X + ", bool[4] c", "t = Where(c, x, x)"),
    Stays("remove_where", "widens", X, "y = Where(c, k, x)", c=True, k=1.0),
    Stays("remove_where", "mixed", X, "y = Where(c, x, k)", c=[True, False] * 2, k=1.0),
    removed("remove_double_negation", X, "u = Neg(x) t = Neg(u)"),
    Fires("remove_repeated_operator", X, "t = Relu(x) y = Relu(t)", "Relu", feeds=ODD),
    Stays("remove_repeated_operator", "another one", X, "t = Floor(x) y = Abs(t)"),
]


@each_of(CASES)
def test_rule(case):
    case.check()
