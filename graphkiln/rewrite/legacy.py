"""Carry a model from opset 6 to 7, where broadcasting became numpy's.

onnx's converter needs fixed sizes for this step, and aligns some operands at the wrong axis. Before
opset 7, a second operand lines up with the first from the node's `axis` on, and PRelu's slope from
the channels on. Axes of size 1 after it give the same under numpy's rule.
"""

from collections.abc import Iterator

import onnx_ir as ir

from graphkiln.analysis.shapes import Facts
from graphkiln.ir import walk
from graphkiln.ir.names import Names
from graphkiln.ir.operators import is_same_in
from graphkiln.ir.validate import GraphError

FIRST_MODERN_OPSET = 7

_BINARY = frozenset(
    {"Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor"}
)


def _legacy_nodes(model: ir.Model) -> Iterator[ir.Node]:
    own = model.opset_imports.get("", FIRST_MODERN_OPSET)
    for node in walk.model_nodes(model) if own < FIRST_MODERN_OPSET else ():
        if not node.domain and not is_same_in("", node.op_type, own, FIRST_MODERN_OPSET):
            yield node


def first_legacy_node(model: ir.Model) -> ir.Node | None:
    """A node that means something else at opset 7. No rule may see one, and no kernel runs it."""
    return next((node for node in _legacy_nodes(model) if node.op_type != "Reshape"), None)


def needs_reshape_upgrade(model: ir.Model) -> bool:
    """The exception: ONNX Runtime runs the Reshape whose shape is an attribute, up to opset 4."""
    return {node.op_type for node in _legacy_nodes(model)} == {"Reshape"}


def modernise(model: ir.Model) -> None:
    """Make a model of opset 6, without functions, one of opset 7, or raise `GraphError`."""
    model.opset_imports[""] = FIRST_MODERN_OPSET
    names, facts = Names(model.graph), Facts.of_model(model)

    def carry(graph: ir.Graph) -> None:
        for node in list(graph):
            if not node.domain:
                _carry(node, facts, names)
            facts.infer(node)
            for subgraph in walk.subgraphs(node):
                carry(subgraph)
                facts.infer(node)

    carry(model.graph)


def _carry(node: ir.Node, facts: Facts, names: Names) -> None:
    def take(name: str) -> object:
        attribute = node.attributes.pop(name, None)
        return attribute and attribute.value

    if node.op_type in _BINARY:
        is_broadcast, axis = take("broadcast"), take("axis")
        if is_broadcast and isinstance(axis, int):
            _align(node, axis, facts, names)
    elif node.op_type == "PRelu":
        _align(node, 1, facts, names)
    elif node.op_type == "Gemm":
        take("broadcast")
    elif node.op_type in ("BatchNormalization", "Dropout"):
        # Exporters that leave the switch out tell a BatchNormalization's mode by its outputs.
        is_test, has_statistics = take("is_test"), any(v.name for v in node.outputs[1:])
        is_norm = node.op_type == "BatchNormalization"
        if (is_norm and has_statistics) or not (is_test or (is_norm and is_test is None)):
            raise GraphError(f"{walk.describe(node)} is in training mode; export for inference")
    elif node.op_type == "Upsample":
        scales = [1.0, 1.0, take("height_scale"), take("width_scale")]
        mode = "linear" if take("mode") == "bilinear" else "nearest"
        for attribute in ir.convenience.convert_attributes({"scales": scales, "mode": mode}):  # type: ignore[dict-item]
            node.attributes.add(attribute)
    elif node.op_type in ("GRU", "LSTM", "RNN"):
        reason = "its equations do not transpose the recurrent weights, as later ones do"
        raise GraphError(f"{walk.describe(node)} is ambiguous: {reason}; export the model again")


def _align(node: ir.Node, axis: int, facts: Facts, names: Names) -> None:
    """Have the second operand's first axis meet the first one's `axis`."""
    first, second = (facts.of(value).shape for value in node.inputs)
    if second is not None and all(size == 1 for size in second):
        return
    if first is None or second is None:
        raise GraphError(f"{walk.describe(node)} broadcasts by axis, and a rank is not known")
    if len(second) == len(first):
        return
    # Caffe2, whose rule this is, aligns at the end for -1.
    trailing = 0 if axis == -1 else len(first) - axis - len(second)
    if node.op_type == "PRelu":
        trailing = max(trailing, 0)
    if axis < -1 or trailing < 0:
        raise GraphError(f"the operands of {walk.describe(node)} do not fit at axis {axis}")
    if trailing:
        assert node.graph is not None
        axes = ir.AttrInt64s("axes", range(len(second), len(second) + trailing))
        aligned = ir.Value(name=names.fresh("aligned"))
        unsqueeze = ir.Node("", "Unsqueeze", node.inputs[1:], [axes], outputs=[aligned], name="")
        node.graph.insert_before(node, unsqueeze)
        facts.infer(unsqueeze)
        walk.set_input(node, 1, aligned)
