"""Turn arithmetic on a few possible values into a table."""

import numpy as np
import onnx_ir as ir

from graphkiln.ir.operators import UNARY, constant
from graphkiln.rewrite import Builder, Const, Var, any_op, exact, op

_MAX_TABLE_BYTES = 1 << 18
# On a Gather whose table is made of constants alone, which ONNX Runtime will fold.
_MARK = "graphkiln.table"


@exact(op.MatMul(op.Cast(op.Equal(Var("x"), Const("classes"))), Const("table")))
def one_hot_matmul_to_gather(
    x: ir.Value, classes: ir.Value, table: ir.Value, g: Builder
) -> ir.Value | None:
    """Multiplying a one-hot vector with a matrix picks one of its rows."""
    rows, labels = g.array(table), g.array(classes)
    if rows.ndim != 2 or g.dtype(x) not in (ir.DataType.INT32, ir.DataType.INT64):
        return None
    if g.shape(x)[-1:] != (1,) or not 0 < labels.ndim <= g.rank(x) or labels.shape[-1] != len(rows):
        return None
    if not np.array_equal(labels.ravel(), np.arange(len(rows))) or not np.isfinite(rows).all():
        return None
    # A value that is no class gives zeros: both -1 and the count index the added last row.
    # As in a sum, -0.0 becomes 0.0.
    index = g.Clip(g.Squeeze(x, axes=[g.rank(x) - 1]), min=-1, max=len(rows))
    return g.Gather(np.concatenate([rows + 0, np.zeros_like(rows[:1])]), index)


def _lookup(value: ir.Value | None, g: Builder) -> ir.Node | None:
    if (node := g.made_by(value, "Gather")) is None:
        return None
    table = constant(node.inputs[0])
    is_small = table is not None and len(table.shape) == 2 and table.nbytes <= _MAX_TABLE_BYTES
    return node if _MARK in node.meta or (is_small and g.attribute(node, "axis") == 0) else None


@exact(any_op(UNARY, "Add", "Div", "Mul", "Sub")())
def compute_in_table(node: ir.Node, g: Builder) -> ir.Value | None:
    """Apply an elementwise operator to a small table once, not to every row looked up in it."""
    lookups = [_lookup(value, g) for value in node.inputs]
    indices = {lookup.inputs[1] for lookup in lookups if lookup is not None}
    if len(indices) != 1 or g.dtype(node.outputs[0]) != ir.DataType.FLOAT:
        return None
    operands: list[ir.Value | None] = []
    for value, lookup in zip(node.inputs, lookups, strict=True):
        if lookup is not None:
            operands.append(lookup.inputs[0])
        elif set(g.shape(value)[:-1]) <= {1} and g.rank(value) <= g.rank(*indices) + 1:
            operands.append(g.constant(g.array(value).reshape(-1)))
        else:
            return None
    tables = (g.shape(lookup.inputs[0]) for lookup in lookups if lookup is not None)
    shape, *others = set(tables)
    if others or g.shape(node.outputs[0])[-1] != shape[-1]:  # A table must not grow.
        return None
    gather = g.node("Gather", [g.like(node, *operands), *indices], {})
    gather.meta[_MARK] = True
    return gather.outputs[0]
