"""Work out from its consumers what values each input can take, and which are interesting."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.shapes import Facts
from graphkiln.analysis.shapes.fact import is_static
from graphkiln.ir import walk
from graphkiln.ir.operators import COMPARISONS, MEASURING, VIEWS, constant, is_random

# The elements of these operators' first input come out unchanged.
_CARRYING = VIEWS | {"Cast", "Expand", "Flatten", "Gather", "Identity", "Slice", "Split"}
_CARRYING |= {"ArrayFeatureExtractor", "Imputer", "OptionalGetElement", "StringNormalizer"}
_CARRYING |= {"Tile", "Transpose"}
_INDEXING = frozenset({"Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"})
# Operators whose result can be large if an input from this position on is.
_SIZED_BY = {
    **dict.fromkeys(("BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow"), 0),
    **dict.fromkeys(("MelWeightMatrix", "Range"), 0),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Col2Im", "DFT", "Expand", "OneHot"), 1),
    **dict.fromkeys(("MaxUnpool", "Pad", "Resize", "STFT", "Tile", "Upsample"), 1),
}
# Operators whose input at this position is a list of sizes, or a count.
_TAKES_SIZES = {"ConstantOfShape": 0, "Expand": 1, "Resize": 3, "Tile": 1, "TopK": 1}
_MASK_NAME = re.compile("mask", re.IGNORECASE)
_POSITION_NAME = re.compile("position_ids|cache_position", re.IGNORECASE)
# The attributes that hold what an operator looks its input up in, or compares it with.
_MARK_ATTRIBUTES = frozenset(
    {"cats_int64s", "cats_strings", "int64_vocabulary", "keys_floats", "keys_int64s", "max", "min"}
    | {"keys_strings", "keys_tensor", "pool_int64s", "pool_strings", "replaced_value_float"}
    | {"replaced_value_int64", "stopwords", "string_vocabulary", "threshold"}
)
_COMPARING = COMPARISONS | {"Clip", "Max", "Min"}
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)
_MAX_STEPS = 2000
_MAX_MARKS = 4096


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
    is_size: bool = False
    """Its values are the sizes of a tensor, so they are whole and positive."""
    is_position: bool = False
    is_converted: bool = False
    """It is cast to floats."""
    columns: dict[int, list[float]] = field(default_factory=dict)
    """The thresholds of decision trees, by the position on its last axis."""

    @property
    def is_data(self) -> bool:
        """Whether any value will do."""
        is_special = self.is_mask or self.is_length or self.is_position or self.sets_sizes
        return not is_special and self.index_limit is None


class Sources(NamedTuple):
    """What a condition is computed from."""

    by_value: set[ir.Value]
    """The model's inputs whose values it depends on."""
    is_measured: bool
    """Whether it depends on the size of some tensor."""
    is_random: bool
    landmarks: list[Any]
    """The constants on the way: first those that something is compared with."""


class _Use(NamedTuple):
    """A node that reads `scale * input + offset`."""

    consumer: ir.Node
    position: int
    scale: Any = 1
    offset: Any = 0

    @property
    def is_direct(self) -> bool:
        return bool(np.all(self.scale == 1) and np.all(self.offset == 0))

    def undo(self, mark: Any, column: int = 0) -> Any:
        """The input for which the node reads `mark`."""
        if isinstance(mark, str) or self.is_direct:
            return mark
        scale, offset = (np.take(each, column, mode="wrap") for each in (self.scale, self.offset))
        return float((mark - offset) / scale)


def find_roles(facts: Facts) -> dict[str, Role]:
    """The role of each of the model's inputs."""
    model, roles = facts.model, {}
    for value in model.graph.inputs:
        role = roles[value] = Role(is_mask=bool(_MASK_NAME.search(value.name or "")))
        role.is_position = bool(_POSITION_NAME.search(value.name or ""))
        for use in _uses(value):
            _note_landmarks(role, use)
            if use.is_direct:
                _note(role, use.consumer, use.position, facts)
        role.landmarks = list(dict.fromkeys(role.landmarks))[:_MAX_MARKS]
    owners = owners_in(model.graph)
    for node in dict.fromkeys(owners.values()):
        if node.op_type in ("If", "Loop"):
            sources = sources_of(node.inputs[:2], owners, facts, constants=False)
            for role in (roles[value] for value in sources.by_value):
                role.decides = True
                role.landmarks = list(dict.fromkeys(sources.landmarks + role.landmarks))
    for value in size_sources(model) & roles.keys():
        roles[value].sets_sizes = True
    return {value.name or "": role for value, role in roles.items()}


def owners_in(graph: ir.Graph) -> dict[ir.Graph, ir.Node]:
    """The node that each subgraph belongs to."""
    return {inner: node for node in walk.nodes(graph) for inner in walk.subgraphs(node)}


def size_sources(model: ir.Model) -> set[ir.Value]:
    """The values that sizes are computed from. What a loop or a function reads may be one."""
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


def _uses(start: ir.Value) -> Iterator[_Use]:
    """Each use of the elements of `start`, looking through operators that carry or scale them."""
    seen, pending = {start}, deque([(start, 1, 0)])
    while pending and len(seen) < _MAX_STEPS:
        value, scale, offset = pending.popleft()
        for consumer, index in value.uses():
            yield _Use(consumer, index, scale, offset)
            if (line := _line(consumer, index)) is not None:
                onward = [each for each in consumer.outputs if each not in seen]
                if len({np.size(each) for each in (scale, offset, *line)} - {1}) < 2:
                    after = scale * line[0], offset * line[0] + line[1]
                    pending += ((each, *after) for each in onward)
                    seen.update(onward)


def _line(node: ir.Node, index: int) -> tuple[Any, Any] | None:
    """The scale and the offset that `node` applies to its input at `index`, if it does no more."""
    kind = node.op_type
    if _carries(kind, index):
        return 1, 0
    if kind == "Scaler":
        scale, offset = (np.array(_attribute(node, name) or [1]) for name in ("scale", "offset"))
        return (scale, -offset * scale) if scale.all() and offset.size == scale.size else None
    if kind not in ("Add", "Div", "Mul", "Sub") or len(node.inputs) != 2:
        return None
    other = np.array(_numbers(node.inputs[1 - index]), np.float64)
    if not other.size or not (np.abs(other) < 1e30).all():
        return None
    if kind in ("Add", "Sub"):
        return (1, other) if kind == "Add" else (-1, other) if index else (1, -other)
    if not (np.abs(other) > 1e-30).all() or (kind == "Div" and index):
        return None
    return (other if kind == "Mul" else 1 / other), 0


def _note_landmarks(role: Role, use: _Use) -> None:
    node = use.consumer
    if node.op_type.startswith("TreeEnsemble"):
        names = "nodes_values", "nodes_values_as_tensor", "nodes_splits"
        thresholds = [each for name in names for each in _attribute(node, name)]
        modes = _attribute(node, "nodes_modes")
        splits = zip(_attribute(node, "nodes_featureids"), thresholds, modes, strict=False)
        for column, threshold, mode in splits:
            if mode != "LEAF" and len(marks := role.columns.setdefault(column, [])) < _MAX_MARKS:
                marks.append(use.undo(threshold, column))
    elif node.op_type in _COMPARING or node.domain or node.op_type == "StringNormalizer":
        others = [value for value in node.inputs if node.op_type in _COMPARING]
        role.landmarks += (use.undo(mark) for mark in marks_of(node, others))
    elif node.op_type == "TfIdfVectorizer":
        role.landmarks += marks_of(node, [])


def marks_of(node: ir.Node, operands: Iterable[ir.Value | None]) -> list[Any]:
    """The node's keys and thresholds, and the elements of those `operands` that are constants."""
    found = [
        e for name in node.attributes if name in _MARK_ATTRIBUTES for e in _attribute(node, name)
    ]
    return found + [each for value in operands for each in _numbers(value)]


def _attribute(node: ir.Node, name: str) -> list[Any]:
    attribute = node.attributes.get(name)
    if attribute is None or attribute.is_ref():
        return []
    if attribute.type == ir.AttributeType.TENSOR:
        return _decoded(attribute.value.numpy().reshape(-1).tolist())
    return _decoded(
        attribute.value if isinstance(attribute.value, list | tuple) else [attribute.value]
    )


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
    elif kind == "Cast":
        role.is_converted |= consumer.attributes.get_int("to") in _FLOATS
    elif _TAKES_SIZES.get(kind) == index:
        role.is_size = True
    elif kind == "Sub" and index == 1 and _numbers(others[0]) == [1]:
        role.is_mask |= _was_cast(consumer.inputs[1])  # `1 - mask`, as attention does it
    elif kind in COMPARISONS:
        role.is_length |= _counts_positions(others[0])
    elif kind in ("GRU", "LSTM", "RNN") and index == 4:
        role.is_length = True


def _was_cast(value: ir.Value | None) -> bool:
    producer = walk.producer(value)
    return producer is not None and producer.op_type == "Cast"


def _axis_length(consumer: ir.Node, facts: Facts) -> int:
    sizes = facts.of(consumer.inputs[0]).shape or ()
    if not consumer.op_type.endswith("ND"):
        axis = getattr(consumer.attributes.get("axis"), "value", None) or 0
        sizes = (sizes[axis],) if -len(sizes) <= axis < len(sizes) else ()
    return min((size if isinstance(size, int) else 0 for size in sizes), default=0)


def _numbers(value: ir.Value | None) -> list[Any]:
    tensor = constant(value)
    if tensor is None or tensor.size > 1024:
        return []
    return _decoded(tensor.numpy().reshape(-1).tolist())


def _decoded(items: Iterable[Any]) -> list[Any]:
    return [item.decode(errors="replace") if isinstance(item, bytes) else item for item in items]


def _counts_positions(value: ir.Value) -> bool:
    producer = value.producer()
    while producer is not None and producer.op_type in _CARRYING and producer.inputs[0]:
        producer = producer.inputs[0].producer()
    return producer is not None and producer.op_type == "Range"


def sources_of(
    conditions: Iterable[ir.Value | None],
    owners: dict[ir.Graph, ir.Node],
    facts: Facts,
    *,
    constants: bool,
) -> Sources:
    """Walk up from a condition. Without `constants`, only those of comparisons are landmarks."""
    pending = deque(value for value in conditions if value is not None)
    seen, inputs = set(pending), set()
    compared: list[Any] = []
    others: list[Any] = []
    is_measured = draws = False
    while pending:
        value = pending.popleft()
        node = value.producer()
        if node is None and value.is_graph_input():
            assert isinstance(value.graph, ir.Graph)
            if (node := owners.get(value.graph)) is None:
                inputs.add(value)
            is_measured |= node is not None and node.op_type != "Loop"
        if node is None or is_static(facts.of(value).content):
            continue
        inside = [node, *walk.inside(node)]
        is_measured |= any(each.op_type in MEASURING for each in inside)
        draws |= any(map(is_random, inside))
        if node.op_type not in MEASURING:
            marks = compared if node.op_type in COMPARISONS else others
            if len(marks) < 16 and (constants or marks is compared):
                marks += (each for v in node.inputs for each in _numbers(v)[:4])
            sources = [each for each in walk.reads(node) if each not in seen]
            pending += sources
            seen.update(sources)
    return Sources(inputs, is_measured, draws, list(dict.fromkeys(compared + others)))
