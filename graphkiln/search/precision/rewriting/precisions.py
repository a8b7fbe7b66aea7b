"""The lower precisions, and the rules that apply a mix of their schemes to a graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from graphkiln.backend.recipe import Recipe
from graphkiln.rewrite import Builder, Rule, Sweep, Var, any_op, rule, rules_in
from graphkiln.runtime.host import VNNI
from graphkiln.search.precision.mixer import Mix
from graphkiln.search.precision.rewriting import convolutions, half, matmuls
from graphkiln.search.precision.rewriting.layers import CONVOLUTIONS, MATMULS, Calibration, Scheme
from graphkiln.targets.target import Target

LAYER = any_op("Conv", "Gemm", "MatMul")(Var("x"))


@dataclass(frozen=True)
class Precision:
    """A number format, and all that the search needs to know of it."""

    name: str
    schemes: Mapping[str, Mapping[str, Scheme]]
    """By kind of layer, then by name."""
    joins: Callable[[Calibration], Sequence[Rule | Sweep]]
    """The rules that tidy up between lowered layers."""
    calibrates: bool
    """Whether its schemes need the ranges of activations."""
    features: frozenset[str] = frozenset()
    """Features of a CPU that its sessions come to need, if the target has them."""

    def applied(self, recipe: Recipe, mix: Mix, known: Calibration, target: Target) -> Recipe:
        """`recipe`, with the rules that give a graph this mix."""
        chosen = {
            output: self.schemes[layer.kind][name]
            for layer, name in mix.items()
            for output in layer.outputs
        }

        @rule(LAYER)
        def lower_precision(node: ir.Node, x: ir.Value, g: Builder) -> ir.Value | None:
            """Run a layer by the scheme that the search chose for it."""
            scheme = chosen.get(node.outputs[0].name or "")
            return None if scheme is None else scheme(node, x, known, g)

        rules = lower_precision, *self.joins(known)
        return replace(recipe, precision=rules, needs=self.features & target.features)


INT8 = Precision(
    "int8",
    {MATMULS: matmuls.SCHEMES, CONVOLUTIONS: convolutions.SCHEMES},
    joins=lambda known: [*rules_in(matmuls), *convolutions.rules(known)],
    calibrates=True,
    features=frozenset({VNNI}),
)
FP16 = Precision(
    "fp16",
    dict.fromkeys((MATMULS, CONVOLUTIONS), half.SCHEMES),
    joins=lambda _: rules_in(half),
    calibrates=False,
)
PRECISIONS = {each.name: each for each in (INT8, FP16)}
