"""The work grows in step with the graph. It is counted in calls, which no other load disturbs."""

import gc
import sys

import numpy as np
import pytest

from graphkiln import passes
from graphkiln.ir.load import load
from graphkiln.rewrite.manager import PassManager
from graphkiln.rewrite.trace import Trace
from tests.graphs import normal, write

CONSTANTS = {"zero": [0], "one": [1], "last": [-1], "k": np.float32(1.001), "w": normal(40, 40)}


def chain(step, first="t0 = Neg(x)", last="y = Neg(t{i})"):
    def make(count):
        steps = (step.format(i=i, j=i + 1) for i in range(count))
        return "y", " ".join((first, *steps, last.format(i=count)))

    return make


def fan(step, first="t = Neg(x)", join=None):
    def make(count):
        names = ", ".join(f"y{i}" for i in range(count))
        steps = " ".join(step.format(i=i) for i in range(count))
        nodes = f"{first.format(names=names.replace('y', 'p'), count=count)} {steps}"
        return (names, nodes) if join is None else ("y", f"{nodes} y = {join}({names})")

    return make


def unstack(count):
    parts = " ".join(f"p{i} = Elu<alpha={i + 1}.0>(v)" for i in range(count))
    names = ", ".join(f"p{i}" for i in range(count))
    first = f"v = ReduceSum(x) {parts} t = Concat<axis=0>({names})"
    return fan("i{i} = Constant<value_int={i}>() y{i} = Gather(t, i{i})", first)(count)


INDEX = "i{i} = Constant<value_ints=[{i}]>() "
SHAPES = {
    "identities": chain("t{j} = Identity(t{i})"),
    "transposes": chain("t{j} = Transpose(t{i})"),
    "scales": chain("t{j} = Mul(t{i}, k)"),
    "slices": chain("t{j} = Slice(t{i}, one, last)"),
    "concats": chain("t{j} = Concat<axis=0>(t{i}, x)"),
    "sizes": chain("t{j} = Add(t{i}, t0)", first="t0 = Shape(x)"),
    "inserts": chain(
        "t{j} = SequenceInsert(t{i}, x)",
        first="t0 = SequenceEmpty()",
        last="y = ConcatFromSequence<axis=0>(t{i})",
    ),
    "outputs": fan("u{i} = Elu<alpha={i}.0>(t) y{i} = Identity(u{i})"),
    "equal outputs": fan("y{i} = Abs(t)"),
    "wide concat": fan("y{i} = Identity(t)", join="Concat<axis=0>"),
    "wide split": fan(
        "y{i} = Identity(p{i})", "{names} = Split<num_outputs={count}>(x)", "Concat<axis=0>"
    ),
    "readers of a constant": fan(INDEX + "y{i} = Add(w, x)", first=""),
    "slices of a constant": fan(INDEX + "y{i} = Slice(w, i{i}, i{i})", first=""),
    "readers of a stack": unstack,
}


def optimiser_of(folder, make, count):
    outputs, nodes = make(count)
    text = f"g (float[n,m] x) => ({outputs}) {{ {nodes} }}"
    return PassManager(load(write(folder / "model.onnx", text, **CONSTANTS), folder), Trace())


def calls_to_optimise(manager):
    calls = 0

    def count(*_):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        for name in passes.PASSES:
            manager.run_pass(name, passes.PASSES[name])
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize("shape", SHAPES)
def test_four_times_the_graph_is_about_four_times_the_work(tmp_path, shape):
    small, large = (calls_to_optimise(optimiser_of(tmp_path, SHAPES[shape], n)) for n in (80, 320))
    assert large < 4.5 * small


def test_a_long_chain_of_dependent_sizes_overflows_no_stack(tmp_path, monkeypatch):
    ignored = []
    monkeypatch.setattr(sys, "unraisablehook", ignored.append)
    manager = optimiser_of(tmp_path, SHAPES["slices"], 3000)
    manager.run_pass("simplify", passes.SIMPLIFY)
    manager.finish(fix_outputs=False)
    del manager
    gc.collect()
    assert not ignored
