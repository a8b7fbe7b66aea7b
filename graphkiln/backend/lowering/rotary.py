"""Run a rotary position embedding, `x * cos + rotate_half(x) * sin`, as one kernel."""

import numpy as np
import onnx_ir as ir

from graphkiln.backend.lowering.fused import MICROSOFT, is_float
from graphkiln.ir.operators import UNARY, constant
from graphkiln.rewrite import Builder, Change, Var, op, rule

x = Var("x")
_turned = op.Concat(op.Neg(Var("high")), Var("low"), axis=Var("axis"))
_KEEPING_ROWS = UNARY | {"Cast", "Expand", "Reshape", "Squeeze", "Unsqueeze"}
_MAX_STEPS = 12


def _half(part: ir.Value, x: ir.Value, width: int, g: Builder) -> int | None:
    """Which half of the last axis of `x` this is: 0 or 1."""
    node = g.made_by(part, "Slice", "Split")
    if node is None or node.inputs[0] is not x:
        return None
    if g.shape(part) != (*g.shape(x)[:-1], width // 2):
        return None
    if node.op_type == "Split" and len(node.outputs) == 2:
        return part.index()
    if node.op_type != "Slice" or g.attribute(node, "axes") not in ([-1], [3]):
        return None
    starts = {0: 0, width // 2: 1, -width // 2: 1}
    is_forward = g.attribute(node, "steps") in (None, [1])
    return starts.get(g.attribute(node, "starts")[0]) if is_forward else None


def _repeats(value: ir.Value | None, width: int, g: Builder) -> bool:
    """Whether both halves of the last axis of `value` are the same."""
    for _ in range(_MAX_STEPS):
        if g.shape(value)[-1:] != (width,):
            return False
        if constant(value) is not None:
            low, high = np.split(g.array(value), 2, -1)
            return np.array_equal(low, high)
        if (node := g.made_by(value)) is None:
            return False
        first, *others = node.inputs
        if node.op_type == "Concat":
            return others == [first] and g.shape(first)[-1] == width // 2
        if node.op_type == "Mul" and set(g.shape(first)) <= {1}:
            first, others = others[0], [first]
        if node.op_type == "Gather":
            keeps_rows = g.attribute(node, "axis") % g.rank(first) < g.rank(first) - 1
        elif node.op_type == "Slice":
            keeps_rows = g.attribute(node, "steps") in (None, [1] * len(g.shape(others[0])))
        elif node.op_type == "Mul":
            keeps_rows = set(g.shape(others[0])) <= {1}
        else:
            keeps_rows = node.op_type in _KEEPING_ROWS
        if not keeps_rows:
            return False
        value = first
    return False


@rule(op.Add(op.Mul(x, Var("cos")), op.Mul(_turned, Var("sin"))), changes=Change.ROUNDING)
def use_rotary_kernel(
    node: ir.Node,
    x: ir.Value,
    cos: ir.Value,
    sin: ir.Value,
    high: ir.Value,
    low: ir.Value,
    axis: int,
    g: Builder,
) -> ir.Value | None:
    """Run a rotary embedding of [batch, heads, length, width] as RotaryEmbedding."""
    if not is_float(x, g) or g.rank(x) != 4 or axis not in (-1, 3):
        return None
    *_, length, width = g.shape(x)
    if not isinstance(width, int) or width % 2 or g.shape(node.outputs[0]) != g.shape(x):
        return None
    if [_half(part, x, width, g) for part in (low, high)] != [0, 1]:
        return None
    if g.shape(cos) != g.shape(sin) or g.shape(cos)[-2:] != (length, width):
        return None
    if g.shape(cos)[-3:-2] not in ((), (1,)) or not all(_repeats(t, width, g) for t in (cos, sin)):
        return None
    tables = [
        g.Reshape(g.Slice(table, starts=[0], ends=[width // 2], axes=[-1]), shape=[-1, width // 2])
        for table in (cos, sin)
    ]
    if g.shape(cos)[:-3] in ((), (1,)):
        rows = g.constant(np.array([0]))  # One number is the first row of every batch item.
    elif g.shape(cos)[0] == g.shape(x)[0]:
        batch, step = (g.Gather(g.Shape(cos), np.int64(axis)) for axis in (0, 2))
        items, positions = (g.Range(np.int64(0), size, np.int64(1)) for size in (batch, step))
        rows = g.Add(g.Unsqueeze(g.Mul(items, step), axes=[1]), positions)
        # The kernel wants a row for each position, even of a batch of no items.
        missing = g.Max(g.Sub(step, g.Mul(batch, step)), np.int64(0))
        pads = g.Mul(missing, np.array([0, 0, 1, 0]))
        tables = [g.Pad(table, pads) for table in tables]
    else:
        return None
    return g.extension(MICROSOFT, "RotaryEmbedding", [x, rows, *tables], g.fact(x))
