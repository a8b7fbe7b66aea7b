"""Rules that make a graph faster on ONNX Runtime's CPU provider, and no longer portable.

They come in groups that help or hurt together. They apply to float32 alone, and may assume that
activations are finite.
"""

import contextlib
from collections.abc import Collection, Sequence
from pathlib import Path

import onnx_ir as ir

from graphkiln import passes
from graphkiln.errors import GraphkilnError
from graphkiln.model import prepare, walk
from graphkiln.model.load import Loaded, load
from graphkiln.optimise import Optimiser
from graphkiln.passes import Rules, affine, common_subexpressions
from graphkiln.rewrite import Rule
from graphkiln.rewrite.trace import Trace
from graphkiln.targets.lowering import (
    attention,
    blocked,
    fused,
    lifting,
    lookup,
    opset,
    parallel,
    products,
    rotary,
    upsampling,
    winograd,
)

GROUPS: dict[str, Rules] = {
    "lookup": [*lookup.RULES],
    "nan_guards": [*attention.GUARD_RULES],
    "rotary": [*rotary.RULES],
    "long_attention": [attention.use_kernel_for_long_attention],
    "attention": [attention.use_attention_kernel],
    "parallel": [*parallel.RULES],
    "products": [*products.RULES],
    "fused": [*fused.RULES],
    "upsampling": [*upsampling.RULES],
    "lifting": [*lifting.RULES],
    "blocked": [*blocked.RULES],
    "large_winograd": [winograd.winograd_conv],
    "winograd": [winograd.winograd_conv_of_any_size],
}
"""In the order in which they run."""

_TIDY: Rules = [*passes.SIMPLIFY, affine.fuse_conv_scale_shift]


def all_rules() -> Rules:
    """Every lowering rule."""
    return [each for rules in GROUPS.values() for each in rules]


def load_flat(path: Path, work: Path) -> Loaded:
    """Load a model with its functions inlined, and at an opset that all rules can spell."""
    loaded = load(path, work)
    # Most rules do without either.
    with contextlib.suppress(GraphkilnError):
        loaded = prepare.inline(loaded)
    return opset.raised(loaded, products.OPSET)


def lower(
    path: Path, work: Path, groups: Collection[str], trace: Trace, precision: Sequence[Rule] = ()
) -> Loaded:
    """Load the model at `path`; apply `precision`, then `groups`, each as a stage of `trace`."""
    loaded = (load_flat if precision or "products" in groups else load)(path, work)
    optimiser = Optimiser(loaded, trace)
    stages: dict[str, Rules] = {"precision": list(precision)} if precision else {}
    for name, rules in (stages | {name: GROUPS[name] for name in GROUPS if name in groups}).items():
        fired = len(trace.firings)
        optimiser.run_stage(name, rules)
        if len(trace.firings) > fired:
            # These look for the nodes that they made, which tidying would disturb.
            tidy = [*common_subexpressions.RULES] if name in ("precision", "products") else _TIDY
            optimiser.run_stage(name, [*tidy, *rules])
    if trace.firings:
        optimiser.run_stage("tidy", _TIDY)
    optimiser.finish(fix_outputs=False)
    import_extensions(loaded.model)
    return loaded


def import_extensions(model: ir.Model) -> None:
    """Import ONNX Runtime's own domain wherever rules have used it."""
    for root in walk.roots(model):
        if any(node.domain == fused.MICROSOFT for node in walk.nodes(root)):
            for imports in (root.opset_imports, model.opset_imports):
                imports.setdefault(fused.MICROSOFT, 1)
