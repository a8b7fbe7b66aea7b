"""Rules that make a graph faster on ONNX Runtime's CPU provider, and no longer portable.

They come in groups that help or hurt together. They apply to float32 alone.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from graphkiln import passes
from graphkiln.analysis.exactness import mark_as_stage
from graphkiln.backend.lowering import (
    attention,
    blocked,
    fused,
    lifting,
    lookup,
    matmuls,
    opset,
    parallel,
    rotary,
    selections,
    upsampling,
    winograd,
)
from graphkiln.errors import GraphkilnError
from graphkiln.ir import inline, walk
from graphkiln.ir.load import Loaded, load
from graphkiln.passes import Rules, affine, common_subexpressions
from graphkiln.rewrite import Change, Rule, Sweep, prepare, rules_in
from graphkiln.rewrite.manager import PassManager
from graphkiln.rewrite.trace import Trace

GROUPS: dict[str, Rules] = {
    "selections": rules_in(selections),
    "lookup": rules_in(lookup),
    "nan_guards": [*attention.GUARD_RULES],
    "rotary": rules_in(rotary),
    "long_attention": [attention.use_kernel_for_long_attention],
    "attention": [attention.use_attention_kernel],
    "parallel": rules_in(parallel),
    "matmuls": rules_in(matmuls),
    "fused": rules_in(fused),
    "upsampling": rules_in(upsampling),
    "lifting": rules_in(lifting),
    "blocked": rules_in(blocked),
    "large_winograd": [winograd.winograd_conv],
    "winograd": [winograd.winograd_conv_of_any_size],
}
"""In the order in which they run."""

BEFORE_NATIVE = frozenset({"selections", "lookup", "fused"})
"""The groups that our own kernels gain by too. The others get the nodes that those leave."""

_TIDY: Rules = [*passes.SIMPLIFY, affine.fuse_conv_scale_shift]


def all_rules() -> Rules:
    """Every lowering rule."""
    return [each for rules in GROUPS.values() for each in rules]


def open_graph(
    path: Path, work: Path, trace: Trace, *, flat: bool = True, is_last: bool = True
) -> Loaded:
    """Load a portable graph with its composites and groups inlined.

    If `flat`, so are its other functions, and its opset is raised for the rules that need that.
    Unless it `is_last`, it is a stage that others follow.
    """
    loaded = load(path, work)
    had_composites = inline.inline(loaded.model, inline.is_ours)
    if flat:
        try:
            loaded = opset.raised(prepare.flatten(loaded), matmuls.OPSET)
        except GraphkilnError:  # Most rules do without.
            return open_graph(path, work, trace, flat=False, is_last=is_last)
    if not is_last:
        mark_as_stage(loaded.model)
    if had_composites:  # They have kept their operators from the portable graph's fusions.
        manager = PassManager(loaded, trace)
        for name in ("recognise", "fuse"):
            manager.run_pass(name, passes.PASSES[name])
    return loaded


class Lowering:
    """One graph, to which groups of rules are applied. Each is a pass of `trace`."""

    def __init__(
        self, path: Path, work: Path, trace: Trace, *, flat: bool, is_last: bool = True
    ) -> None:
        self._trace, self._fired_before = trace, len(trace.firings)
        self.loaded = open_graph(path, work, trace, flat=flat, is_last=is_last)
        self.manager = PassManager(self.loaded, trace, lowering=True)
        # These look through nodes that our own kernels are about to hide.
        self.manager.gate.analyse()
        winograd.prove_inputs_finite(self.manager.facts, self.manager.bounds)

    @property
    def has_fired(self) -> bool:
        """Whether any rule has changed a graph since this one was opened."""
        return len(self._trace.firings) > self._fired_before

    def apply(self, groups: Collection[str], precision: Sequence[Rule | Sweep] = ()) -> None:
        """Apply `precision`, and then `groups`."""
        # Lower precision changes results on purpose, and its error is measured.
        lossy = [replace(each, changes=Change.NOTHING) for each in precision]
        chosen: dict[str, Rules] = {"precision": lossy} if lossy else {}
        if "fused" in groups:  # The portable graph goes without what would hinder a quantiser.
            chosen["layers"] = passes.FUSE
        chosen |= {name: GROUPS[name] for name in GROUPS if name in groups}
        for name, rules in chosen.items():
            fired = len(self._trace.firings)
            self.manager.run_pass(name, rules)
            if len(self._trace.firings) > fired:
                # These look for the nodes that they made, which tidying would disturb.
                tidy = (
                    rules_in(common_subexpressions) if name in ("precision", "matmuls") else _TIDY
                )
                self.manager.run_pass(name, [*tidy, *rules])

    def finish(self) -> ir.Model:
        """Tidy up, and return the model."""
        if self.has_fired:
            self.manager.run_pass("tidy", _TIDY)
        self.manager.finish(fix_outputs=False)
        import_extensions(self.loaded.model)
        return self.loaded.model


def import_extensions(model: ir.Model) -> None:
    """Import ONNX Runtime's own domain wherever rules have used it."""
    for root in walk.roots(model):
        if any(node.domain == fused.MICROSOFT for node in walk.nodes(root)):
            for imports in (root.opset_imports, model.opset_imports):
                imports.setdefault(fused.MICROSOFT, 1)
