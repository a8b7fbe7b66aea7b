"""What holds for all rules together."""

import importlib
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from graphkiln import passes
from tests.conformance.judge import assert_faithful, compiled
from tests.passes.cases import Fires, Stays

RULES = [rule.name for rule in passes.all_rules()]
CASES = [
    case
    for path in sorted(Path(__file__).parent.glob("test_*.py"))
    if path.name != Path(__file__).name
    for case in importlib.import_module(f"tests.passes.{path.stem}").CASES
]
FIRST = {case.rule: case for case in reversed(CASES) if isinstance(case, Fires)}
BOOL, INT64 = onnx.TensorProto.BOOL, onnx.TensorProto.INT64


def test_every_rule_has_a_case_where_it_fires():
    assert set(FIRST) == set(RULES)


def test_look_alikes_name_real_rules():
    assert {case.rule for case in CASES if isinstance(case, Stays)} <= set(RULES)


def test_rules_have_their_own_names_and_a_summary():
    assert len(set(RULES)) == len(RULES)
    assert all(rule.summary.endswith(".") for rule in passes.all_rules())


def scalar(name, element):
    return helper.make_tensor_value_info(name, element, [])


def as_body(graph, inputs=(), outputs=()):
    return helper.make_graph(graph.node, "body", inputs, [*outputs, *graph.output])


def in_if(model, names):
    model.graph.input.append(scalar("taken", BOOL))
    branches = {"then_branch": as_body(model.graph), "else_branch": as_body(model.graph)}
    return helper.make_node("If", ["taken"], names, **branches)


def in_loop(model, names):
    model.graph.input.append(scalar("taken", BOOL))
    body = as_body(model.graph, [scalar("turn", INT64), scalar("on", BOOL)], [scalar("off", BOOL)])
    body.node.append(helper.make_node("Not", ["on"], ["off"]))
    return helper.make_node("Loop", ["", "taken"], names, body=body)


def in_scan(model, names):
    model.graph.initializer.append(helper.make_tensor("turns", INT64, [2], [0, 1]))
    body = as_body(model.graph, [scalar("turn", INT64)])
    return helper.make_node("Scan", ["turns"], names, body=body, num_scan_inputs=1)


def in_function(model, names):
    graph = model.graph
    inputs, outputs = ([value.name for value in each] for each in (graph.input, graph.output))
    constants = [helper.make_node("Constant", [], [t.name], value=t) for t in graph.initializer]
    nodes = [*constants, *graph.node]
    model.functions.append(
        helper.make_function("local", "f", inputs, outputs, nodes, model.opset_import)
    )
    del graph.initializer[:]
    return helper.make_node("f", inputs, names, domain="local")


def fits(rule, place):
    case = FIRST[rule]
    if place is in_if:
        return True
    has_sequence = "Sequence" in case.left  # Loop and Scan can only stack tensors.
    return place is in_function or not has_sequence


PLACES = [in_if, in_loop, in_scan, in_function]


@pytest.mark.parametrize(
    ("rule", "place"), [(rule, place) for rule in FIRST for place in PLACES if fits(rule, place)]
)
def test_rules_fire_inside_bodies(rule, place):
    model, feeds = FIRST[rule].build()
    graph = model.graph
    node = place(model, [f"outer_{value.name}" for value in graph.output])
    del graph.node[:]
    graph.node.append(node)
    for value, name in zip(graph.output, node.output, strict=True):
        value.name = name
        if place in (in_loop, in_scan):
            value.type.tensor_type.shape.dim.add()
    if place in (in_if, in_loop):
        feeds = [{**feed, "taken": np.array(True)} for feed in feeds]
    result, fired = compiled(model)
    assert rule in fired
    assert_faithful(model, result, feeds[:1])
