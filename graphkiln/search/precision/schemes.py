"""The schemes of each precision, and the rules that apply a mix of them to a graph."""

from collections.abc import Mapping

import onnx_ir as ir

from graphkiln.rewrite import Builder, Rule, Var, any_op, rule
from graphkiln.search.precision import convolutions, half
from graphkiln.search.precision import matmuls as matmuls
from graphkiln.search.precision.layers import CONVOLUTIONS, MATMULS, Calibration, Layer, Scheme

SCHEMES: Mapping[str, Mapping[str, Mapping[str, Scheme]]] = {
    "int8": {MATMULS: matmuls.SCHEMES, CONVOLUTIONS: convolutions.SCHEMES},
    "fp16": {MATMULS: half.SCHEMES, CONVOLUTIONS: half.SCHEMES},
}
"""By precision, then by kind of layer, then by name."""

LAYER = any_op("Conv", "Gemm", "MatMul")(Var("x"))

Mix = Mapping[Layer, str]
"""The scheme of each layer that does not keep its precision."""


def rules(precision: str, mix: Mix, known: Calibration) -> tuple[Rule, ...]:
    """The rules that give a graph this mix."""
    chosen = {
        output: SCHEMES[precision][layer.kind][name]
        for layer, name in mix.items()
        for output in layer.outputs
    }

    @rule(LAYER)
    def lower_precision(node: ir.Node, x: ir.Value, g: Builder) -> ir.Value | None:
        """Run a layer by the scheme that the search chose for it."""
        scheme = chosen.get(node.outputs[0].name or "")
        return None if scheme is None else scheme(node, x, known, g)

    joins = half.RULES if precision == "fp16" else [*matmuls.RULES, *convolutions.rules(known)]
    return (lower_precision, *joins)
