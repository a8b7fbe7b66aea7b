"""Hold what shape inference says about a model against real runs of it."""

import math
import tempfile
from pathlib import Path

import numpy as np
import onnx

from graphkiln.analysis.shapes import Facts, dims
from graphkiln.ir.load import load
from tests.graphs import run


def infer(model):
    """The fact about each input and node output of the main graph, by name."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        path.write_bytes(model.SerializeToString())
        loaded = load(path, Path(folder)).model
        facts = Facts.of_model(loaded)
        facts.infer_graph(loaded.graph)
        values = [*loaded.graph.inputs, *(v for node in loaded.graph for v in node.outputs)]
        return {value.name: facts.of(value) for value in values if value.name}


def assert_facts_hold(model, feeds):
    """Check types, ranks, sizes, equalities between sizes and contents; return the facts."""
    facts = infer(model)
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    listed = {each.name for each in (*model.graph.input, *model.graph.output)}
    exposed.graph.output.extend(onnx.ValueInfoProto(name=n) for n in facts if n not in listed)
    for feed in feeds:
        names = (each.name for each in exposed.graph.output)
        actual = {**feed, **dict(zip(names, run(exposed, feed), strict=True))}
        claims = []
        for name, value in actual.items():
            if name in facts:
                claims += _check_kind(name, facts[name], value)
        _check_numbers(claims)
    return facts


def _check_kind(name, fact, value):
    """Check type and rank, and return each claimed integer beside the real one."""
    if isinstance(value, list):
        assert not fact.is_tensor or fact.dtype is None, name
    if not isinstance(value, np.ndarray | np.generic) or not fact.is_tensor:
        return []
    if fact.dtype is not None and fact.dtype.numpy().isbuiltin == 1:
        assert (
            value.dtype.kind in "OU"
            if fact.dtype.is_string()
            else value.dtype == fact.dtype.numpy()
        ), name
    assert value.ndim >= fact.least_rank, name
    if fact.shape is None:
        return []
    assert value.ndim == fact.rank, name
    pairs = list(zip(fact.shape, value.shape, strict=True))
    if fact.content is not None:
        pairs += zip(fact.content, map(int, value.flat), strict=True)
    return [(name, claimed, real) for claimed, real in pairs]


def _check_numbers(claims):
    seen, atoms = {}, {}
    for name, claimed, real in claims:
        expected = claimed if isinstance(claimed, int) else seen.setdefault(claimed, real)
        assert expected == real, name
        assert real >= 0 or not dims.at_least(claimed, 0), name
        if dims.key_of(claimed):
            (((atom, _),),) = claimed.terms
            atoms[atom] = real
    for name, claimed, real in claims:
        terms = {} if isinstance(claimed, int) else claimed.terms
        if terms and all(atom in atoms for monomial in terms for atom, _ in monomial):
            parts = (c * math.prod(atoms[a] ** p for a, p in m) for m, c in terms.items())
            assert sum(parts) == real, name
