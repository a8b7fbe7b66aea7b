"""Build sessions for a device with the CPU beside it, so that nodes run where they are wanted.

The provider decides what it takes. We only send more to the CPU, by marking nodes: those that are
pinned there, whose kernel went wrong, that share a composite with one that is there, or that form
an island. Where one session does not honour the pins, the graph is cut into several.
"""

import functools
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from graphkiln.analysis.observe import observe
from graphkiln.analysis.shapes import Facts
from graphkiln.analysis.sizes import Sizes
from graphkiln.analysis.workload import Workload
from graphkiln.backend.optimisers import allowance
from graphkiln.backend.placement import saved
from graphkiln.backend.placement.islands import find_islands
from graphkiln.backend.placement.origins import Origin, Origins
from graphkiln.backend.placement.pins import Pin
from graphkiln.backend.placement.reasons import Reason, SupportProbe
from graphkiln.backend.placement.segments import partition
from graphkiln.backend.recipe import Recipe
from graphkiln.backend.split.stages import cut_model
from graphkiln.errors import Code, GraphkilnError
from graphkiln.ir import walk
from graphkiln.ir.load import load
from graphkiln.ir.save import data_path, save, save_proto
from graphkiln.ort.saving import save_optimised
from graphkiln.ort.session import OrtError, open_recording
from graphkiln.runtime.manifest import SessionSpec
from graphkiln.targets import support
from graphkiln.targets.target import CPU, Target

_ISLAND = Reason("island", "between nodes on the CPU, it is too small to pay for its copies")
_APART = "apart"


@dataclass(frozen=True)
class _Placed:
    """A saved session, and where ONNX Runtime puts its nodes."""

    spec: SessionSpec
    model: ir.Model
    origins: dict[ir.Node, Origin]
    on_cpu: set[ir.Node]

    def call_of(self, node: ir.Node) -> str | None:
        return self.origins[node].call if node in self.origins else None


@dataclass(frozen=True)
class Placer:
    """Builds for a target that is not the CPU."""

    target: Target
    work: Path
    origins: Origins
    pins: Mapping[str, Pin]

    @functools.cached_property
    def can_pin(self) -> bool:
        """Whether one session can keep nodes off the device."""
        return support.can_pin(self.target)

    def build(
        self, source: Path, folder: Path, recipe: Recipe, name: str, workload: Workload
    ) -> list[SessionSpec]:
        """Write the file `name` in `folder` or, where one session will not do, several.

        `source` must have the names of `origins`.
        """
        with tempfile.TemporaryDirectory(dir=self.work) as scratch:
            return _Job(self, folder, recipe, Path(scratch)).run(source, name, workload)

    def forced_to_cpu(self, recipe: Recipe) -> dict[str, Reason]:
        """The nodes that must be on the CPU whatever the provider takes, by origin."""
        forced, target = {}, self.target
        for name, origin in self.origins.nodes.items():
            if (pin := self.pins.get(name)) is not None:
                if pin.device == CPU:
                    forced[name] = Reason("pinned", f"pinned by {pin.selector}={CPU}")
            elif origin.operator in recipe.disabled_device_kernels:
                detail = f"{origin.operator} fails or is wrong on {target.device}"
                forced[name] = Reason("wrong_result", detail)
            elif origin.default is not None and target.compiles:
                detail = f"{target.device} would ignore a value that is fed for {origin.default!r}"
                forced[name] = Reason("wrong_result", detail)
        return forced


class _Job:
    """One build. It adds to `forced` as it finds composites that are split."""

    def __init__(self, placer: Placer, folder: Path, recipe: Recipe, scratch: Path) -> None:
        self._target, self._origins, self._pins = placer.target, placer.origins, placer.pins
        self._can_pin = placer.can_pin
        self._folder, self._recipe, self._scratch = folder, recipe, scratch
        self._forced = placer.forced_to_cpu(recipe)
        self._apart: set[str] = set()
        """Nodes that the provider can run, and that only a session of their own keeps there."""

    def run(self, source: Path, name: str, workload: Workload) -> list[SessionSpec]:
        while True:
            self._spread_forcing()
            model = load(source, self._scratch).model
            names = {origin.name for origin in self._origins.trace(model.graph).values()}
            is_apart, is_forced = names & self._apart, names & self._forced.keys()
            if is_apart or (is_forced and not self._can_pin):
                built = list(self._in_parts(model, name))
            else:
                built = [self._session(model, name, on_device=True)]
            before = self._can_pin, set(self._forced), set(self._apart)
            for placed in built:
                self._learn_from(placed, before[2], is_part=len(built) > 1)
            if before == (self._can_pin, set(self._forced), self._apart):
                break
            for path in (self._folder / placed.spec.model for placed in built):
                path.unlink()
                data_path(path).unlink(missing_ok=True)
        if len(built) == 1 and self._can_pin:
            return [self._without_islands(built[0], workload)]
        return [placed.spec for placed in built]

    def _spread_forcing(self) -> None:
        """A node takes the rest of its composite to the CPU, and its subgraphs."""
        nodes = self._origins.nodes
        causes = {nodes[name].call: nodes[name] for name in self._forced if nodes[name].call}
        for name, origin in nodes.items():
            if (cause := causes.get(origin.call)) is not None:
                detail = f"{origin.composite} stays whole, and its {cause.operator} is on the CPU"
                self._forced.setdefault(name, Reason("composite", detail))
            if origin.parent is not None and origin.parent.name in self._forced:
                detail = f"it is inside {origin.parent.name!r}, which is on the CPU"
                self._forced.setdefault(name, Reason("control_flow", detail))

    def _learn_from(self, placed: _Placed, already_apart: set[str], *, is_part: bool) -> None:
        """Note what a session has not honoured."""
        probe = SupportProbe(self._target, placed.model)
        on_device = {placed.call_of(node) for node in placed.origins if node not in placed.on_cpu}
        for node, origin in placed.origins.items():
            pin = self._pins.get(origin.name)
            if node not in placed.on_cpu:
                self._can_pin &= origin.name not in self._forced
            elif pin is not None and pin.device != CPU:
                reason = self._forced.get(origin.name) or probe.why(node)
                if reason.code != "provider_choice" or origin.name in already_apart:
                    fault = f"{origin.name!r} cannot go to {pin.device}: {reason.detail}"
                    raise GraphkilnError(Code.PLACEMENT_FAILED, f"place {pin.selector!r}: {fault}")
                self._apart.add(origin.name)
            elif origin.name not in self._forced:
                # What a part refuses is better cut together with its neighbours on the CPU.
                is_refused = is_part and not self._can_pin and origin.parent is None
                if is_refused or (origin.call and origin.call in on_device):
                    self._forced[origin.name] = probe.why(node)

    def _session(self, model: ir.Model, name: str, *, on_device: bool) -> _Placed:
        """Optimise and save `model`, which this uses up."""
        target, path = self._target, self._folder / name
        source = self._scratch / "placed.onnx"
        traced = self._origins.trace(model.graph)
        barriers = self._barriers(model.graph, traced)
        model.graph.outputs.extend(barriers)
        save(model, source, external=True)
        reasons = self._reasons(traced)
        saved.mark_for_cpu(source, reasons)

        # Nodes that back off run on any CPU, in the form in which they are saved here.
        allowed = allowance(source, self._scratch, for_any_cpu=False)

        def spec_at(level: str) -> SessionSpec:
            spec = self._recipe.spec(target, name, level, allowed)
            spec = spec.with_config(support.LAYER_CONFIG) if reasons else spec
            return spec if on_device else spec.on_cpu()

        level = target.build_level if on_device else "ORT_ENABLE_EXTENDED"
        spec = spec_at(level)
        save_optimised(source, self._folder, spec.on_cpu() if target.compiles else spec)
        saved.tidy(path, {value.name or "" for value in barriers})
        final = load(path, self._scratch, as_written=True).model
        traced = self._origins.trace(final.graph)
        saved.mark_for_cpu(path, self._reasons(traced))
        spec = spec_at(target.load_level)
        names = open_recording(self._folder, spec).nodes_on_cpu() if on_device else None
        nodes = {node for node in walk.nodes(final.graph) if names is None or node.name in names}
        return _Placed(spec, final, traced, nodes)

    def _reasons(self, traced: Mapping[ir.Node, Origin]) -> dict[str, Reason]:
        forced = self._forced
        return {n.name or "": forced[o.name] for n, o in traced.items() if o.name in forced}

    def _barriers(self, graph: ir.Graph, traced: Mapping[ir.Node, Origin]) -> list[ir.Value]:
        """The tensors between nodes that are wanted apart. As outputs, no fusion removes them."""

        def side(node: ir.Node) -> str | None:
            name = traced[node].name if node in traced else ""
            if name in self._forced:
                return CPU
            return self._pins[name].device if name in self._pins else None

        crossing = (
            value
            for node in graph
            for value in walk.reads(node)
            if (producer := value.producer()) is not None and side(producer) != side(node)
        )
        return [value for value in dict.fromkeys(crossing) if not value.is_graph_output()]

    def _in_parts(self, model: ir.Model, name: str) -> Iterator[_Placed]:
        traced, device = self._origins.trace(model.graph), self._target.device

        def side(node: ir.Node) -> str:
            names = [traced[each].name for each in (node, *walk.inside(node)) if each in traced]
            deciding = names[:1] if self._can_pin else names
            if (cause := next((n for n in deciding if n in self._forced), None)) is None:
                return _APART if self._apart.intersection(names[:1]) else device
            for each in names:
                detail = f"it shares control flow with {cause!r}, which is on the CPU"
                self._forced.setdefault(each, Reason("control_flow", detail))
            return CPU

        segments = partition(model.graph, side, lambda n: traced[n].call if n in traced else None)
        if len(segments) == 1:
            yield self._session(model, name, on_device=segments[0].device != CPU)
            return
        place, facts = {node: i for i, node in enumerate(model.graph)}, Facts.inferred(model)
        groups = [[place[node] for node in segment.nodes] for segment in segments]
        for index, piece in enumerate(cut_model(model, groups, facts)):
            save_proto(piece, part := self._scratch / f"part-{index}.onnx", external=True)
            file = f"{name.removesuffix('.onnx')}-part-{index}.onnx"
            on_device = segments[index].device != CPU
            yield self._session(load(part, self._scratch).model, file, on_device=on_device)

    def _without_islands(self, placed: _Placed, workload: Workload) -> SessionSpec:
        path, graph = self._folder / placed.spec.model, placed.model.graph

        @functools.cache
        def sizes() -> Sizes:
            seen = functools.partial(observe, self._folder, placed.spec, workload.feed)
            return Sizes(placed.model, workload.shapes, seen)

        def may_move(node: ir.Node) -> bool:
            is_pinned = node in placed.origins and placed.origins[node].name in self._pins
            return not is_pinned and not walk.subgraphs(node)

        found = find_islands(graph, placed.on_cpu, placed.call_of, sizes)
        moved = {
            n.name or "": _ISLAND for nodes in found if all(map(may_move, nodes)) for n in nodes
        }
        if not moved:
            return placed.spec
        spec = placed.spec.with_config(support.LAYER_CONFIG)
        saved.mark_for_cpu(path, self._reasons(placed.origins) | moved)
        try:
            open_recording(self._folder, spec)
        except OrtError:  # The CPU lacks a kernel for an operator that was made for the device.
            saved.mark_for_cpu(path, self._reasons(placed.origins))
            return placed.spec
        return spec
