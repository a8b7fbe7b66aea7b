"""Spell an omitted last input in the way that ONNX Runtime survives.

The standard lets a node leave out its last input, or give it an empty name. For the bias of a
LayerNormalization, the second kills the process that optimises the model. A function that passes
on an input that its caller left out comes to the same.
"""

import onnx

from graphkiln.ir import protos

_NORMS = frozenset({"LayerNormalization", "SimplifiedLayerNormalization"})
_BIAS = 2


def _biased(body: protos.Body) -> list[onnx.NodeProto]:
    return [n for n in body.node if n.op_type in _NORMS and not n.domain and len(n.input) == 3]


def has_unnamed_bias(model: onnx.ModelProto) -> bool:
    """Whether ONNX Runtime may come upon such a bias."""
    nodes = (node for body in protos.bodies(model) for node in _biased(body))
    return any(not node.input[_BIAS] for node in nodes) or is_bias_left_to_calls(model)


def is_bias_left_to_calls(model: onnx.ModelProto) -> bool:
    """Whether a bias is a function's input, and some call leaves an input out."""
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    formals = {name for function in model.functions for name in function.input}
    if not formals:
        return False
    biases = {node.input[_BIAS] for body in protos.bodies(model) for node in _biased(body)}
    return bool(biases & formals) and any(
        sum(map(bool, node.input)) < len(function.input)
        for node in protos.nodes(model)
        if (function := functions.get((node.domain, node.op_type, node.overload)))
    )


def drop_unnamed_biases(model: onnx.ModelProto) -> None:
    """Leave them out, which means the same."""
    for body in protos.bodies(model):
        for node in _biased(body):
            if not node.input[_BIAS]:
                del node.input[_BIAS]
