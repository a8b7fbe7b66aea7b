"""Find the values in which the last bit matters.

`x + 0` turns -0.0 into 0.0, and `(x * a) * b` rounds differently from `x * (a * b)`. Neither shows,
unless the result reaches a step in some function: a division by it, a Floor, a comparison. Both
analyses follow such operators upwards until a sum of many terms, whose rounding no runtime
promises anyway.
"""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from graphkiln.model import walk
from graphkiln.model.operators import COMPARISONS, constant
from graphkiln.rewrite import Editor

_MIXING = frozenset(
    {"AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "Gemm", "GlobalAveragePool"}
    | {"GRU", "InstanceNormalization", "LayerNormalization", "LogSoftmax", "LSTM", "MatMul"}
    | {"Shape", "Size", "Softmax"}
)
_NEVER_NEGATIVE_ZERO = _MIXING | {"Abs", "Cos", "Exp", "Sigmoid", "Softplus"}
_STEPS = COMPARISONS | {"Ceil", "Floor", "Mod", "Range", "Resize", "Round", "Sign", "Upsample"}

Operands = Iterable[ir.Value | None]


def sign_of_zero_matters(editor: Editor) -> set[str | None]:
    """The names of values that may end up as a divisor."""

    def divisors(node: ir.Node) -> Operands:
        if node.op_type == "Pow":
            exponent = constant(node.inputs[1])
            return () if exponent is not None and (exponent.numpy() >= 0).all() else node.inputs[:1]
        return {"Div": node.inputs[1:], "Reciprocal": node.inputs}.get(node.op_type, ())

    return _upstream(editor, divisors, _NEVER_NEGATIVE_ZERO)


def rounding_matters(editor: Editor) -> set[str | None]:
    """The names of values that may be rounded to a whole number or compared."""

    def stepped(node: ir.Node) -> Operands:
        if node.op_type in ("Cast", "CastLike"):
            dtype = editor.facts.of(node.outputs[0]).dtype
            return () if dtype is not None and dtype.is_floating_point() else node.inputs
        if node.op_type in ("Resize", "Upsample"):
            return node.inputs[1:]
        return node.inputs if node.op_type in _STEPS else ()

    return _upstream(editor, stepped, _MIXING)


def _upstream(
    editor: Editor, sensitive: Callable[[ir.Node], Operands], barriers: frozenset[str]
) -> set[str | None]:
    pending: list[ir.Value | None] = []
    if editor.root is not editor.model.graph:
        pending += editor.root.outputs  # A function cannot see what its callers do.
    for node in walk.nodes(editor.root):
        if graphs := walk.subgraphs(node):
            pending += (value for graph in graphs for value in graph.outputs)
        pending += node.inputs if graphs or not editor.opset.signature(node) else sensitive(node)
    names: set[str | None] = set()
    while pending:
        value = pending.pop()
        if value is not None and value.name not in names:
            names.add(value.name)
            producer = value.producer()
            if producer is not None and producer.op_type not in barriers:
                pending += producer.inputs
    return names
