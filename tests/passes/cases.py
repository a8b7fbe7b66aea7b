"""Rules are tested as tables of text graphs: those where a rule fires, and look-alikes that stay.

    Fires("remove_pad", "float[2] x", "t = Pad(x, p)  y = Neg(t)", "Neg", p=[0, 0])

A case gives the inputs, the nodes and the constants. Every value whose name starts with `y` is an
output. Python floats are float32 and integers int64. Dynamic sizes are tried at 3, 1 and 0.
"""

import re

import numpy as np
import onnx
import pytest

from tests.conformance.judge import assert_faithful, assert_settled, compiled, try_run
from tests.conformance.observed import assert_facts_hold
from tests.graphs import parse, run

INF = float("inf")
END = 2**63 - 1
SPECIALS = np.float32([np.nan, np.inf, -np.inf, -0.0, 0.0, -1.5, 2.5, 70])


def _array(value):
    array = np.asarray(value)
    is_python_float = array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic)
    return array.astype(np.float32) if is_python_float else array


class Case:
    """A model and its feeds. `feeds` gives some inputs by hand; `after` is further model text."""

    def __init__(self, inputs, nodes, *, opset=18, feeds=(), after="", hide_rank="", **constants):
        self.inputs, self.nodes, self.opset, self.after = inputs, nodes, opset, after
        self.given, self.hide_rank = feeds, hide_rank
        self.constants = {name: _array(value) for name, value in constants.items()}

    def build(self):
        """The model, with the types of its outputs filled in, and the feeds on which it runs."""
        outputs = list(dict.fromkeys(re.findall(r"\by\w*", self.nodes)))
        nodes = self.nodes
        if self.hide_rank:  # Squeeze without axes has a rank that depends on the sizes.
            nodes = f"x = Squeeze({self.hide_rank}) {nodes}"
        header = f'<ir_version: 10, opset_import: ["" : {self.opset}, "local" : 1]>'
        text = f"{header} g ({self.inputs}) => ({', '.join(outputs)}) {{ {nodes} }} {self.after}"
        model = parse(text, **self.constants)
        feeds = [self._feed(model, 3, given) for given in self.given]
        feeds = feeds or [self._feed(model, size, {}) for size in (3, 1, 0)]
        for value, result in zip(model.graph.output, run(model, feeds[0]), strict=True):
            value.type.CopyFrom(_type_of(result))
        return model, [feed for feed in feeds if self.given or try_run(model, feed) is not None]

    def _feed(self, model, size, given):
        rng, feed = np.random.default_rng(size), {}
        for value in model.graph.input:
            tensor = value.type.tensor_type
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            shape = [d.dim_value if d.HasField("dim_value") else size for d in tensor.shape.dim]
            if value.name in given:
                feed[value.name] = np.asarray(given[value.name], dtype)
            elif value.name not in self.constants:
                data = rng.integers(-16, 17, shape) / (4 if dtype.kind == "f" else 1)
                feed[value.name] = np.asarray(data > 0 if dtype.kind == "b" else data).astype(dtype)
        return feed

    def compile(self):
        """Check all that must hold of any compile; return the result and the firing counts."""
        model, feeds = self.build()
        result, fired = compiled(model)
        assert_faithful(model, result, feeds)
        assert_settled(result)
        assert_facts_hold(model, feeds)
        return result, fired


def _type_of(result):
    if isinstance(result, list):
        return onnx.helper.make_sequence_type_proto(_type_of(result[0]))
    element = onnx.helper.np_dtype_to_tensor_dtype(result.dtype)
    return onnx.helper.make_tensor_type_proto(element, [None] * result.ndim)


def operators(model):
    """The operators of the model in order, with those of subgraphs and functions."""

    def within(nodes):
        for node in nodes:
            if node.op_type != "Constant":
                yield node.op_type
            for attribute in sorted(node.attribute, key=lambda each: each.name):
                yield from within(attribute.g.node)

    return " ".join(within(n for body in (model.graph, *model.functions) for n in body.node))


class Fires(Case):
    """`rule` fires, and the operators `left` remain."""

    def __init__(self, rule, inputs, nodes, left, **details):
        super().__init__(inputs, nodes, **details)
        self.rule, self.left, self.label = rule, left, f"{rule} fires"

    def check(self):
        result, fired = self.compile()
        assert self.rule in fired, fired
        assert operators(result) == self.left


class Stays(Case):
    """`rule` does not fire, for the reason `why`."""

    def __init__(self, rule, why, inputs, nodes, **details):
        super().__init__(inputs, nodes, **details)
        self.rule, self.label = rule, f"{rule} stays: {why}"

    def check(self):
        _, fired = self.compile()
        assert self.rule not in fired


def each_of(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.label)
