"""Work out from its consumers what values each input can take, and which are interesting."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from graphkiln.analysis.shapes import Dim, Facts
from graphkiln.ir import walk
from graphkiln.ir.operators import BROADCASTING, COMPARISONS, VIEWS, constant

# The elements of these operators' first input come out unchanged.
_CARRYING = VIEWS | {"Cast", "Expand", "Flatten", "Gather", "Identity", "Slice", "Split"}
_CARRYING |= {"Tile", "Transpose"}
_INDEXING = frozenset({"Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"})
# Operators whose result can be large if an input from this position on is.
_SIZED_BY = {
    **dict.fromkeys(("BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow"), 0),
    **dict.fromkeys(("MelWeightMatrix", "Range"), 0),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Col2Im", "DFT", "Expand", "OneHot"), 1),
    **dict.fromkeys(("MaxUnpool", "Pad", "Resize", "STFT", "Tile", "Upsample"), 1),
}
_MASK_NAME = re.compile("mask", re.IGNORECASE)
_VOCABULARIES = (
    "cats_int64s",
    "cats_strings",
    "int64_vocabulary",
    "keys_int64s",
    "keys_strings",
    "string_vocabulary",
)
_MAX_STEPS = 2000


@dataclass
class Role:
    """What is known about one input."""

    index_limit: int | None = None
    """It indexes an axis of this length; 0 if that length is dynamic."""
    is_mask: bool = False
    is_divisor: bool = False
    is_length: bool = False
    """It is compared with positions, so it says how much of another input is real."""
    landmarks: list[Any] = field(default_factory=list)
    """Constants that it, or something computed from it, is compared with."""
    decides: bool = False
    """The condition of an If or a Loop depends on its values."""
    sets_sizes: bool = False
    """The size of a tensor, or the length of a loop, depends on its values."""
    sizes: dict[int, int] = field(default_factory=dict)
    """Axes that are declared dynamic, but that a weight fixes."""


def find_roles(model: ir.Model) -> dict[str, Role]:
    """The role of each of the model's inputs."""
    facts = Facts.inferred(model)
    roles = {
        value: Role(is_mask=bool(_MASK_NAME.search(value.name or "")))
        for value in model.graph.inputs
    }
    for value, role in roles.items():
        for consumer, index in _consumers(value, model):
            _note(role, consumer, index, facts)
    for node in walk.nodes(model.graph):
        if node.op_type in ("If", "Loop"):
            _note_condition(node.inputs[:2], roles)
    for value in _size_sources(model) & roles.keys():
        roles[value].sets_sizes = True
    demands = dict(pair for node in reversed(model.graph) for pair in _demands(node, facts))
    for value, role in roles.items():
        for axis, size in enumerate(facts.of(value).shape or ()):
            if not isinstance(size, int) and isinstance(demanded := demands.get(size), int):
                role.sizes[axis] = demanded
    return {value.name or "": role for value, role in roles.items()}


def _size_sources(model: ir.Model) -> set[ir.Value]:
    """The values that sizes are computed from. What a subgraph or a function reads may be one."""
    pending: list[ir.Value | None] = []
    for node in walk.nodes(model.graph):
        if node.op_type in ("Loop", "Scan") or node.op_identifier() in model.functions:
            pending += node.inputs
        elif node.op_type in _SIZED_BY:
            pending += node.inputs[_SIZED_BY[node.op_type] :]
    found: set[ir.Value] = set()
    while pending:
        value = pending.pop()
        if value is not None and value not in found:
            found.add(value)
            producer = value.producer()
            if producer is not None and producer.op_type not in ("Shape", "Size"):
                pending += walk.reads(producer)
    return found


def _demands(node: ir.Node, facts: Facts) -> Iterator[tuple[Dim, Dim]]:
    """Pairs of a size, and the fixed size that `node` needs it to be."""
    shapes = [facts.of(value).shape for value in node.inputs[:2]]
    if len(shapes) < 2 or not shapes[0] or not shapes[1] or not facts.opset.is_plain(node):
        return
    a, b = shapes[0], shapes[1]
    pairs: list[tuple[Dim, Dim]] = []
    if node.op_type == "MatMul":
        pairs = [(a[-1], b[-min(len(b), 2)])]
    elif node.op_type == "Gemm" and len(a) == len(b) == 2:
        flips = [bool(facts.opset.attribute(node, name)) for name in ("transA", "transB")]
        pairs = [(a[not flips[0]], b[flips[1]])]
    elif node.op_type == "Conv" and len(a) == len(b) > 2:
        pairs = [(a[1], b[1] * facts.opset.attribute(node, "group"))]
    elif node.op_type in ("GRU", "LayerNormalization", "LSTM", "RMSNormalization", "RNN"):
        pairs = [(a[-1], b[-1])]
    elif node.op_type in ("BatchNormalization", "ConvTranspose", "InstanceNormalization"):
        pairs = list(zip(a[1:2], b, strict=False))
    elif node.op_type in BROADCASTING:
        pairs = [pair for pair in zip(a[::-1], b[::-1], strict=False) if 1 not in pair]
    for left, right in pairs:
        if isinstance(left, int) != isinstance(right, int):
            yield (right, left) if isinstance(left, int) else (left, right)


def _consumers(start: ir.Value, model: ir.Model) -> Iterator[tuple[ir.Node, int]]:
    """Each use of the elements of `start`, looking through operators that only carry them."""
    seen, pending = {start}, deque([start])
    while pending and len(seen) < _MAX_STEPS:
        for consumer, index in pending.popleft().uses():
            yield consumer, index
            onward: list[ir.Value] = []
            if (function := model.functions.get(consumer.op_identifier())) is not None:
                onward += function.inputs[index : index + 1]
            elif _carries(consumer.op_type, index):
                onward += consumer.outputs
            pending += (value for value in onward if value not in seen)
            seen.update(onward)


def _carries(kind: str, index: int) -> bool:
    return kind == "Concat" or (kind == "Where" if index else kind in _CARRYING)


def _note(role: Role, consumer: ir.Node, index: int, facts: Facts) -> None:
    kind = consumer.op_type
    others = [value for i, value in enumerate(consumer.inputs) if i != index and value is not None]
    if kind in _INDEXING and index == 1:
        limit = _axis_length(consumer, facts)
        role.index_limit = limit if role.index_limit is None else min(role.index_limit, limit)
    elif kind in ("Div", "Mod") and index == 1:
        role.is_divisor = True
    elif kind == "Cast" and consumer.attributes.get_int("to") == ir.DataType.BOOL:
        role.is_mask = True
    elif kind == "Sub" and index == 1 and _numbers(others[0]) == [1]:
        role.is_mask |= _was_cast(consumer.inputs[1])  # `1 - mask`, as attention does it
    elif kind in COMPARISONS:
        role.landmarks += _numbers(others[0])
        role.is_length |= _counts_positions(others[0])
    elif kind in ("GRU", "LSTM", "RNN") and index == 4:
        role.is_length = True
    elif kind in ("CategoryMapper", "DictVectorizer", "LabelEncoder", "OneHotEncoder"):
        for name in _VOCABULARIES:
            role.landmarks += getattr(consumer.attributes.get(name), "value", ())[:64]


def _was_cast(value: ir.Value | None) -> bool:
    producer = walk.producer(value)
    return producer is not None and producer.op_type == "Cast"


def _axis_length(consumer: ir.Node, facts: Facts) -> int:
    sizes = facts.of(consumer.inputs[0]).shape or ()
    if not consumer.op_type.endswith("ND"):
        axis = getattr(consumer.attributes.get("axis"), "value", None) or 0
        sizes = (sizes[axis],) if -len(sizes) <= axis < len(sizes) else ()
    return min((size if isinstance(size, int) else 0 for size in sizes), default=0)


def _numbers(value: ir.Value) -> list[Any]:
    tensor = constant(value)
    if tensor is None or tensor.size > 1024:
        return []
    items = tensor.numpy().reshape(-1).tolist()
    return [item.decode(errors="replace") if isinstance(item, bytes) else item for item in items]


def _counts_positions(value: ir.Value) -> bool:
    producer = value.producer()
    while producer is not None and producer.op_type in _CARRYING and producer.inputs[0]:
        producer = producer.inputs[0].producer()
    return producer is not None and producer.op_type == "Range"


def _note_condition(conditions: Any, roles: dict[ir.Value, Role]) -> None:
    """Walk up from a condition to the inputs whose values decide it."""
    pending = deque(value for value in conditions if value is not None)
    seen = set(pending)
    landmarks: list[Any] = []
    while pending and len(seen) < _MAX_STEPS:
        producer = pending.popleft().producer()
        if producer is None or producer.op_type in ("Shape", "Size"):
            continue
        sources = [value for value in walk.reads(producer) if value not in seen]
        if producer.op_type in COMPARISONS:
            landmarks += (n for v in producer.inputs if v is not None for n in _numbers(v)[:4])
        pending += sources
        seen.update(sources)
    for value, role in roles.items():
        if value in seen:
            role.decides = True
            role.landmarks += (each for each in landmarks if each not in role.landmarks)
