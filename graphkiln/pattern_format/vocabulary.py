"""The operators, attributes and element types that a pattern may name, in any opset.

onnx is imported on first use: a service needs its schemas only once a request has patterns.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, cast

from graphkiln.errors import suggest
from graphkiln.pattern_format.data import PatternNode

if TYPE_CHECKING:
    from onnx.defs import OpSchema

Fault = tuple[tuple[str, ...], str]

_SPELLINGS = {"float32": "float", "float64": "double"}
_KINDS: Mapping[str, tuple[str, tuple[type, ...]]] = {
    "INT": ("whole number", (int,)),
    "FLOAT": ("number", (int, float)),
    "STRING": ("text", (str,)),
}


def element_type(name: str) -> int:
    """The number that ONNX gives the type of this name; 0 if there is none."""
    return _element_types().get(_SPELLINGS.get(name.lower(), name.lower()), 0)


@functools.cache
def _element_types() -> Mapping[str, int]:
    import onnx

    return {name.lower(): number for name, number in onnx.TensorProto.DataType.items() if number}


@functools.cache
def _schemas() -> Mapping[str, Mapping[str, Sequence[OpSchema]]]:
    import onnx

    found: dict[str, dict[str, list[OpSchema]]] = {"": defaultdict(list)}
    found["ai.onnx.ml"] = defaultdict(list)
    for schema in onnx.defs.get_all_schemas_with_history():
        if schema.domain in found:
            found[schema.domain][schema.name].append(schema)
    return found


def domain_of(node: PatternNode) -> str:
    """The node's domain, as a loaded graph spells it."""
    return "" if node.domain == "ai.onnx" else node.domain


def faults(node: PatternNode) -> Iterator[Fault]:
    """What is unknown or cannot be, each with its field. Other domains are taken on trust."""
    for name in node.dtypes:
        if not element_type(name):
            hint = suggest(
                name, [*_SPELLINGS, *_element_types()], "write float32, int64 or the like"
            )
            yield ("dtype",), f"there is no element type {name!r}; {hint}"
    operators = _schemas().get(domain_of(node))
    for name in node.operators if operators is not None else ():
        assert operators is not None
        if name not in operators:
            same = [each for each in operators if each.lower() == name.lower()]
            hint = suggest(same[0] if same else name, operators, "give the domain of a custom one")
            yield ("op",), f"there is no operator {name!r}; {hint}"
        elif name == "Constant":
            yield ("op",), "write `constant: true` for a constant"
        else:
            yield from _operator_faults(node, operators[name])


def _operator_faults(node: PatternNode, versions: Sequence[OpSchema]) -> Iterator[Fault]:
    import onnx

    op_type = versions[0].name
    kinds = defaultdict(set)
    for schema in versions:
        for name, attribute in schema.attributes.items():
            kinds[name].add(onnx.AttributeProto.AttributeType.Name(int(cast(int, attribute.type))))
    if any("GRAPH" in each for each in kinds.values()):
        yield ("op",), f"{op_type} holds subgraphs, and cannot be a part of a pattern"
    if len(node.inputs) > (most := max(schema.max_input for schema in versions)):
        yield ("inputs",), f"{op_type} takes at most {most}"
    for name, value in node.attributes.items():
        if name not in kinds:
            hint = suggest(name, kinds, f"it has {', '.join(sorted(kinds)) or 'none'}")
            yield ("attributes", name), f"{op_type} has no attribute {name!r}; {hint}"
        elif not any(_fits(value, kind) for kind in kinds[name]):
            kind = min(kinds[name])
            if (known := _KINDS.get(kind.removesuffix("S"))) is None:
                yield ("attributes", name), f"an attribute of type {kind} cannot be matched"
            else:
                wanted = f"a list of {known[0]}s" if kind.endswith("S") else f"a {known[0]}"
                yield ("attributes", name), f"expected {wanted}"


def _fits(value: object, kind: str) -> bool:
    _, types = _KINDS.get(kind.removesuffix("S"), ("", ()))
    if kind.endswith("S"):
        return isinstance(value, tuple) and all(isinstance(each, types) for each in value)
    return isinstance(value, types)
