from tests.graphs import normal
from tests.passes.cases import END, Fires, Stays, each_of

X, XZ = "float[n,6] x", "float[n,2] x, float[n,3] z"
JOIN = "c = Concat<axis=1>(x, z) "
HALVES = "a, b = Split<axis=1, num_outputs=2>(x) "
STACK = "a = Unsqueeze(x, zero) b = Unsqueeze(z, zero) c = Concat<axis=0>(a, b) "


CASES = [
    Fires("flatten_concat", XZ, JOIN + "y = Concat<axis=-1>(z, c, x)", "Concat"),
    Fires("flatten_concat", X, HALVES + "c = Concat<axis=-1>(a, b) y = Neg(c)", "Neg"),
    Fires(
        "flatten_concat",
        X,
        "c = Concat<axis=1>(x, k) y = Neg(c)",
        "Neg",
        k=normal(3, 0),
        feeds=[{}],
    ),
    Stays("flatten_concat", "other axis", XZ, JOIN + "y = Concat<axis=0>(c, k)", k=normal(1, 5)),
    Stays("flatten_concat", "would double the parts", XZ, JOIN + "y = Concat<axis=1>(c, c)"),
    Stays("flatten_concat", "swapped", X, HALVES + "y = Concat<axis=1>(b, a)"),
    Stays("flatten_concat", "split along another axis", X, HALVES + "y = Concat<axis=0>(a, b)"),
    Fires(
        "cancel_concat_split",
        XZ,
        JOIN + "a, b = Split<axis=1>(c, s) y = Neg(a) y2 = Abs(b)",
        "Neg Abs",
        s=[2, 3],
    ),
    Fires(
        "cancel_concat_split",
        XZ,
        JOIN + "a, b = Split<axis=1, split=[2,3]>(c) y = Neg(b)",
        "Neg",
        opset=11,
    ),
    Stays(
        "cancel_concat_split", "other seam", XZ, JOIN + "y, y2 = Split<axis=1, num_outputs=2>(c)"
    ),
    Fires(
        "slice_part_of_concat",
        XZ,
        JOIN + "t = Slice(c, s, e, a) y = Neg(t)",
        "Neg",
        s=[-3],
        e=[END],
        a=[1],
    ),
    Stays(
        "slice_part_of_concat", "across the seam", XZ, JOIN + "y = Slice(c, s, e, s)", s=[1], e=[4]
    ),
    Stays(
        "slice_part_of_concat",
        "other axis",
        "float[2,2] x, float[2,3] z",
        JOIN + "y = Slice(c, s, e)",
        s=[0],
        e=[1],
    ),
    Fires(
        "gather_part_of_concat",
        "float[2] x, float[2] z",
        STACK + "t = Gather(c, i) y = Neg(t)",
        "Neg",
        zero=[0],
        i=-1,
    ),
    Stays("gather_part_of_concat", "within a part", XZ, JOIN + "y = Gather<axis=1>(c, i)", i=2),
    Fires(
        "merge_slices", X, "t = Slice(x, one, e) y = Slice(t, one, e, one)", "Slice", one=[1], e=[5]
    ),
    Fires(
        "merge_slices",
        X,
        "t = Slice(x, one, e, one, two) y = Slice(t, one, e, last)",
        "Slice",
        one=[1],
        two=[2],
        e=[END],
        last=[-1],
    ),
    Fires(
        "merge_slices",
        X,
        "t = Slice<starts=[1], ends=[3]>(x) y = Slice<starts=[1], ends=[4], axes=[1]>(t)",
        "Slice",
        opset=9,
    ),
    Stays(
        "merge_slices",
        "dynamic axis",
        X,
        "t = Slice(x, one, e) y = Slice(t, one, e)",
        one=[1],
        e=[-1],
    ),
    Stays(
        "merge_slices",
        "backwards",
        X,
        "t = Slice(x, e, one, one, e) y = Slice(t, one, e, one)",
        one=[1],
        e=[-1],
    ),
    Fires(
        "slice_and_squeeze_to_gather",
        X,
        "t = Slice(x, a, e, a) y = Squeeze(t, a)",
        "Gather",
        a=[-1],
        e=[END],
    ),
    Stays(
        "slice_and_squeeze_to_gather",
        "other axis",
        "float[1,6] x",
        "t = Slice(x, a, e, a) y = Squeeze(t, z)",
        a=[1],
        e=[2],
        z=[0],
    ),
]


@each_of(CASES)
def test_rule(case):
    case.check()
