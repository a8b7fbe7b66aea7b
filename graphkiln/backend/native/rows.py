"""Softmax and normalisation, which the library does row by row."""

import onnx_ir as ir

from graphkiln.analysis.shapes import Facts
from graphkiln.backend.native.builder import DeclinedError
from graphkiln.backend.native.elements import misfit
from graphkiln.backend.native.index import ONE, Index, Indices, Variable, product
from graphkiln.backend.native.movement import axis_of, fixed
from graphkiln.backend.native.tensors import Tensors
from graphkiln.ir.operators import operand

SOFTMAXES = frozenset({"LogSoftmax", "Softmax"})
NORMS = frozenset({"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"})


def _start(tensors: Tensors, node: ir.Node, axis: int) -> tuple[Variable, Index, Indices]:
    """The input, how many rows it has, and the shape of one."""
    x = node.inputs[0]
    assert x is not None
    shape = tensors.shape(x)
    tensors.set_shape(node.outputs[0], shape, misfit(node))
    axis = axis_of(axis, len(shape))
    return tensors.input(x), product(shape[:axis]), shape[axis:]


def is_over_channels(node: ir.Node, facts: Facts) -> bool:
    """Whether a Softmax goes along the second axis alone."""
    axis, rank = facts.opset.attribute(node, "axis"), facts.of(node.inputs[0]).least_rank
    return facts.opset.version >= 13 and axis in (1, 1 - rank)


def write_softmax(tensors: Tensors, node: ir.Node) -> None:
    """Write the kernel of a Softmax or LogSoftmax."""
    given, result, as_log = node.inputs[0], node.outputs[0], node.op_type == "LogSoftmax"
    assert given is not None
    if tensors.has_twin(given) and tensors.has_twin(result):
        images, channels, *pixels = shape = tensors.shape(given)
        tensors.set_shape(result, shape, misfit(node))
        x, y, rows = tensors.stored(given), tensors.output(result), images * product(pixels)
        tensors.builder.run("Softmax", x=x, y=y, rows=rows, columns=channels, as_log=as_log)
        return
    x, rows, row = _start(tensors, node, fixed(node, tensors, "axis"))
    # Before opset 13, it goes over all axes from its own on.
    if tensors.facts.opset.version >= 13 and product(row[1:]) != ONE:
        raise DeclinedError("its axis is not the last")
    y = tensors.output(result)
    tensors.builder.run("Softmax", x=x, y=y, rows=rows, columns=product(row), as_log=as_log)


def write_norm(tensors: Tensors, node: ir.Node) -> None:
    """Write the kernel of a layer or RMS normalisation."""
    # ONNX Runtime has these operators in opsets whose schemas lack them.
    x, rows, row = _start(tensors, node, node.attributes.get_int("axis", -1))
    lists = {"gain": operand(node, 1), "bias": operand(node, 2)}
    for shape in (tensors.shape(each) for each in lists.values() if each is not None):
        if shape[-len(row) :] != row or product(shape[: -len(row)]) != ONE:
            raise DeclinedError("its gain or bias is not known to have the shape of a row")
    tensors.builder.run(
        "Norm",
        x=x,
        **{name: tensors.input(each) for name, each in lists.items() if each is not None},
        y=tensors.output(node.outputs[0]),
        rows=rows,
        columns=product(row),
        epsilon=node.attributes.get_float("epsilon", 1e-5),
        is_centred=node.op_type == "LayerNormalization",
    )
