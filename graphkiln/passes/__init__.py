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
from graphkiln.rewrite import Rule, Sweep, rules_in

Rules = list[Rule | Sweep]

SIMPLIFY = rules_in(
    dead_code,
    no_ops,
    shape_arithmetic,
    folding,
    control_flow,
    transposes,
    views,
    broadcasting,
    sequences,
    packing,
    common_subexpressions,
)
RECOGNISE = rules_in(activations, normalisation)
FUSE = rules_in(gemm, affine, padding)

PASSES: dict[str, Rules] = {
    "simplify": SIMPLIFY,
    # Composite operators are recognised before their constants can be folded into neighbours.
    "recognise": RECOGNISE,
    "fuse": [*SIMPLIFY, *RECOGNISE, *FUSE],
}


def all_rules() -> Rules:
    """Every rule once, in the order in which they are tried."""
    return list(dict.fromkeys(each for rules in PASSES.values() for each in rules))
