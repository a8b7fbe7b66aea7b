"""Inputs at the edges of what a model takes: its own thresholds, empty tensors, and the like."""

import itertools
import math
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from graphkiln.analysis.shapes import Facts
from graphkiln.analysis.shapes.fact import is_static
from graphkiln.ir import walk
from graphkiln.ir.operators import (
    BROADCASTING,
    COMPARISONS,
    MEASURING,
    REDUCTIONS,
    UNARY,
    VIEWS,
    constant,
)
from graphkiln.verification.hiding import Flow
from graphkiln.verification.inputs import ABSENT, Generator, Plan, elements
from graphkiln.verification.relations import Shapes
from graphkiln.verification.roles import marks_of
from graphkiln.verification.sizing import resized, size_of
from graphkiln.verification.values import Style, numbers_in

# Some of ONNX Runtime's other kernels end the process when they are given an empty tensor.
_TAKES_EMPTY = (UNARY | BROADCASTING | MEASURING | REDUCTIONS | VIEWS) | frozenset(
    {"Cast", "CastLike", "Clip", "Concat", "Constant", "ConstantOfShape", "Expand", "Gather"}
    | {"Gemm", "Identity", "If", "IsInf", "IsNaN", "LayerNormalization", "LogSoftmax", "MatMul"}
    | {"Range", "Slice", "Softmax", "Split", "Transpose"}
)
_MAX_OF_A_KIND = 4
_BOUNDING = COMPARISONS | {"Clip", "Max", "Min", "Mod"}
# Plain inputs are this long at most; and the longest that are tried, if a model is small or not.
_USUAL_LENGTH, _LONGEST = 12, {True: 4098, False: 160}
_MAX_MARK_ELEMENTS = 1 << 14
_SCALES = (1e-2, 30, 1e3, 1e6)


def edge_plans(generator: Generator, *, is_small: bool, empties: bool = True) -> Iterator[Plan]:
    """Those that it calls for. Only one that `is_small` is given many rows, and broadcasts.

    Without `empties`, only a cache is ever empty.
    """
    plans = [plan for plan, _ in generator.accepted]
    first = plans[0]._replace(style=Style.SIGNED)
    least = min(plans, key=lambda plan: elements(plan.shapes))._replace(style=Style.SIGNED)
    base = first if is_small else least
    roles = {name: generator.roles[name] for name in first.shapes}
    types = {name: generator.inputs[name].dtype or ir.DataType.UNDEFINED for name in roles}
    data = [name for name, role in roles.items() if role.is_data]
    marked = [n for n in data if roles[n].columns or roles[n].landmarks]
    if marked:
        counts = (
            5 * len(roles[n].landmarks) + sum(map(len, roles[n].columns.values())) for n in marked
        )
        wanted = min(max(counts), _MAX_MARK_ELEMENTS)
        shapes = _with_room(generator, base.shapes, wanted) if is_small else base.shapes
        room = min(math.prod(shapes[name]) for name in marked) or 1
        marks = Plan(shapes, Style.MARKS, like=base.like if shapes == base.shapes else None)
        yield from [marks] * (min(-(-wanted // room), 8) if is_small else 1)
    wide = (n for n in data if types[n].is_integer() and types[n].bitwidth >= 32)
    if any(not roles[n].is_converted and len(roles[n].landmarks) < 16 for n in wide):
        yield base._replace(style=Style.HUGE)
    nodes = list(walk.nodes(generator.facts.root))
    if any(types[name].is_floating_point() for name in data) and any(map(_looks_for_nan, nodes)):
        yield base._replace(style=Style.SPECIAL, decision={})
    optional = [n for n in roles if isinstance(generator.inputs[n].type, ir.OptionalType)]
    for absent in [[name] for name in optional[:_MAX_OF_A_KIND]] + [optional] * (len(optional) > 1):
        yield base._replace(decision={**base.decision, **dict.fromkeys(absent, ABSENT)})
    for shapes in itertools.islice(_long(generator, least.shapes, is_small), _MAX_OF_A_KIND):
        yield Plan(shapes, Style.SIGNED, least.decision)
    broadcasts = generator.axes.broadcasts(first.shapes) if is_small else ()
    for shapes in itertools.islice(broadcasts, _MAX_OF_A_KIND):
        yield Plan(shapes, Style.SIGNED, first.decision)
    for shapes in itertools.islice(
        _empties(generator, first.shapes, nodes, empties), _MAX_OF_A_KIND
    ):
        yield Plan(shapes, Style.SIGNED, first.decision)


def stirring_plans(generator: Generator) -> Iterator[Plan]:
    """Other magnitudes and signs, for a model whose outputs or conditions have not moved."""
    base = generator.accepted[0][0]
    yield from (base._replace(style=style) for style in (Style.NEGATIVE, Style.SMALL))
    for scale, style in itertools.product(_SCALES, (Style.SIGNED, Style.POSITIVE, Style.NEGATIVE)):
        yield base._replace(style=style, scale=scale)
    yield base._replace(style=Style.POSITIVE, scale=0)
    if any(numbers_in(role.landmarks) for role in generator.roles.values()):
        yield base._replace(style=Style.MARKS)


def _looks_for_nan(node: ir.Node) -> bool:
    if node.op_type == "Equal":
        return node.inputs[0] is node.inputs[1]
    return node.op_type in ("Imputer", "IsInf", "IsNaN")


def _with_room(generator: Generator, shapes: Shapes, count: int) -> Shapes:
    """`shapes` with more rows, so that each input has `count` elements."""
    axes = generator.axes
    for group in axes.groups[:1] if axes.is_predictable(shapes) else ():
        row = math.prod(resized(shapes, group, 1)[group[0][0]]) or 1
        rows = max(min(-(-count // row), 1024), size_of(shapes, group))
        larger = axes.solve(resized(shapes, group, rows), group)
        if axes.can_run(larger) and not axes.is_huge(larger):
            return larger
    return shapes


def _long(generator: Generator, shapes: Shapes, is_small: bool) -> Iterator[Shapes]:
    """`shapes` with one axis longer than the lengths at which the model does something else."""
    axes, most = generator.axes, _LONGEST[is_small]
    if not is_small and any(role.sets_sizes for role in generator.roles.values()):
        return  # A speech model would talk for minutes.
    marks = {
        min(size, most) for mark in _length_marks(generator.facts) for size in (mark, mark + 2)
    }
    lengths = sorted((size for size in marks if size > _USUAL_LENGTH), reverse=True)[:6]
    # A large model's batch is left alone: it costs the most, and seldom has a threshold.
    for group in (each for each in axes.groups if is_small or all(axis for _, axis in each)):
        for length in lengths:
            longer = axes.solve(resized(shapes, group, length), group)
            if axes.can_run(longer) and not axes.is_huge(longer):
                yield longer
                break


def _length_marks(facts: Facts) -> Iterator[int]:
    """What sizes and positions are compared with or cut at, and the lengths of their tables."""
    live = Flow(facts.model).live

    def is_measured(value: ir.Value | None) -> bool:
        fact = facts.of(value)
        is_fixed = constant(value) is not None or is_static(fact.content)
        return value is not None and value.name not in live and not is_fixed

    for node in facts.root:
        bounds: Sequence[ir.Value | None] = ()
        if node.op_type == "Trilu" or (
            node.op_type in _BOUNDING and any(map(is_measured, node.inputs))
        ):
            bounds = node.inputs
        elif node.op_type in ("Gather", "Slice"):
            before, after = (facts.of(v).shape or () for v in (node.inputs[0], node.outputs[0]))
            changed = [a for a, b in zip(before, after, strict=False) if a != b][:1]
            if any(map(is_measured, node.inputs[1:])):
                yield from (size for size in changed if isinstance(size, int))
            elif node.op_type == "Slice" and not is_static(tuple(changed)):
                bounds = node.inputs[1:3]
        few = [v for v in bounds if (tensor := constant(v)) is not None and tensor.size <= 4]
        yield from (abs(int(m)) for m in numbers_in(marks_of(node, few)) if abs(m) < 2**20)


def _empties(
    generator: Generator, shapes: Shapes, nodes: list[ir.Node], any_axis: bool
) -> Iterator[Shapes]:
    """`shapes` with no elements on one axis, where it is safe to try."""
    axes, facts = generator.axes, generator.facts
    risky = [node for node in nodes if node.domain or node.op_type not in _TAKES_EMPTY]
    divisors = [
        fact.content
        for node in nodes
        if node.op_type in ("Div", "Mod") and constant(node.inputs[1]) is None
        if not ((fact := facts.of(node.inputs[1])).dtype and fact.dtype.is_floating_point())
    ]
    for group in axes.groups[: 2 * _MAX_OF_A_KIND]:
        empty = axes.solve(resized(shapes, group, 0), group)
        at = axes.evaluation(empty)
        # A cache is only joined to the new tokens, so nothing else is empty.
        readers = (n for name, _ in group for n in generator.inputs[name].consumers())
        is_cache = all(axis for _, axis in group) and all(
            node.op_type in MEASURING
            or (node.op_type == "Concat" and at.product(facts.of(node.outputs[0]).shape or [0]))
            for node in readers
        )
        operands = (facts.of(v).shape for node in risky for v in node.inputs if v is not None)
        is_safe = is_cache or (
            any_axis
            and all(content is not None and at.product(content) for content in divisors)
            and all(shape is not None and at.product(shape) for shape in operands)
        )
        if is_safe and axes.can_run(empty):
            yield empty
