import numpy as np
import pytest

import graphkiln
from tests.graphs import normal, write

TEXT = """g (float[n,4] x, bool c, bool d) => (int64[?] y) {
    y = If (c) <then_branch = a () => (int64[?] p) { p = Shape (x) },
        else_branch = b () => (int64[?] q) {
            q = If (d) <then_branch = e () => (int64[?] u) { u = Shape <start = 1> (x) },
                else_branch = f () => (int64[?] v) { v = Shape <end = 1> (x) }> }> }"""


@pytest.mark.parametrize("native", [True, False])
def test_a_nested_branch_may_fold_to_a_constant(native, tmp_path):
    model = write(tmp_path / "m.onnx", TEXT)
    assert not graphkiln.compile(model, tmp_path / "out", native=native, measure=False).blamed
    session = graphkiln.load_session(tmp_path / "out", fallback=False)
    for d, sizes in ((True, [4]), (False, [3])):
        feed = {"x": normal(3, 4), "c": np.array(False), "d": np.array(d)}
        assert session.run(None, feed)[0].tolist() == sizes
