"""Turn data into patterns, or say where it is at fault."""

import graphlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from graphkiln.errors import suggest
from graphkiln.pattern_format import vocabulary
from graphkiln.pattern_format.data import (
    ANONYMOUS,
    MAX_OPERANDS,
    NAME,
    Pattern,
    PatternFile,
    PatternNode,
)

Place = tuple[str | int, ...]

_FIELDS = {2: ["patterns"], 4: list(Pattern.model_fields), 6: list(PatternNode.model_fields)}
_EXPECTED = {
    "op": "an operator's name, or a list of them",
    "dtype": "an element type, or a list of them",
    "inputs": "a list of names, numbers and nulls",
    "attributes": "names with numbers, texts, or lists of those",
    "value": "a number or a list of numbers",
    "one_of": "a list of names",
    "shape": "a list of sizes, names and nulls",
}


class PatternFault(ValueError):
    """What is wrong, and the keys that lead there from the top of a pattern file."""

    def __init__(self, place: Place, reason: str) -> None:
        steps = (f"[{key}]" if isinstance(key, int) else f".{key[:64]}" for key in place)
        super().__init__(f"{''.join(steps).removeprefix('.')}: {reason}")
        self.place = place


def parse(data: object) -> tuple[Pattern, ...]:
    """Check a file's content, a list of patterns, or a single one."""
    if isinstance(data, Pattern) or (isinstance(data, Mapping) and "nodes" in data):
        data = [data]
    whole = data if isinstance(data, Mapping) else {"patterns": data}
    try:
        patterns = PatternFile.model_validate(whole).patterns
    except ValidationError as error:
        faults = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        raise _explained(faults, whole) from None
    for index, pattern in enumerate(patterns):
        _check_pattern(pattern, ("patterns", index, "nodes"))
    return patterns


def _explained(faults: Sequence[Mapping[str, Any]], data: Any) -> PatternFault:
    first = faults[0]
    fault = next((f for f in faults if f["type"] == "too_long"), first)
    fault = fault if fault["loc"][:5] == first["loc"][:5] else first
    place: list[str | int] = []
    for key in fault["loc"]:  # The location also names the members of unions.
        in_list = isinstance(data, list | tuple) and isinstance(key, int)
        if in_list or (isinstance(data, Mapping) and key in data):
            place.append(key)
            data = data[key]
    kind, reason = fault["type"], fault["msg"][0].lower() + fault["msg"][1:]
    if kind == "extra_forbidden":
        known = _FIELDS.get(len(place) + 1, [])
        hint = suggest(str(place[-1]), known, f"the fields are {', '.join(known)}")
        reason = f"there is no such field; {hint}"
    elif kind == "missing":
        place, reason = [*place, fault["loc"][-1]], "it is missing"
    elif kind == "too_long":
        reason = f"it has over {fault['ctx']['max_length']} entries, which is the limit"
    elif fault["loc"][-1] == "[key]":
        reason = "a name is up to 64 letters, digits and underscores, and starts with no digit"
    elif len(place) > 4 and place[4] in _EXPECTED:
        reason = f"expected {_EXPECTED[str(place[4])]}"
    elif kind in ("model_type", "dict_type", "tuple_type"):
        reason = "expected a list" if kind == "tuple_type" else "expected a mapping"
    return PatternFault(tuple(place), reason)


def _check_pattern(pattern: Pattern, place: Place) -> None:
    nodes = pattern.nodes
    if ANONYMOUS in nodes:
        raise PatternFault((*place, ANONYMOUS), "this name stands for anything; choose another")
    if sum(len(node.inputs) + len(node.one_of or ()) for node in nodes.values()) > MAX_OPERANDS:
        raise PatternFault(place, f"they have over {MAX_OPERANDS} inputs, which is the limit")
    for name, node in nodes.items():
        _check_node(node, (*place, name))
        for field, texts in (("inputs", node.inputs), ("one_of", node.one_of or ())):
            for index, text in enumerate(texts):
                if isinstance(text, str):
                    _check_reference(text, nodes, (*place, name, field, index))
    reads = {name: nodes[name].reads for name in sorted(nodes)}
    try:
        order = list(graphlib.TopologicalSorter(reads).static_order())
    except graphlib.CycleError as error:
        cycle = error.args[1]
        raise PatternFault((*place, cycle[0]), f"it reads itself: {' -> '.join(cycle)}") from None
    if len(roots := pattern.roots) > 1:
        wildcards = [name for name in order if name not in nodes]
        near = [(root, hint) for root in roots if (hint := suggest(root, wildcards, ""))]
        hint = f", or a misspelt input: {near[0][1].split()[-1][:-1]}" if near else ""
        reason = f"nothing reads {' or '.join(map(repr, roots))}, but a pattern has one result"
        raise PatternFault((*place, near[0][0] if near else roots[0]), reason + hint)
    is_operator: dict[str, bool] = {}
    for name in order:
        node = nodes.get(name, PatternNode())
        stand_ins = node.inputs[:1] if node.op and node.optional else node.one_of or ()
        is_operator[name] = bool(node.op or (node.one_of and not node.optional)) and all(
            is_operator.get(str(each), False) for each in stand_ins
        )
    if not is_operator[roots[0]]:
        raise PatternFault((*place, roots[0]), "the result must always be that of an operator")


def _check_reference(text: str, nodes: Mapping[str, PatternNode], place: Place) -> None:
    if not re.fullmatch(f"{NAME}(:[0-9]{{1,3}})?", text):
        raise PatternFault(place, f"{text!r} is neither a name nor NAME:N")
    name, _, output = text.partition(":")
    if output and (name not in nodes or not nodes[name].op or nodes[name].optional):
        raise PatternFault(place, f"{name!r} is not an operator that is always there")
    if output and (nodes[name].dtype or nodes[name].shape is not None):
        reason = f"the dtype and shape of {name!r} are of its first output; put them on a one_of"
        raise PatternFault(place, reason)


def _check_node(node: PatternNode, place: Place) -> None:
    is_constant = node.constant or node.value is not None
    if (node.op is not None) + is_constant + (node.one_of is not None) > 1:
        raise PatternFault(place, "a node has only one of op, one_of, and constant or value")
    for field in ("domain", "inputs", "attributes", "commutative"):
        if node.op is None and getattr(node, field) != PatternNode.model_fields[field].default:
            raise PatternFault((*place, field), "this needs an op")
    if node.op and node.optional and (not node.inputs or node.inputs[0] is None):
        raise PatternFault((*place, "optional"), "this needs a first input to stand in for it")
    if node.commutative and len(node.inputs) != 2:
        raise PatternFault((*place, "commutative"), "this needs two inputs")
    for index, size in enumerate(node.shape or ()):
        if isinstance(size, float) or (isinstance(size, int) and size < 0):
            raise PatternFault(
                (*place, "shape", index), "a size is a whole number, or null for any"
            )
    for keys, reason in vocabulary.faults(node):
        raise PatternFault((*place, *keys), reason)
