"""Find the values in which the last bit does not matter.

`x + 0` turns -0.0 into 0.0, and `(x * a) * b` rounds differently from `x * (a * b)`. Neither shows,
unless the result reaches a step in some function: a division by it, a Floor, a comparison. Both
analyses follow such operators upwards until a sum of many terms, whose rounding no runtime
promises anyway.
"""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from graphkiln.ir import walk
from graphkiln.ir.operators import COMPARISONS, constant
from graphkiln.rewrite import Editor

_MIXING = frozenset(
    {"AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "Gemm", "GlobalAveragePool"}
    | {"GRU", "InstanceNormalization", "LayerNormalization", "LogSoftmax", "LSTM", "MatMul"}
    | {"Shape", "Size", "Softmax"}
)
_NEVER_NEGATIVE_ZERO = _MIXING | {"Abs", "Cos", "Exp", "Sigmoid", "Softplus"}
_STEPS = COMPARISONS | {"BitCast", "Ceil", "Floor", "Mod", "QuantizeLinear", "Range", "Round"}
# The last bit of a large angle is a large part of its sine.
_STEPS |= {"Cos", "Sign", "Sin", "Tan"}

Operands = Iterable[ir.Value | None]


def ignoring_sign_of_zero(editor: Editor) -> set[ir.Value]:
    """The values that never end up as a divisor, as text or as bits."""

    def divisors(node: ir.Node) -> Operands:
        if node.op_type == "Pow":
            exponent = constant(node.inputs[1])
            return () if exponent is not None and (exponent.numpy() >= 0).all() else node.inputs[:1]
        if node.op_type in ("Cast", "CastLike"):
            is_number = editor.facts.of(node.outputs[0]).dtype not in (None, ir.DataType.STRING)
            return () if is_number else node.inputs[:1]
        if node.op_type == "Div":
            return node.inputs[1:]
        return node.inputs if node.op_type in ("BitCast", "Reciprocal") else _hidden(node, editor)

    return _clear_of(editor, divisors, _NEVER_NEGATIVE_ZERO, _results(editor))


def ignoring_rounding(editor: Editor) -> set[ir.Value]:
    """The values that are never rounded to a whole number or compared."""
    return _clear_of(
        editor,
        lambda node: (*_stepped(node, editor), *_hidden(node, editor)),
        _MIXING,
        _results(editor),
    )


def not_seen_rounded(editor: Editor) -> set[ir.Value]:
    """The same, but taking it that loops, callers and custom operators do neither."""
    return _clear_of(editor, lambda node: _stepped(node, editor), _MIXING)


def _stepped(node: ir.Node, editor: Editor) -> Operands:
    if node.op_type in ("Cast", "CastLike"):
        dtype = editor.facts.of(node.outputs[0]).dtype
        return () if dtype is not None and dtype.is_floating_point() else node.inputs[:1]
    if node.op_type in ("Resize", "Upsample"):
        return node.inputs[1:]
    return node.inputs if node.op_type in _STEPS else ()


def _hidden(node: ir.Node, editor: Editor) -> Operands:
    """What the node hands on to code that is not followed: a loop, a function, a custom kernel."""
    graphs = walk.subgraphs(node)
    if node.op_type == "If" or not (graphs or editor.opset.signature(node) is None):
        return ()
    return (*node.inputs, *(value for graph in graphs for value in graph.outputs))


def _results(editor: Editor) -> Operands:
    """A function cannot see what its callers do with its outputs."""
    return () if editor.root is editor.model.graph else editor.root.outputs


def _clear_of(
    editor: Editor,
    sensitive: Callable[[ir.Node], Operands],
    barriers: frozenset[str],
    given: Operands = (),
) -> set[ir.Value]:
    """The values that reach no sensitive operand. One made later is not among them."""
    clear = {value for node in walk.nodes(editor.root) for value in node.outputs}
    pending = [*given, *(value for node in walk.nodes(editor.root) for value in sensitive(node))]
    while pending:
        value = pending.pop()
        if value is not None and value in clear:
            clear.remove(value)
            producer = value.producer()
            if producer is not None and producer.op_type not in barriers:
                clear.difference_update(producer.outputs)
                pending += producer.inputs
                pending += (v for graph in walk.subgraphs(producer) for v in graph.outputs)
    return clear
