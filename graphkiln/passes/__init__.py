"""Device-independent rules, one topic a file, and the passes that they run in."""

from graphkiln.passes import (
    activations,
    affine,
    broadcasting,
    common_subexpressions,
    control_flow,
    dead_code,
    folding,
    gemm,
    no_ops,
    normalisation,
    packing,
    padding,
    sequences,
    shape_arithmetic,
    transposes,
    views,
)
from graphkiln.rewrite import Rule, Sweep

Rules = list[Rule | Sweep]

SIMPLIFY: Rules = [
    *dead_code.RULES,
    *no_ops.RULES,
    *shape_arithmetic.RULES,
    *folding.RULES,
    *control_flow.RULES,
    *transposes.RULES,
    *views.RULES,
    *broadcasting.RULES,
    *sequences.RULES,
    *packing.RULES,
    *common_subexpressions.RULES,
]
RECOGNISE: Rules = [*activations.RULES, *normalisation.RULES]
FUSE: Rules = [*gemm.RULES, *affine.RULES, *padding.RULES]

PASSES: dict[str, Rules] = {
    "simplify": SIMPLIFY,
    # Composite operators are recognised before their constants can be folded into neighbours.
    "recognise": RECOGNISE,
    "fuse": [*SIMPLIFY, *RECOGNISE, *FUSE],
}


def all_rules() -> Rules:
    """Every rule once, in the order in which they are tried."""
    return list(dict.fromkeys(each for rules in PASSES.values() for each in rules))
