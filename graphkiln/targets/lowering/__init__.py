"""Rules that make a graph faster on ONNX Runtime's CPU provider, and no longer portable.

They come in groups that help or hurt together. They apply to float32 alone, and may assume that
activations are finite.
"""

import contextlib
from collections.abc import Collection
from pathlib import Path

from graphkiln import passes
from graphkiln.errors import GraphkilnError
from graphkiln.model import prepare, walk
from graphkiln.model.load import Loaded, load
from graphkiln.optimise import Optimiser
from graphkiln.passes import Rules, affine, common_subexpressions
from graphkiln.rewrite.trace import Trace
from graphkiln.targets.lowering import (
    attention,
    blocked,
    fused,
    lifting,
    lookup,
    products,
    upsampling,
)

GROUPS: dict[str, Rules] = {
    "lookup": [*lookup.RULES],
    "nan_guards": [*attention.GUARD_RULES],
    "long_attention": [attention.use_kernel_for_long_attention],
    "attention": [attention.use_attention_kernel],
    "products": [*products.RULES],
    "fused": [*fused.RULES],
    "upsampling": [*upsampling.RULES],
    "lifting": [*lifting.RULES],
    "blocked": [*blocked.RULES],
}
"""In the order in which they run."""

_TIDY: Rules = [*passes.SIMPLIFY, affine.fuse_conv_scale_shift]


def all_rules() -> Rules:
    """Every lowering rule."""
    return [each for rules in GROUPS.values() for each in rules]


def lower(path: Path, work: Path, groups: Collection[str], trace: Trace) -> Loaded:
    """Load the model at `path` and apply `groups`, each as a stage of `trace`."""
    loaded = load(path, work)
    if "products" in groups and 0 < loaded.model.opset_imports.get("", 0) < products.OPSET:
        with contextlib.suppress(GraphkilnError):  # The other groups do without it.
            loaded = prepare.upgrade(loaded, products.OPSET)
    optimiser = Optimiser(loaded, trace)
    for name in (name for name in GROUPS if name in groups):
        fired = len(trace.firings)
        optimiser.run_stage(name, GROUPS[name])
        if len(trace.firings) > fired:
            # Products look for the nodes that they made, which tidying would disturb.
            tidy = [*common_subexpressions.RULES] if name == "products" else _TIDY
            optimiser.run_stage(name, [*tidy, *GROUPS[name]])
    if trace.firings:
        optimiser.run_stage("tidy", _TIDY)
    optimiser.finish(fix_outputs=False)
    for root in walk.roots(loaded.model):
        if any(node.domain == fused.MICROSOFT for node in walk.nodes(root)):
            for imports in (root.opset_imports, loaded.model.opset_imports):
                imports.setdefault(fused.MICROSOFT, 1)
    return loaded
