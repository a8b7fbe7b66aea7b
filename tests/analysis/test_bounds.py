import numpy as np
import pytest

from tests.graphs import normal
from tests.rewrite.engine import open_editor

CONSTANTS = {
    "table": normal(9, 4),
    "w": normal(4, 4),
    "gain": normal(4),
    "zero": np.float32(0),
    "three": np.float32(3),
    "tiny": np.float32(1e-5),
    "huge": np.float32(3e38),
    "low": np.float32(-np.inf),
}
BLOCK = """n{0} = LayerNormalization(e{0}, gain) q{0} = MatMul(n{0}, w) k{0} = Transpose(q{0})
    s{0} = MatMul(q{0}, k{0}) p{0} = Softmax(s{0}) m{0} = MatMul(p{0}, q{0})
    e{1} = Add(e{0}, m{0}) """


@pytest.mark.parametrize(
    ("nodes", "is_finite"),
    [
        ("y = Neg(e0)", True),
        ("".join(BLOCK.format(n, n + 1) for n in range(12)) + "y = Neg(e12)", True),
        ("y = Cast<to=1>(ids)", True),
        ("y = Pow(e0, three)", True),
        ("y = Pow(e0, tiny)", False),
        ("s = Mul(e0, e0) a = Add(s, tiny) r = Sqrt(a) y = Div(e0, r)", True),
        ("s = Softmax(x) n = IsNaN(s) y = Where(n, zero, s)", True),
        ("y = Sigmoid(x)", False),
        ("y = Mul(e0, huge)", False),
        ("y = Reciprocal(e0)", False),
        ("y = Sqrt(e0)", False),
        ("y = Exp(e0)", False),
        ("y = ReduceMax(e0)", False),
        ("c = Less(x, zero) y = Where(c, low, e0)", False),
        ("c = Cast<to=1>(ids) y = LayerNormalization(c, gain)", False),
    ],
)
def test_what_is_proven_finite(nodes, is_finite, tmp_path):
    text = f"g (int64[n] ids, float[n,4] x) => (y) {{ e0 = Gather(table, ids) {nodes} }}"
    editor = open_editor(tmp_path, text, **CONSTANTS)
    assert editor.bounds.is_within(editor.root.outputs[0]) == is_finite
