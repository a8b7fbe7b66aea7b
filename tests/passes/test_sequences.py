from tests.passes.cases import Fires, Stays, each_of

X, XZ = "float[n,3] x", "float[n,3] x, float[n,3] z"
LIST = "s = SequenceConstruct(x, z) "
TWO_LISTS = """e = SequenceEmpty() f = SequenceEmpty()
    y = SequenceInsert(e, x) t = SequenceInsert(f, z) y2 = SequenceInsert(t, x)"""


CASES = [
    Fires(
        "merge_sequence_insert",
        XZ,
        LIST + "t = SequenceInsert(s, z, i) y = SequenceInsert(t, x)",
        "SequenceConstruct",
        i=-2,
    ),
    Fires("merge_sequence_insert", XZ, TWO_LISTS, "SequenceConstruct SequenceConstruct"),
    Stays(
        "merge_sequence_insert",
        "computed position",
        XZ + ", int64 i",
        LIST + "y = SequenceInsert(s, x, i)",
        feeds=[{"i": 1}],
    ),
    Fires("merge_sequence_erase", XZ, LIST + "y = SequenceErase(s)", "SequenceConstruct"),
    Stays(
        "merge_sequence_erase",
        "leaves nothing",
        X,
        "s = SequenceConstruct(x) t = SequenceErase(s) y = SequenceLength(t)",
    ),
    Fires("resolve_sequence_at", XZ, LIST + "t = SequenceAt(s, i) y = Neg(t)", "Neg", i=-1),
    Stays(
        "resolve_sequence_at",
        "computed position",
        XZ + ", int64 i",
        LIST + "y = SequenceAt(s, i)",
        feeds=[{"i": 1}],
    ),
    Fires("resolve_sequence_length", XZ, LIST + "y = SequenceLength(s)", ""),
    Stays("resolve_sequence_length", "dynamic", X, "s = SplitToSequence(x) y = SequenceLength(s)"),
    Fires("resolve_sequence_concat", XZ, LIST + "y = ConcatFromSequence<axis=-1>(s)", "Concat"),
    Fires(
        "resolve_sequence_concat",
        "float[2] x",
        LIST + "y = ConcatFromSequence<axis=-1, new_axis=1>(s)",
        "Unsqueeze Concat",
        z=[1.0, 2],
    ),
    Stays(
        "resolve_sequence_concat",
        "adds nodes",
        XZ,
        LIST + "y = ConcatFromSequence<axis=-1, new_axis=1>(s)",
    ),
    Fires(
        "resolve_sequence_concat",
        XZ,
        LIST + "y = ConcatFromSequence<axis=0, new_axis=1>(s)",
        "Concat Reshape",
    ),
    Fires(
        "resolve_sequence_concat",
        "float[n,3] x, float[n,3] z",
        LIST + "y = ConcatFromSequence<axis=-2, new_axis=1>(s)",
        "Concat Reshape",
    ),
    Fires(
        "resolve_split_to_sequence",
        X,
        "s = SplitToSequence<axis=1>(x, two) y = SequenceAt(s, i)",
        "Split",
        two=2,
        i=1,
    ),
    Fires(
        "resolve_split_to_sequence",
        X,
        "s = SplitToSequence<axis=-1, keepdims=0>(x) y = SequenceAt(s, i)",
        "Split Squeeze",
        i=1,
        opset=11,
    ),
    Stays("resolve_split_to_sequence", "an output", X, "y = SplitToSequence<axis=1>(x)"),
    Stays(
        "resolve_split_to_sequence",
        "dynamic",
        X,
        "s = SplitToSequence(x) y = SequenceAt(s, i)",
        i=0,
    ),
]


@each_of(CASES)
def test_rule(case):
    case.check()
