"""Merge the matmuls or convolutions that read one tensor into a single wider one, and a Split.

That saves calls and fills vectors where each is small. Where they are large, the Split costs more.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.shapes.site import DECLINED
from graphkiln.ir import walk
from graphkiln.ir.operators import constant, operand
from graphkiln.ir.tensors import Array
from graphkiln.passes.gemm import is_scaled
from graphkiln.rewrite import Builder, Change, Editor, sweep


class _Branch(NamedTuple):
    """A matmul or a Conv, with outputs first in its weights. `last` is it, or its bias's Add."""

    node: ir.Node
    last: ir.Node
    weights: ir.TensorProtocol
    is_transposed: bool
    bias: ir.TensorProtocol | None

    @property
    def width(self) -> int:
        return self.weights.shape.numpy()[int(self.is_transposed)]

    def filters(self) -> Array:
        return np.asarray(self.weights.numpy().T if self.is_transposed else self.weights.numpy())

    def biases(self) -> Array:
        return np.zeros(self.width, np.float32) if self.bias is None else self.bias.numpy()


def _branch(node: ir.Node, editor: Editor) -> tuple[Hashable, _Branch] | None:
    """The node as a branch, and a key that it shares with those that it can merge with."""
    opset = editor.opset
    if node.op_type not in ("Conv", "Gemm", "MatMul") or not opset.is_plain(node):
        return None
    weights, last, bias = constant(node.inputs[1]), node, operand(node, 2)
    if weights is None or weights.dtype != ir.DataType.FLOAT:
        return None
    attributes: Hashable = None
    if node.op_type == "Conv":
        names = ("auto_pad", "dilations", "pads", "strides")
        window = [opset.attribute(node, name) for name in names]
        attributes = repr(window), weights.shape.numpy()[1:]
        is_plain = opset.attribute(node, "group") == 1
    elif node.op_type == "Gemm":
        is_plain = not is_scaled(node, opset)
    else:
        is_plain, consumer = len(weights.shape) == 2, walk.sole_consumer(node.outputs[0])
        if consumer is not None and consumer.op_type == "Add" and opset.is_plain(consumer):
            added = consumer.inputs[consumer.inputs[0] is node.outputs[0]]
            if (tensor := constant(added)) is not None and tensor.shape == weights.shape[1:]:
                last, bias = consumer, added
    is_transposed = node.op_type != "Conv" and not node.attributes.get_int("transB")
    branch = _Branch(node, last, weights, is_transposed, constant(bias))
    if not is_plain or (bias and (branch.bias is None or branch.bias.shape != (branch.width,))):
        return None
    return (node.inputs[0], node.op_type, attributes), branch


def _merged(branches: Sequence[_Branch], g: Builder) -> Sequence[ir.Value]:
    node, x = branches[0].node, branches[0].node.inputs[0]
    filters = np.concatenate([branch.filters() for branch in branches])
    biases = None
    if any(branch.bias is not None for branch in branches):
        biases = np.concatenate([branch.biases() for branch in branches])
    if node.op_type == "MatMul":
        whole = g.MatMul(x, filters.T)
        whole = whole if biases is None else g.Add(whole, biases)
    else:
        whole = g.like(
            node, x, filters, biases, **({"transB": 1} if node.op_type == "Gemm" else {})
        )
    axis = g.rank(whole) - 1 if node.op_type == "MatMul" else 1
    attributes = {"axis": axis, "split": [branch.width for branch in branches]}
    return g.node("Split", [whole], attributes, outputs=len(branches)).outputs


@sweep
def merge_parallel_layers(editor: Editor) -> None:
    """Run the MatMuls, Gemms or Convs that read one tensor as a single one."""
    editor.facts.infer_graph(editor.root)
    editor.changes = Change.ROUNDING
    for graph in list(walk.graphs(editor.root)):
        order = {node: index for index, node in enumerate(graph)}
        groups = defaultdict(list)
        for node in graph:
            found = _branch(node, editor)
            if found and editor.gate.hides(editor.changes, found[1].last.outputs[0]):
                groups[found[0]].append(found[1])
        for branches in (group for group in groups.values() if len(group) > 1):
            branches.sort(key=lambda branch: order[branch.last])
            builders = [Builder(editor, branch.last, [branch.node]) for branch in branches]
            try:
                parts = _merged(branches, builders[0])
            except DECLINED:
                parts = ()
            if not parts or not editor.may_fire(branches[0].last.outputs[0]):
                builders[0].discard()
                continue
            for builder, part in zip(builders, parts, strict=True):
                builder.commit([part])
