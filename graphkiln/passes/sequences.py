"""Cancel sequences that are built only to be taken apart."""

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.shapes.site import Undecided, from_front
from graphkiln.ir import walk
from graphkiln.ir.operators import RUNTIME, constant, operand
from graphkiln.passes.views import view_as
from graphkiln.rewrite import (
    Builder,
    Maybe,
    Scalar,
    Var,
    any_op,
    exact,
    op,
)

position = Scalar("position")
_literal = any_op("SequenceConstruct", "SequenceEmpty")().named("items")
_constructed = op.SequenceConstruct().named("items")


@exact(op.SequenceInsert())
def merge_sequence_insert(node: ir.Node, g: Builder) -> ir.Value | None:
    """Inserting into a listed sequence makes a longer list."""
    consumer = walk.sole_consumer(node.outputs[0])
    if not _is_fixed_insert(node, g) or (consumer is not None and _is_fixed_insert(consumer, g)):
        return None  # The last of a chain takes them all in at once.
    inserts = []
    while _is_fixed_insert(node, g):
        inserts.append(node)
        sequence = node.inputs[0]
        producer = walk.producer(sequence)
        if (
            sequence is None
            or producer is None
            or (producer.inputs and not walk.sole_consumer(sequence))
        ):
            return None
        node = producer
    if node.op_type not in _literal.op_types or not g.opset.is_plain(node):
        return None
    values = list(node.inputs)
    for insert in reversed(inserts):
        index = len(values) if operand(insert, 2) is None else g.array(insert.inputs[2]).item()
        if abs(index) > len(values):
            return None
        values.insert(index, insert.inputs[1])
    return g.SequenceConstruct(*values)


def _is_fixed_insert(node: ir.Node, g: Builder) -> bool:
    is_insert = node.op_type == "SequenceInsert" and g.opset.is_plain(node)
    return is_insert and g.opset.attribute(node, "position") is not RUNTIME


@exact(op.SequenceErase(_constructed, Maybe(position)))
def merge_sequence_erase(items: ir.Node, position: int | None, g: Builder) -> ir.Value | None:
    """Erasing from a listed sequence makes a shorter list."""
    values = list(items.inputs)
    del values[from_front(-1 if position is None else position, len(values))]
    return g.SequenceConstruct(*values) if values else None


@exact(op.SequenceAt(_constructed, position), shared=True)
def resolve_sequence_at(items: ir.Node, position: int) -> ir.Value | None:
    """An item of a listed sequence is the tensor that was put there."""
    return items.inputs[from_front(position, len(items.inputs))]


@exact(op.SequenceLength(_literal), shared=True)
def resolve_sequence_length(items: ir.Node, g: Builder) -> ir.Value:
    """The length of a listed sequence is a constant."""
    return g.constant(np.int64(len(items.inputs)))


@exact(op.ConcatFromSequence(_constructed, axis=Var("axis"), new_axis=Var("stack")), shared=True)
def resolve_sequence_concat(items: ir.Node, axis: int, stack: int, g: Builder) -> ir.Value | None:
    """Concatenating a listed sequence is Concat. Stacking is too, where it adds no nodes."""
    if not stack:
        return g.Concat(*items.inputs, axis=axis)
    computed = [item for item in items.inputs if constant(item) is None]
    # An Unsqueeze after a view merges with it.
    viewed = [v for v in computed if v and (p := v.producer()) and p.op_type == "Squeeze"]
    if len(computed) - len(viewed) <= 1:
        return g.Concat(*(g.Unsqueeze(item, axes=[axis]) for item in items.inputs), axis=axis)
    shape = g.shape(items.inputs[0])
    axis = from_front(axis, len(shape) + 1)
    if axis == len(shape):
        return None
    stacked = (*shape[:axis], len(items.inputs), *shape[axis:])
    return view_as(g, g.Concat(*items.inputs, axis=axis), stacked)


@exact(op.SplitToSequence(Var("x"), axis=Var("axis"), keepdims=Var("keep"), split=Var("split")))
def resolve_split_to_sequence(
    node: ir.Node, x: ir.Value, axis: int, keep: int, split: int | list[int] | None, g: Builder
) -> ir.Value | None:
    """Split into tensors, not into a sequence, when each consumer takes the sequence apart."""
    (sequence,) = node.outputs
    if sequence.is_graph_output() or not all(_unpacks(each) for each in sequence.consumers()):
        return None
    sizes = split if isinstance(split, list) else _chunks(x, axis, split or 1, g)
    if not sizes or len(sizes) > 2 * len(sequence.consumers()) + 64:
        return None
    parts = g.node("Split", [x], {"axis": axis, "split": sizes}, outputs=len(sizes)).outputs
    if split is None and not keep:
        parts = [g.Squeeze(part, axes=[axis]) for part in parts]
    elif not keep:
        return None  # The standard ignores `keepdims` here, and ONNX Runtime does not always.
    return g.SequenceConstruct(*parts)


def _unpacks(consumer: ir.Node) -> bool:
    if consumer.op_type == "SequenceAt":
        return constant(consumer.inputs[1]) is not None
    return consumer.op_type in ("ConcatFromSequence", "SequenceLength")


def _chunks(x: ir.Value, axis: int, size: int, g: Builder) -> list[int]:
    total = g.shape(x)[from_front(axis, g.rank(x))]
    if not isinstance(total, int) or size < 1 or total // size > 4096:
        raise Undecided
    return [min(size, total - start) for start in range(0, total, size)]
