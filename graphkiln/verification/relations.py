"""What a graph demands of its sizes, and what those sizes are for given shapes of inputs."""

import enum
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from graphkiln.analysis.shapes import Dim, Facts, Shape
from graphkiln.analysis.shapes.dims import Atom, Symbolic
from graphkiln.ir.operators import BROADCASTING, operand

Shapes = Mapping[str, tuple[int, ...]]
"""The shape of each input."""

Axis = tuple[str, int]
"""An input's name, and the number of one of its axes."""

_MAX_DEPTH = 120


def spell_shapes(shapes: Mapping[str, Sequence[int]]) -> str:
    """As the options spell them."""
    spelled = [f"{name}:{','.join(map(str, sizes))}" for name, sizes in shapes.items()]
    return " ".join(spelled[:6]) + " ..." * (len(spelled) > 6)


class Evaluation:
    """Computes symbolic sizes. Those that data decide, or that inference lost, are None."""

    def __init__(self, graph: ir.Graph, shapes: Shapes) -> None:
        self._graph, self._shapes = graph, shapes
        self._known: dict[Atom, int | None] = {}

    def size(self, dim: Dim, depth: int = 0) -> int | None:
        """The value of `dim`."""
        if isinstance(dim, int):
            return dim
        if depth > _MAX_DEPTH:
            return None
        total = 0
        for monomial, term in dim.terms.items():
            for atom, power in monomial:
                if atom not in self._known:
                    self._known[atom] = self._atom(atom, depth + 1)
                if (factor := self._known[atom]) is None:
                    return None
                term *= factor**power
            total += term
        return total

    def product(self, dims: Iterable[Dim]) -> int | None:
        """The number of elements in a shape."""
        sizes = [self.size(dim) for dim in dims]
        return None if None in sizes else math.prod(size or 0 for size in sizes)

    def _atom(self, atom: Atom, depth: int) -> int | None:
        if (axis := _input_axis(atom, self._graph)) is not None:
            return self._shapes[axis[0]][axis[1]] if axis[0] in self._shapes else None
        sizes = [self.size(dim, depth) for dim in _operands(atom)]
        known = [size for size in sizes if size is not None]
        return _apply(atom.key, known) if len(known) == len(sizes) else None


def _apply(key: tuple[Hashable, ...], sizes: list[int]) -> int | None:
    match key[0], sizes:
        case "polynomial", [size]:
            return size
        case "min", [_, *_]:
            return min(sizes)
        case "max", [_, *_]:
            return max(sizes)
        case "broadcast", _:
            return next((size for size in sizes if size != 1), 1)
        case "quotient", [a, b] if b:
            return abs(a) // abs(b) * (1 if a * b >= 0 else -1)
        case "windows", [room, stride] if room >= 0:
            return room // stride + 1
        case "truth", [gap]:
            return int(gap < 0 if key[1] == "less" else gap == 0)
        case "where", [condition, a, b]:
            return a if condition else b
        case "slice", [size, start, end, step] if size >= 0:
            return len(range(size)[start:end:step])
        case "scaled", [size] if isinstance(key[2], float):
            return int(size * key[2])
        case "Add" | "Sub" | "Mul", [a, b]:
            return {"Add": a + b, "Sub": a - b, "Mul": a * b}[str(key[0])]
    return None


def _operands(atom: Atom) -> list[Dim]:
    parts = (each for p in atom.key for each in (p if isinstance(p, frozenset) else (p,)))
    return [part for part in parts if isinstance(part, int | Symbolic)]


def _input_axis(atom: Atom, graph: ir.Graph) -> Axis | None:
    match atom.key:
        case ("axis", ir.Value() as value, int(axis)):
            if value.is_graph_input() and value.graph is graph:
                return value.name or "", axis
    return None


def _atoms(dims: Iterable[Dim]) -> set[Atom]:
    found: set[Atom] = set()
    pending = list(dims)
    while pending:
        if isinstance(dim := pending.pop(), Symbolic):
            new = {atom for monomial in dim.terms for atom, _ in monomial} - found
            found |= new
            pending += (each for atom in new for each in _operands(atom))
    return found


def axes_in(dims: Iterable[Dim], graph: ir.Graph) -> set[Axis]:
    """The axes of the inputs of `graph` that `dims` are computed from."""
    return {axis for atom in _atoms(dims) if (axis := _input_axis(atom, graph)) is not None}


def differences_in(dims: Iterable[Dim]) -> list[Dim]:
    """For each comparison that `dims` are computed from, one of its sides less the other."""
    return [gap for atom in _atoms(dims) if atom.key[0] == "truth" for gap in _operands(atom)]


class Need(enum.Enum):
    """How two sizes must be related."""

    EQUAL = enum.auto()
    BROADCAST = enum.auto()
    AT_LEAST = enum.auto()


class Relation(NamedTuple):
    """What a node demands of two products of sizes."""

    left: Shape
    need: Need
    right: Shape

    def gap(self, at: Evaluation) -> int | None:
        """The left side less the right."""
        left, right = at.product(self.left), at.product(self.right)
        return None if left is None or right is None else left - right

    def is_broken(self, at: Evaluation) -> bool:
        """Whether the node is certain to fail."""
        if not (gap := self.gap(at)):
            return False
        if self.need is Need.BROADCAST:
            return 1 not in (at.product(self.left), at.product(self.right))
        return self.need is Need.EQUAL or gap < 0


def relations_of(graph: ir.Graph, facts: Facts) -> list[Relation]:
    """What the graph's own nodes demand of dynamic sizes, in the order in which they run."""
    found = dict.fromkeys(each for node in graph for each in _demands(node, facts))
    return [
        each
        for each in found
        if each.left != each.right
        and not all(isinstance(size, int) for size in each.left + each.right)
        and not (each.need is Need.BROADCAST and (1,) in (each.left, each.right))
    ]


def _demands(node: ir.Node, facts: Facts) -> Iterator[Relation]:
    kind, shapes = node.op_type, [facts.of(value).shape for value in node.inputs]
    if not shapes or all(isinstance(size, int) for shape in shapes for size in shape or ()):
        return
    a, b = shapes[0], shapes[1] if len(shapes) > 1 else None
    result, given = facts.of(node.outputs[0]).shape, facts.of(operand(node, 1)).content
    if kind in BROADCASTING:
        known = [shape for shape in shapes if shape]
        for index, first in enumerate(known[:8]):
            for second in known[:index]:
                yield from _broadcast(second, first)
    if not a or kind not in _DEMANDING or not facts.opset.is_plain(node):
        return

    def attribute(name: str) -> int:
        return int(facts.opset.attribute(node, name) or 0)

    equal: Iterable[tuple[Dim, Dim]] = ()
    if kind == "Reshape" and result is not None:
        yield Relation(a, Need.EQUAL, result)
    elif kind == "Expand" and given:
        yield from _broadcast(a, given)
    elif kind == "Concat":
        axis, alike = attribute("axis") % len(a), (s for s in shapes if s and len(s) == len(a))
        equal = [(a[i], other[i]) for other in alike for i in range(len(a)) if i != axis]
    elif kind in ("Gather", "Split", "TopK") and given:
        size = a[attribute("axis") % len(a)]
        if kind == "Split":
            equal = [(size, sum(given))]
        elif fixed := [each for each in given if isinstance(each, int)]:
            least = max(max(fixed) + (kind == "Gather"), -min(fixed))
            yield Relation((size,), Need.AT_LEAST, (least,))
    elif kind == "Squeeze" and given:
        equal = [(a[axis % len(a)], 1) for axis in given if isinstance(axis, int)]
    elif kind in ("MatMul", "MatMulInteger") and b:
        equal = [(a[-1], b[-min(len(b), 2)])]
        yield from _broadcast(a[:-2], b[:-2])
    elif kind == "Gemm" and b and len(a) == len(b) == 2:
        equal = [(a[not attribute("transA")], b[bool(attribute("transB"))])]
    elif kind == "Conv" and b and len(a) == len(b) > 2:
        equal = [(a[1], b[1] * attribute("group"))]
    elif kind in ("GRU", "LayerNormalization", "LSTM", "RMSNormalization", "RNN") and b:
        equal = [(a[-1], b[-1])]
    elif kind in ("BatchNormalization", "ConvTranspose", "InstanceNormalization") and b:
        equal = zip(a[1:2], b, strict=False)
    yield from (Relation((left,), Need.EQUAL, (right,)) for left, right in equal)


_DEMANDING = frozenset(
    {"BatchNormalization", "Concat", "Conv", "ConvTranspose", "Expand", "Gather", "Gemm", "GRU"}
    | {"InstanceNormalization", "LayerNormalization", "LSTM", "MatMul", "MatMulInteger"}
    | {"Reshape", "RMSNormalization", "RNN", "Split", "Squeeze", "TopK"}
)


def _broadcast(a: Shape, b: Shape) -> Iterator[Relation]:
    pairs = zip(a[::-1], b[::-1], strict=False)
    return (Relation((left,), Need.BROADCAST, (right,)) for left, right in pairs)
