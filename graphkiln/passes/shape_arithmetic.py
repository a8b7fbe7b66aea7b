"""Fold away the integer arithmetic that exporters do on shapes. Dynamic sizes stay dynamic."""

from collections import deque
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.shapes import Shape
from graphkiln.analysis.shapes.fact import is_static
from graphkiln.ir import walk
from graphkiln.ir.operators import BROADCASTING, VIEWS
from graphkiln.rewrite import Builder, any_op, exact

_REARRANGING = VIEWS | {"Cast", "Concat", "Gather", "Slice", "Transpose", "Where"}
_WITH_CONTENT = (
    _REARRANGING
    | BROADCASTING
    | {"Abs", "ConstantOfShape", "Expand", "Neg", "Not", "Range", "ReduceProd", "Shape", "Size"}
)
_MAX_ANCESTORS = 48


@exact(any_op(_WITH_CONTENT)())
def fold_known_sizes(node: ir.Node, g: Builder) -> ir.Value | None:
    """Replace a small integer result that shape inference knows with a constant."""
    (output,) = node.outputs
    fact = g.fact(output)
    return g.constant(fact.array(), like=output) if is_static(fact.content) else None


@exact(any_op(_REARRANGING)())
def shorten_size_arithmetic(node: ir.Node, g: Builder) -> ir.Value | None:
    """Take a list of sizes from earlier values in one step, where that takes several now."""
    fact = g.fact(node.outputs[0])
    if fact.content is None or fact.least_rank > 1:
        return None
    ancestors = _ancestors(node, g)
    if not _frees_more(node, ancestors, ()):
        return None
    lists = [v for v in reversed(ancestors) if g.dtype(v) == fact.dtype and g.rank(v) == 1]
    for source in lists:
        content = g.fact(source).content or ()
        if not all(size in content for size in fact.content):
            continue
        indices = [content.index(size) for size in fact.content]
        if fact.rank == 1 and (sliced := _sliced_shape(node, source, g)) is not None:
            return sliced
        if _frees_more(node, ancestors, [source]):
            return g.Gather(source, np.array(indices, np.int64).reshape(fact.array().shape))
    pieces = _cover(fact.content, lists, g) if fact.rank == 1 else None
    if pieces is None:
        return None
    if not _frees_more(node, ancestors, [each for each in pieces if isinstance(each, ir.Value)]):
        return None
    parts = (p if isinstance(p, ir.Value) else g.constant(p, like=node.outputs[0]) for p in pieces)
    return g.Concat(*parts, axis=0)


def _ancestors(node: ir.Node, g: Builder) -> list[ir.Value]:
    """The computed lists of sizes that `node` is made from, nearest first."""
    found: dict[ir.Value, None] = {}
    pending = deque([node])
    while pending and len(found) < _MAX_ANCESTORS:
        for value in pending.popleft().inputs:
            producer = walk.producer(value)
            if value and producer is not None and value not in found and g.fact(value).content:
                found[value] = None
                pending.append(producer)
    return list(found)


def _frees_more(node: ir.Node, ancestors: Sequence[ir.Value], kept: Sequence[ir.Value]) -> bool:
    """Whether an ancestor's node dies too when one new node that reads `kept` replaces `node`."""
    return any(
        value is not None
        and value in ancestors
        and value not in kept
        and not value.is_graph_output()
        and walk.consumer_count(value) == node.inputs.count(value)
        and (producer := value.producer()) is not None
        and len(producer.outputs) == 1
        for value in node.inputs
    )


def _sliced_shape(node: ir.Node, source: ir.Value, g: Builder) -> ir.Value | None:
    """From opset 15, Shape itself can return a run of sizes."""
    producer = source.producer()
    if producer is None or producer.op_type != "Shape" or g.opset.version < 15:
        return None
    tensor, wanted = producer.inputs[0], g.fact(node.outputs[0]).content or ()
    shape = g.shape(tensor)
    for start in range(len(shape)):
        if shape[start : start + len(wanted)] == wanted:
            return g.Shape(tensor, start=start, end=start + len(wanted))
    return None


def _cover(
    wanted: Shape, lists: Sequence[ir.Value], g: Builder
) -> list[ir.Value | list[int]] | None:
    """Split `wanted` into whole members of `lists` and runs of numbers, if it can be."""
    pieces: list[ir.Value | list[int]] = []
    while wanted:
        first = wanted[0]
        if isinstance(first, int):
            if pieces and isinstance(pieces[-1], list):
                pieces[-1].append(first)
            else:
                pieces.append([first])
            wanted = wanted[1:]
            continue
        for value in lists:
            content = g.fact(value).content or ()
            if wanted[: len(content)] == content:
                pieces.append(value)
                wanted = wanted[len(content) :]
                break
        else:
            return None
    return pieces
