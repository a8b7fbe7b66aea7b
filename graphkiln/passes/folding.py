"""Compute constant nodes now, with ONNX Runtime's own kernels, unless that bloats the model.

onnx's reference evaluator would not do, as its results differ from those kernels' in places.
"""

import math

import numpy as np
import onnx
import onnx_ir as ir

from graphkiln.analysis.shapes.fact import MAX_CONTENT, is_static
from graphkiln.ir import walk
from graphkiln.ir.operators import constant
from graphkiln.ir.tensors import Array
from graphkiln.ort.session import OrtError, open_plain
from graphkiln.passes import growth, quantisers
from graphkiln.rewrite import Builder, any_op, exact, op

_MAX_BYTES = 128 << 20

# Runtimes recognise a quantised model by these, and their inputs are its compact weights.
_QUANTISATION = frozenset({"DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear"})
# The size of these results is only known afterwards, but it is bounded by that of the inputs.
_BOUNDED = frozenset({"Compress", "NonZero", "Reshape", "Slice", "Squeeze", "Unique"})


@exact(any_op()())
def fold_constants(node: ir.Node, g: Builder) -> list[ir.Value | None] | None:
    """Replace an operator on constants with its result, within the growth budget."""
    if any(value is not None and constant(value) is None for value in node.inputs):
        return None
    operands = list(dict.fromkeys(value for value in node.inputs if value is not None))
    if (
        not operands
        or node.op_type == "Identity"
        or walk.subgraphs(node)
        or not g.opset.is_pure(node)
    ):
        return None
    is_kept = node.op_type == "Transpose" and not growth.freed_share(operands[0])
    if is_kept and quantisers.would_untie(operands[0], g):
        return None
    if _unpacks_weights(node, g) or sum(map(growth.size_of, operands)) > _MAX_BYTES:
        return None
    outputs = [value for value in node.outputs if value.name]
    store, freed = g.editor.analysis(growth.store), sum(map(growth.freed_share, operands))
    budget = min(store.allowance + freed, _MAX_BYTES)
    if _expected_bytes(node, outputs, g) > budget:
        return None
    feeds = {value: g.array(value) for value in operands}
    results = _evaluate(node, feeds, outputs, g)
    if results is None or (size := sum(map(growth.array_size, results))) > budget:
        return None
    if _leaves_half_range(list(feeds.values()), results):
        return None
    store.total += max(size - freed, 0)
    folded = dict(zip(outputs, results, strict=True))
    return [g.constant(folded[value]) if value in folded else None for value in node.outputs]


@exact(op.Constant())
def store_constant(node: ir.Node, g: Builder) -> ir.Value | None:
    """A Constant node that no longer names an output becomes an initializer."""
    (value,) = node.outputs
    return None if value.is_graph_output() else g.constant(g.array(value))


def _unpacks_weights(node: ir.Node, g: Builder) -> bool:
    if node.op_type != "Cast":
        return node.op_type in _QUANTISATION
    source = g.dtype(node.inputs[0])
    is_packed = source not in (ir.DataType.BOOL, ir.DataType.STRING) and source.bitwidth <= 8
    return is_packed and g.array(node.inputs[0]).size > MAX_CONTENT


def _leaves_half_range(operands: list[Array], results: list[Array]) -> bool:
    """ONNX Runtime keeps a float16 result as a float for the next node, where it may still fit."""
    before, after = ([a for a in each if a.dtype == np.float16] for each in (operands, results))

    def any_tiny(arrays: list[Array]) -> bool:
        return any((np.abs(each) < np.finfo(np.float16).tiny).any() for each in arrays)

    underflows = bool(before) and any_tiny(after) and not any_tiny(before)
    return underflows or any(np.isinf(each).any() for each in after)


def _expected_bytes(node: ir.Node, outputs: list[ir.Value], g: Builder) -> float:
    total = 0.0
    for fact in map(g.fact, outputs):
        if not fact.is_tensor or fact.dtype is None:
            return math.inf
        if is_static(fact.shape):
            width = 8 if fact.dtype == ir.DataType.STRING else fact.dtype.itemsize
            total += math.prod(fact.shape) * width
        elif node.op_type not in _BOUNDED and not node.domain:
            return math.inf
    return total


def _evaluate(
    node: ir.Node, feeds: dict[ir.Value, Array], outputs: list[ir.Value], g: Builder
) -> list[Array] | None:
    """Run the node alone; None if ONNX Runtime cannot, or numpy cannot hold its types."""
    dtypes = [g.dtype(value).numpy() for value in (*feeds, *outputs)]
    if any(dtype.kind not in "biufO" or dtype.isbuiltin != 1 for dtype in dtypes):
        return None
    if node.op_type in ("Div", "Mod") and not _divides_safely(*map(g.array, node.inputs)):
        return None
    inputs = [
        onnx.helper.make_tensor_value_info(value.name or "", g.dtype(value), array.shape)
        for value, array in feeds.items()
    ]
    results = [onnx.ValueInfoProto(name=value.name) for value in outputs]
    graph = onnx.helper.make_graph([ir.serde.serialize_node(node)], "fold", inputs, results)
    imports = [onnx.helper.make_opsetid(node.domain, g.opset.imports[node.domain])]
    model = onnx.helper.make_model(graph, ir_version=8, opset_imports=imports)
    try:
        feed = {value.name or "": _as_feed(array) for value, array in feeds.items()}
    except UnicodeDecodeError:  # A session takes strings as text alone.
        return None
    try:
        session = open_plain(model.SerializeToString(), threads=1)
        return session.run_directly(None, feed)
    except OrtError:
        return None


def _as_feed(array: Array) -> Array:
    if array.dtype.kind in "OS":
        return np.array([text.decode() for text in array.flat], object).reshape(array.shape)
    return array


def _divides_safely(dividend: Array, divisor: Array) -> bool:
    """Integer division by zero, or of the least number by -1, can kill the process."""
    if divisor.dtype.kind == "f":
        return True
    overflows = (divisor == -1).any() and (dividend == np.iinfo(dividend.dtype).min).any()
    return bool(divisor.all() and not overflows)
