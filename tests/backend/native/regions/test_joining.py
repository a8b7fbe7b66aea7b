"""Which nodes make a region, and that a region does what they did."""

import os
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

from graphkiln.ir import protos, regions
from graphkiln.ort.profiler import profile
from graphkiln.runtime.manifest import SessionSpec
from tests.backend.native.cases import ints
from tests.backend.native.libraries import Batch, assert_same_bits, graph, open_with
from tests.backend.native.test_bodies import MODELS as BODIES
from tests.graphs import normal

X, Y, W = "float[n,64] x", "float[?,?] y", {"w": normal(64, 64) / 8}
LAYERS = 12
CHAIN = " ".join(f"m{n} = MatMul(x{n}, w) x{n + 1} = Softmax(m{n})" for n in range(LAYERS))
MODELS = {
    **{name: BODIES[name] for name in ("shared weights", "nested", "loop")},
    "chain": graph("float[n,64] x", f"x0 = Softmax(x) {CHAIN} y = ReduceSum(x{LAYERS})", **W),
    "shape arithmetic": graph(
        X,
        "m = MatMul(x, w) s = Shape(m) r = Gather(s, a) d = Mul(r, b) to = Concat <axis=0> (d, c) "
        "v = Reshape(m, to) p = Softmax(v) y = Transpose(p)",
        Y,
        **W | ints(a=[0], b=[2], c=[-1]),
    ),
    "a node of ONNX Runtime's": graph(
        X,
        "m = MatMul(x, w) p = Softmax(m) v = Flatten <axis=0> (p) h = Hardmax(v) q = Softmax(h) "
        "y = Softmax(q)",
        **W,
    ),
    "a view outlives its tensor": graph(
        X,
        "p = Softmax(x) v = Flatten <axis=0> (p) e = Exp(p) q = Softmax(e) r = Softmax(v) "
        "t = Softmax(q) y = Softmax(r)",
        "y t",
    ),
    "work in place": graph(
        X, "p = Softmax(x) e = Exp(p) q = Softmax(e) f = Sub(q, e) y = Softmax(f)"
    ),
    "a change of layout": graph(
        X,
        "p = Softmax(x) v = Reshape(p, to) a = Conv(v, k) e = Exp(a) f = Flatten(e) q = Softmax(f) "
        "u = Reshape(q, to) s = Softmax(u) t = Neg(s) b = Conv(t, k) d = Conv(t, j) y = Mul(b, d)",
        k=normal(16, 16, 1) / 4,
        j=normal(16, 16, 1, seed=1),
        **ints(to=[-1, 16, 4]),
    ),
    "a branch returns a constant": graph(
        f"{X}, bool c",
        "y = If(c) <then_branch = g () => (float[1,1] k) <float[1,1] k = {2}> {}, "
        "else_branch = g () => (float[?,?] r) { r = Softmax(x) }>",
        Y,
    ),
    "an output is read again": graph(X, "p = Softmax(x) e = Exp(p) y = Softmax(e)", "y p"),
    "look-up": graph(f"{X}, int64[1] i", "p = Softmax(x) g = Gather(p, i) y = Softmax(g)"),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    batch = Batch(tmp_path_factory.mktemp("regions"))
    return {name: batch.add(model) for name, model in MODELS.items()}


def feed_for(session, rows):
    feed = {"x": normal(rows, 64), "c": np.array(rows % 2 == 1), "k": np.array(rows % 4)}
    return {each.name: (feed | ints(i=[0]))[each.name] for each in session.get_inputs()}


@pytest.mark.parametrize(
    ("name", "operators"),
    [
        ("chain", "Region"),
        ("shape arithmetic", "Region"),
        ("shared weights", "Region"),
        ("nested", "Region"),
        ("loop", "Loop Region"),
        ("a node of ONNX Runtime's", "Region Flatten Hardmax Region"),
    ],
)
def test_runs_of_nodes_become_one_and_come_apart_again(made, name, operators):
    def work(model):
        return sorted((n.op_type, *n.input, *n.output) for n in protos.nodes(model))

    joined = protos.read_graph(made[name].joined()[0])
    assert [node.op_type for node in protos.nodes(joined)] == operators.split()
    assert regions.expand(joined)
    assert work(joined) == work(protos.read_graph(made[name].path))


@pytest.mark.parametrize("name", MODELS)
def test_a_region_gives_the_bits_of_its_nodes(made, name):
    regions.expand(model := onnx.load(made[name].joined()[0]))
    apart = open_with(made[name].batch.library(), model.SerializeToString())
    joined = made[name].joined_session(threads=2)
    for rows in (1, 6, 3001, 3):  # The third outgrows the arena's first mapping.
        feed = feed_for(apart, rows)
        given = feed["x"].copy()
        for want, have in zip(apart.run(None, feed), joined.run(None, feed), strict=True):
            assert_same_bits(want, have)
        assert_same_bits(given, feed["x"])


def test_threads_can_share_a_session(made):
    session = made["chain"].joined_session()
    feeds = [feed_for(session, rows) for rows in (1, 300, 17, 64)]
    wanted = [session.run(None, feed) for feed in feeds]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda feed: session.run(None, feed), feeds * 25)) == wanted * 25


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_the_arena_holds_two_tensors_keeps_its_pages_and_goes_with_the_session(made, tmp_path):
    # All sessions of one library share their arenas.
    library = shutil.copy(made["chain"].batch.library(), tmp_path)
    session = open_with(library, str(made["chain"].joined()[0]))
    feed = feed_for(session, 40_000)
    size, before = feed["x"].nbytes, resident_bytes()
    session.run(None, feed)
    faults = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    session.run(None, feed)
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - faults < 10
    used = resident_bytes()
    assert used - before < 2.9 * size
    del session
    assert used - resident_bytes() > 1.5 * size


def test_a_run_that_fails_says_why_and_spoils_no_other(made):
    session = made["look-up"].joined_session()
    wanted = session.run(None, feed := feed_for(session, 50))
    with pytest.raises(Exception, match="Gather: an index is out of bounds"):
        session.run(None, feed | ints(i=[50]))
    assert_same_bits(wanted[0], session.run(None, feed)[0])


def test_damaged_attributes_give_errors(made):
    path, _ = made["shape arithmetic"].joined()
    model, feed = onnx.load(path), {"x": normal(5, 64)}
    (operands,) = (each.ints for each in model.graph.node[0].attribute if each.name == "operands")
    refused = 0
    for place, number in enumerate(list(operands)):
        for operands[place] in (number + 1, -1, -(2**40), 2**40):
            try:
                open_with(made["chain"].batch.library(), model.SerializeToString()).run(None, feed)
            except Exception:
                refused += 1
        operands[place] = number
    assert refused > 3 * len(operands)


@pytest.mark.parametrize("name", ["nested", "shape arithmetic", "loop"])
def test_a_profile_lists_the_nodes_that_ran_inside_a_region(made, name):
    def nodes_that_ran(path):
        spec = SessionSpec(path.name, library=str(made[name].batch.library()))
        (run,) = profile(path.parent, spec, [feed_for(made[name].session(), 3)])
        return {each.operator for each in run}

    joined = nodes_that_ran(made[name].joined()[0])
    assert len(joined) > 2
    assert joined == nodes_that_ran(made[name].path)
