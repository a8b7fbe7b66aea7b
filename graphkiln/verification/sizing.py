"""Choose the shapes of a model's inputs, so that they keep to the relations between their axes.

Axes of one name get one size. A name such as `past + new` is computed. Then the graph's own
relations are gone through in order, and each that is broken is solved for one of its axes.
"""

import ast
import bisect
import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from graphkiln.analysis.shapes import Dim, Facts
from graphkiln.ir import walk
from graphkiln.verification.relations import (
    Axis,
    Evaluation,
    Need,
    Relation,
    Shapes,
    axes_in,
    relations_of,
)

Group = tuple[Axis, ...]
"""Axes that get one size."""

_ANONYMOUS = ("None", "", "?", "-1")
_MAX_INPUT_ELEMENTS = 1 << 22
_MAX_TENSOR_ELEMENTS = 1 << 26
_MAX_SIZE = 1 << 24
# A size that must be a multiple of something is at most this far away.
_MAX_PERIOD = 128
_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.FloorDiv: operator.floordiv,
}


class Sizing(NamedTuple):
    """One way to choose all dynamic sizes."""

    batch: int
    length: int
    step: int
    """Each further named axis is this much longer, so that no two can be mistaken."""
    inner_batch: bool = False
    """Whether an unnamed axis between fixed ones is the batch, as in a recurrent state."""


class Axes:
    """The dynamic axes of a model's inputs. Those of the inputs in `given` are not free."""

    def __init__(
        self, facts: Facts, given: Mapping[str, Sequence[int]], masks: Collection[str]
    ) -> None:
        self._facts, self._graph, self._given = facts, facts.root, given
        self._inputs = {
            value.name or "": value for value in self._graph.inputs if not value.is_initializer()
        }
        self._labels: dict[Axis, str] = {}
        groups: dict[object, list[Axis]] = {}
        for name, value in self._inputs.items():
            for axis, size in enumerate(value.shape or ()):
                if not isinstance(size, int) or size < 0:
                    if str(size) not in _ANONYMOUS:
                        self._labels[name, axis] = str(size)
                    groups.setdefault(self._labels.get((name, axis), (name, axis)), []).append(
                        (name, axis)
                    )
        self._named = {key: tuple(axes) for key, axes in groups.items() if isinstance(key, str)}
        self.groups = [tuple(g) for g in groups.values() if not any(n in given for n, _ in g)]
        """The free ones."""
        self._formulas = {label: label for label in self._named if not label.isidentifier()}
        self._formulas |= self._total_lengths(masks)
        graphs = list(walk.graphs(self._graph)) if self.groups else []
        self._relations = {graph: relations_of(graph, facts) for graph in graphs}
        self.demanding = [graph for graph in graphs[1:] if self._relations[graph]]
        """The subgraphs that have relations of their own."""
        made = (value for graph in graphs for node in graph for value in node.outputs)
        self._tensors = {facts.of(value).shape or () for value in made}
        self._has_attention = any("Attention" in n.op_type for g in graphs for n in g)
        softmaxes = (n.outputs[0] for g in graphs for n in g if n.op_type == "Softmax")
        self._scores = {facts.of(value).shape for value in softmaxes}

    def _total_lengths(self, masks: Collection[str]) -> dict[str, str]:
        """A decoder's mask covers its cache and its new tokens, which fused operators hide."""
        lengths = [n for n in self._named if n.isidentifier() and "batch" not in n.lower()]
        own = [n for n in lengths if all(a[0] in masks and a[1] for a in self._named[n])]
        past = [n for n in lengths if n not in own and "past" in n.lower()]
        caches = {name for n in past for name, _ in self._named[n]}
        new = [
            n for n in lengths if n not in own and any(a[0] not in caches for a in self._named[n])
        ]
        return {own[0]: f"{past[0]} + {new[0]}"} if len(own) == len(past) == len(new) == 1 else {}

    def shapes(self, sizing: Sizing) -> Shapes:
        """The shapes that `sizing` stands for, before any relation is solved."""
        named = {
            label: self._given[name][axis]
            for (name, axis), label in self._labels.items()
            if name in self._given
        }
        further, shapes = itertools.count(), {}
        for name, value in self._inputs.items():
            declared = self._given.get(name, value.shape)
            sizes = [None] * (1 + sizing.inner_batch) if declared is None else list(declared)
            shape = []
            for axis, size in enumerate(sizes):
                label = self._labels.get((name, axis), "")
                inner = sizing.inner_batch and len(sizes) == 3 and axis == 1
                leads = axis == 0 and len(sizes) > 1 and "seq" not in label.lower()
                if isinstance(size, int) and size >= 0:
                    shape.append(size)
                elif label in named:
                    shape.append(named[label])
                elif inner or leads or "batch" in label.lower():
                    shape.append(sizing.batch)
                else:
                    shape.append(sizing.length + sizing.step * next(further))
                if label:
                    named.setdefault(label, shape[-1])
            shapes[name] = tuple(shape)
        return shapes

    def solve(
        self, shapes: Shapes, held: Collection[Axis] = (), within: Sequence[ir.Graph] = ()
    ) -> Shapes:
        """`shapes`, changed to keep the relations of the main graph and of those `within` it."""
        free = [group for group in self.groups if not any(axis in held for axis in group)]
        for label, formula in self._formulas.items():
            sizes = {key: size_of(shapes, group) for key, group in self._named.items()}
            if self._named[label] in free and (size := _compute(formula, sizes)) is not None:
                shapes = resized(shapes, self._named[label], size)
        kept: list[Relation] = []
        at = self.evaluation(shapes)
        for relation in (r for g in (self._graph, *within) for r in self._relations.get(g, ())):
            if relation.is_broken(at):
                if (repaired := self._repair(shapes, relation, kept, free)) is None:
                    break
                shapes, at = repaired, self.evaluation(repaired)
            kept.append(relation)
        return shapes

    def _repair(
        self, shapes: Shapes, broken: Relation, kept: list[Relation], free: list[Group]
    ) -> Shapes | None:
        involved = axes_in(broken.left + broken.right, self._graph)
        groups = [group for group in reversed(free) if involved.intersection(group)]

        def roots(group: Group) -> Iterator[tuple[Group, int]]:
            size = crossing(lambda n: broken.gap(self.evaluation(resized(shapes, group, n))))
            return ((group, n) for n in ([] if size is None else [size, size - 1]) if n > 0)

        # An axis that grows keeps the others apart, and away from 1.
        exact = sorted(
            (root for group in groups for root in roots(group)),
            key=lambda root: (root[1] < size_of(shapes, root[0]), len(root[0])),
        )
        steps = range(1, _MAX_PERIOD + 1)
        near = ((group, size_of(shapes, group) + step) for step in steps for group in groups[:4])
        for group, size in itertools.chain(exact, near):
            changed = resized(shapes, group, size)
            at = self.evaluation(changed)
            is_met = broken.gap(at) is not None and not broken.is_broken(at)
            if is_met and not any(relation.is_broken(at) for relation in kept):
                return changed
        return None

    def evaluation(self, shapes: Shapes) -> Evaluation:
        """The model's sizes for inputs of these shapes."""
        return Evaluation(self._graph, shapes)

    def groups_in(self, dims: Sequence[Dim]) -> list[Group]:
        """The free axes that `dims` are computed from."""
        involved = axes_in(dims, self._graph)
        return [group for group in self.groups if involved.intersection(group)]

    def can_run(self, shapes: Shapes) -> bool:
        """Whether no node of the main graph is known to refuse them."""
        at = self.evaluation(shapes)
        return not any(each.is_broken(at) for each in self._relations.get(self._graph, ()))

    def is_huge(self, shapes: Shapes) -> bool:
        """Whether an input, or a tensor that is computed from them, would take too much memory."""
        if any(math.prod(shape) > _MAX_INPUT_ELEMENTS for shape in shapes.values()):
            return True
        at = self.evaluation(shapes)
        longest = max((size_of(shapes, group) for group in self.groups), default=0)
        # Attention whose sizes are not known is taken to be square, with several heads.
        may_attend = self._has_attention or any(
            shape is None or at.product(shape) is None for shape in self._scores
        )
        counts = [math.prod(at.size(size) or 1 for size in shape) for shape in self._tensors]
        return max([*counts, may_attend * 4 * longest**2]) > _MAX_TENSOR_ELEMENTS

    def is_predictable(self, shapes: Shapes) -> bool:
        """Whether no tensor has several axes of unknown size, which `is_huge` cannot judge."""
        at = self.evaluation(shapes)
        return all(sum(at.size(size) is None for size in shape) < 2 for shape in self._tensors)

    def broadcasts(self, shapes: Shapes) -> Iterator[Shapes]:
        """`shapes` with a 1 for one axis that is broadcast against another input's."""
        pairs = (r for each in self._relations.values() for r in each if r.need is Need.BROADCAST)
        sides = ([axes_in(side, self._graph) for side in (r.left, r.right)] for r in pairs)
        alone = {
            axis
            for left, right in sides
            for own, other in ((left, right), (right, left))
            for axis in own
            if len(own) == 1 and other - own
        }
        for axis in sorted(alone, key=lambda axis: axis[::-1]):
            is_free = any(axis in group for group in self.groups) and size_of(shapes, (axis,)) > 1
            if is_free and self.can_run(changed := resized(shapes, (axis,), 1)):
                yield changed


def size_of(shapes: Shapes, group: Group) -> int:
    """The size of the first of these axes."""
    name, axis = group[0]
    return shapes[name][axis]


def resized(shapes: Shapes, group: Group, size: int) -> Shapes:
    """`shapes` with another size for these axes."""
    changed = dict(shapes)
    for name, axis in group:
        changed[name] = (*changed[name][:axis], size, *changed[name][axis + 1 :])
    return changed


def crossing(gap: Callable[[int], int | None]) -> int | None:
    """The least size at which `gap`, if it is monotonic, has reached zero."""
    if not (far := gap(_MAX_SIZE)):
        return None

    def has_crossed(size: int) -> bool:
        return (near := gap(size)) is not None and near * far >= 0

    return bisect.bisect_left(range(_MAX_SIZE), True, key=has_crossed)


def _compute(formula: str, sizes: Mapping[str, int]) -> int | None:
    """The value of an axis's name, if that is arithmetic on the names of others."""

    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name):
                return sizes[name]
            case ast.BinOp(left, operation, right):
                return _ARITHMETIC[type(operation)](value(left), value(right))
            case ast.Call(ast.Name("floor"), [inner]):
                return value(inner)
        raise ValueError(formula)

    try:
        size = value(ast.parse(formula[:200].strip(), mode="eval").body)
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError):
        return None
    return size if 0 < size < _MAX_SIZE else None
