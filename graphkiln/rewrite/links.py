"""Follow and change the links between nodes in constant time, where onnx-ir would copy them all."""

import onnx_ir as ir

from graphkiln.ir import walk

_WIDE = 16


def set_input(node: ir.Node, index: int, value: ir.Value | None) -> None:
    """Make `value` the node's input at `index`."""
    inputs = node.inputs
    if len(inputs) < _WIDE or node.device_configurations:
        node.replace_input_with(index, value)
        return
    if not isinstance(inputs, list):
        node._inputs = inputs = list(inputs)  # type: ignore[assignment]
    if (old := inputs[index]) is not None:
        old._remove_usage(node, index)
    inputs[index] = value
    if value is not None:
        value._add_usage(node, index)


def clear_inputs(node: ir.Node) -> None:
    """Stop the node from counting as a consumer of anything."""
    for index in range(len(node.inputs)):
        set_input(node, index, None)


def sole_consumer(value: ir.Value) -> ir.Node | None:
    """The node that reads `value`, if it is in the same graph and that is the value's only use."""
    if value.is_graph_output() or walk.consumer_count(value) != 1:
        return None
    ((consumer, _),) = value.uses()
    return consumer if consumer.graph is value.graph else None
