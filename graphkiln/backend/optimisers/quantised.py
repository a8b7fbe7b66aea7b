"""Guards of the optimisers that give a quantised model its integer kernels.

Such a kernel rounds once where the float operators round many times, so a result may differ by one
step of its grid. The guards keep out all that would differ by more.
"""

import numpy as np
import onnx_ir as ir

from graphkiln.backend.optimisers.matmuls import may_sum_nothing
from graphkiln.backend.optimisers.subject import (
    Subject,
    follower,
    numbers,
    other_operand,
    readers,
    scalar,
    source,
)
from graphkiln.ir import walk
from graphkiln.ir.operators import COMPARISONS, VIEWS, constant, operand

Q, DQ = "QuantizeLinear", "DequantizeLinear"
LAYERS = ("Conv", "Gemm", "MatMul")

_BYTES = (ir.DataType.INT8, ir.DataType.UINT8)
_WHOLE = (*_BYTES, ir.DataType.INT16, ir.DataType.UINT16)
_ORDERING = ("ArgMax", "ArgMin", "MaxPool", "ReduceMax", "ReduceMin", "TopK")
_MOVING = (*VIEWS, "DepthToSpace", "Expand", "Gather", "GatherElements", "MaxPool", "Resize")
_MOVING += ("Slice", "SpaceToDepth", "Split", "Tile", "Transpose")
_POOLS = ("AveragePool", "GlobalAveragePool")
_INTEGER_POOLS = ("QLinearAveragePool", "QLinearGlobalAveragePool")
_ELEMENTWISE = ("Add", "Concat", "LeakyRelu", "Mul", "Sigmoid", "Softmax", "Where", *_POOLS)
# A Clip counts as covered by a grid if it is within float's epsilon of the grid's ends.
_MIN_SCALE = 1e-6
# The share of an output's step by which rounding a bias may move it.
_MAX_BIAS_STEP = 1 / 16
# The kernel's table leaves room for e ** 5 steps of the result for each element of the axis.
_SOFTMAX_ROOM = 148


def has_integer_convolutions(s: Subject) -> bool:
    """Only they gain by channels last, and it moves Transposes all over the graph."""
    has_weights = any(source(conv.inputs[1], DQ) for conv in s.nodes("Conv"))
    pools = (source(pool.inputs[0], DQ) for pool in s.nodes("MaxPool", *_POOLS))
    return has_weights or any(pools) or bool(s.nodes("QLinearConv", *_INTEGER_POOLS))


def may_make_unsigned(s: Subject) -> bool:
    """It changes the type of a zero point, and leaves a type that is spelled out."""
    return not any(q.attributes.get_int("output_dtype") == ir.DataType.INT8 for q in s.nodes(Q))


def may_drop_clamps(s: Subject) -> bool:
    """It takes the lowest whole number for the lowest value, and knows only some types."""
    for q in filter(None, (follower(clamp, Q) for clamp in s.nodes("Clip", "Relu"))):
        if source(q.inputs[1], "Clip", "Relu"):
            return False
        is_known = operand(q, 2) is None or s.fact(q.inputs[2]).dtype in _WHOLE
        if not is_known or (s.is_fixed(q.inputs[1]) and not _is_above(q, _MIN_SCALE)):
            return False
    return True


def may_move_grids(s: Subject) -> bool:
    """It repeats a grid beside operators that move elements, and drops a pair that cancels."""
    grids = [dq for dq in s.nodes(DQ) if readers(dq, Q, *_MOVING)]
    grids += (q for q in s.nodes(Q) if source(q.inputs[0], DQ, *_MOVING))
    for grid in grids:
        if not _is_per_tensor(s, grid) or not s.is_fixed(grid.inputs[1]):
            continue
        stored = s.fact(grid.inputs[0] if grid.op_type == DQ else grid.outputs[0]).dtype
        # Without a zero point, the QuantizeLinear that it adds gives uint8.
        has_type = operand(grid, 2) is not None or stored == ir.DataType.UINT8
        # From opset 21 it spells that type out, and a later optimiser changes the zero point alone.
        is_spelled = stored == ir.DataType.INT8 and s.model.opset_imports.get("", 0) >= 21
        is_float = s.fact(grid.inputs[1]).dtype == ir.DataType.FLOAT
        if is_spelled or not (has_type and is_float and stored in _WHOLE and _is_above(grid, 0)):
            return False
    return True


def may_quantise_biases(s: Subject) -> bool:
    """It rounds a layer's float bias to the grid of its sums, but also its float weights."""
    for layer in s.nodes(*LAYERS, "ConvTranspose"):
        last, bias = _with_bias(layer)
        x, weights, q = source(layer.inputs[0], DQ), source(layer.inputs[1], DQ), _result(last)
        if x is None or q is None or (layer.op_type == "MatMul" and bias is None):
            continue
        if weights is None:
            if s.is_fixed(layer.inputs[1]) or (layer.inputs[1] or q.outputs[0]).is_initializer():
                return False
        elif bias is not None and (bias.is_initializer() or s.is_fixed(bias)):
            step, added, out = _sum_step(x, weights), numbers(bias), numbers(q.inputs[1])
            if step is None or added is None or out is None or step.size not in (1, added.size):
                return False
            fits = (np.abs(added.reshape(-1)) < step * 2**30).all()
            if not fits or step.max() > out.min() * _MAX_BIAS_STEP:
                return False
    return True


def may_use_integer_kernels(s: Subject) -> bool:
    """It takes the axes of scales, the grid of a bias and the sign of a scale for granted."""
    for node in s.nodes(*LAYERS, *_ELEMENTWISE, *_MOVING, *_ORDERING):
        grids = [source(value, DQ) for value in node.inputs]
        if node.op_type in LAYERS:
            # It looks for the scales of weights in the layer's own graph alone.
            if grids[1] and any(v and v.graph is not node.graph for v in grids[1].inputs):
                return False
            if grids[0] and grids[1] and not _suits_layer(s, node, grids[0], grids[1]):
                return False
            continue
        q, given = _result(node), [each for each in grids if each]
        if not given or (q is None and node.op_type not in ("ArgMax", "ArgMin")):
            continue
        if node.op_type in _ELEMENTWISE:
            is_whole = all(grids[node.op_type == "Where" :])
            is_bytes = all(s.fact(each.inputs[0]).dtype in _BYTES for each in given)
            if is_whole and is_bytes and q and not _suits_kernel(s, node, [*given, q]):
                return False
            if is_whole and q and node.op_type in ("Add", "Mul") and _is_exact_step(s, q):
                return False
        elif node.op_type == "Resize":
            places = node.attributes.get_string("coordinate_transformation_mode")
            if node.attributes.get_string("mode") == "cubic" or places == "tf_crop_and_resize":
                return False
        elif node.op_type in _ORDERING and _may_be_negative(given[0]):
            return False
    return True


def resizes_list_all_axes(s: Subject) -> bool:
    """Older versions move a Transpose through a Resize without minding its `axes`."""
    return not any("axes" in node.attributes for node in s.nodes("Resize"))


def suit_older_kernels(s: Subject) -> bool:
    """Their Conv takes one zero point, and their Softmax overflows on a short axis."""
    for weights in filter(None, (source(conv.inputs[1], DQ) for conv in s.nodes("Conv"))):
        if (zero := numbers(operand(weights, 2))) is not None and len(np.unique(zero)) > 1:
            return False
    for node in s.nodes("Softmax"):
        if source(node.inputs[0], DQ) and (q := _result(node)):
            shape = s.fact(node.inputs[0]).shape
            size = shape[s.attribute(node, "axis")] if shape else 1
            if not _is_above(q, 1 / (_SOFTMAX_ROOM * (size if isinstance(size, int) else 1) or 1)):
                return False
    return True


def _is_exact_step(s: Subject, q: ir.Node) -> bool:
    """Whether no layer has rounded what `q` reads, and its result is compared or looked up."""
    results = [q, *readers(q, DQ)]
    if not any(readers(node, *COMPARISONS, "Ceil", "Floor", "Gather", "Round") for node in results):
        return False
    before = [q]
    for node in before:
        before += (n for n in map(walk.producer, node.inputs) if n and n not in before)
        if node.op_type in LAYERS:
            return False
    return True


def _suits_kernel(s: Subject, node: ir.Node, grids: list[ir.Node]) -> bool:
    if node.op_type == "AveragePool" and (
        node.attributes.get("dilations") or node.attributes.get_int("ceil_mode")
    ):
        return False
    return all(
        all(s.fact(value).rank == 0 for value in grid.inputs[1:] if value)
        and _is_float(s, grid)
        and not _may_be_negative(grid)
        for grid in grids
    )


def _suits_layer(s: Subject, layer: ir.Node, x: ir.Node, weights: ir.Node) -> bool:
    last, bias = _with_bias(layer)
    q, rank = _result(last) or _result(layer), s.fact(weights.inputs[0]).least_rank
    is_bytes = all(s.fact(grid.inputs[0]).dtype in _BYTES for grid in (x, weights))
    if not is_bytes or (q is None and layer.op_type == "Conv"):
        return True
    if layer.op_type != "Conv" and may_sum_nothing(s, layer):  # The result would stay unwritten.
        return False
    if not all(_is_per_tensor(s, grid) and _is_float(s, grid) for grid in filter(None, (x, q))):
        return False
    if not _is_per_tensor(s, weights):
        is_first = layer.op_type == "Conv" or layer.attributes.get_int("transB")
        axis = weights.attributes.get_int("axis", 1)
        if axis not in ((0, -rank) if is_first else (1, -1)) or s.fact(weights.inputs[1]).rank != 1:
            return False
        if weights.attributes.get_int("block_size") or (layer.op_type != "Conv" and rank != 2):
            return False
        if operand(weights, 2) is None and (layer.op_type == "Gemm" or last is not layer):
            return False
    if (added := source(bias, DQ)) is None or s.fact(added.inputs[0]).dtype != ir.DataType.INT32:
        return True
    # The kernel adds the stored bias to its sums, and never reads the bias's own grid.
    step, own, zero = _sum_step(x, weights), numbers(added.inputs[1]), operand(added, 2)
    if step is None or own is None or (zero is not None and np.any(_or_unknown(zero))):
        return False
    is_unscaled = all(layer.attributes.get_float(name, 1.0) == 1 for name in ("alpha", "beta"))
    fits = 1 in (own.size, step.size) or own.size == step.size
    return is_unscaled and fits and np.allclose(own.reshape(-1), step, rtol=1e-5, atol=0)


def may_fuse_rescaling(s: Subject) -> bool:
    """`Cast(MatMulInteger(a, b)) * (a_scale * b_scale) + bias`, with a scale for each column."""
    for matmul, product, scales in _rescalings(s):
        result, columns = s.fact(matmul.outputs[0]), (s.fact(matmul.inputs[1]).shape or ())[-1:]
        shapes = sorted((s.fact(value).shape for value in scales.inputs), key=lambda x: x != ())
        if not any(a in ((), (1,)) and b in ((), (1,), columns) for a, b in (shapes, shapes[::-1])):
            return False
        if s.fact(matmul.inputs[1]).rank != 2 or result.rank == 0 or s.shows(product):
            return False
        zero = operand(matmul, 2)
        if s.fact(product.outputs[0]).dtype != ir.DataType.FLOAT or (zero and s.fact(zero).rank):
            return False
        if (add := follower(product, "Add")) and s.is_fixed(bias := other_operand(add, product)):
            shape = s.fact(bias).shape
            widens = shape is None or len(shape) > max(result.least_rank, 1)
            if widens or s.shows(add) or (shape and shape[-1:] not in ((1,), columns)):
                return False
    return True


def may_fuse_dynamic_quantisation(s: Subject) -> bool:
    """The kernel finds its own scale and zero point, whichever ones the matmul was given."""
    given = [(m, scales.inputs, operand(m, 2)) for m, _, scales in _rescalings(s)]
    given += ((m, m.inputs[2:3], operand(m, 4)) for m in s.nodes("MatMulIntegerToFloat"))
    for matmul in s.nodes("MatMul"):
        if x := source(matmul.inputs[0], DQ):
            given.append((x, x.inputs[1:2], operand(x, 2)))
    for node, factors, zero in given:
        makers = {source(v, "DynamicQuantizeLinear") for v in (*node.inputs, *factors)} - {None}
        for maker in filter(None, makers):
            if list(maker.outputs) != [node.inputs[0], factors[0], zero]:
                return False
    return True


def _rescalings(s: Subject) -> list[tuple[ir.Node, ir.Node, ir.Node]]:
    """Each MatMulInteger with the Mul that scales it, and the Mul that makes the scale."""
    found = []
    for matmul in s.nodes("MatMulInteger"):
        if (cast := follower(matmul, "Cast")) and (product := follower(cast, "Mul")):
            scales = source(other_operand(product, cast), "Mul")
            found += [(matmul, product, scales)] if scales else []
    return found


def _with_bias(layer: ir.Node) -> tuple[ir.Node, ir.Value | None]:
    """A layer's last node and its bias. A MatMul and an Add become a Gemm before these run."""
    if layer.op_type == "MatMul" and (add := follower(layer, "Add")):
        return add, other_operand(add, layer)
    return layer, operand(layer, 2)


def _result(node: ir.Node) -> ir.Node | None:
    """The QuantizeLinear of the node's result, behind clamps that it may come to replace."""
    while clamp := follower(node, "Clip", "Relu"):
        node = clamp
    return next(iter(readers(node, Q)), None)


def _sum_step(x: ir.Node, weights: ir.Node) -> np.ndarray | None:
    """The step of a layer's integer sums, for each output channel or for all."""
    first, second = scalar(x.inputs[1]), numbers(weights.inputs[1])
    return None if first is None or second is None else first * second.astype(float).reshape(-1)


def _or_unknown(value: ir.Value) -> np.ndarray:
    tensor = constant(value)
    return np.array(np.nan) if tensor is None else tensor.numpy()


def _is_per_tensor(s: Subject, grid: ir.Node) -> bool:
    return s.fact(grid.inputs[1]).shape in ((), (1,))


def _is_float(s: Subject, grid: ir.Node) -> bool:
    return s.fact(grid.inputs[1]).dtype == ir.DataType.FLOAT


def _may_be_negative(grid: ir.Node) -> bool:
    return not (_is_above(grid, 0) or source(grid.inputs[1], "DynamicQuantizeLinear"))


def _is_above(grid: ir.Node, least: float) -> bool:
    scales = numbers(grid.inputs[1])
    return scales is not None and bool(((scales > least) & np.isfinite(scales)).all())
