"""Say where the finished sessions run each node, and write their segments.

All of it is read from the saved graphs and from ONNX Runtime's record, not from what was intended.
"""

import itertools
import tempfile
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from graphkiln.analysis.observe import observe
from graphkiln.analysis.shapes import Fact
from graphkiln.analysis.sizes import Sizes
from graphkiln.backend.artifact import Artifact
from graphkiln.backend.build import Setup
from graphkiln.backend.memory.plan import plan
from graphkiln.backend.placement import saved, segments
from graphkiln.backend.placement.origins import Origin, tensor_origins
from graphkiln.backend.placement.reasons import SupportProbe
from graphkiln.ir import protos, regions, slicing, walk
from graphkiln.ir.load import load
from graphkiln.ort.session import OrtError, open_recording
from graphkiln.report import BackOff, Memory, Placement, SegmentRecord
from graphkiln.runtime.manifest import Interface, SegmentSpec, SessionSpec
from graphkiln.targets.target import CPU


class Layout:
    """The graphs of one artifact, read as one. `known` has the original's names of tensors."""

    def __init__(
        self, setup: Setup, artifact: Artifact, interface: Interface, known: Container[str]
    ) -> None:
        self._artifact, self._target = artifact, setup.target
        self._workload, placer = setup.workload, setup.placer
        folder, specs = artifact.folder, artifact.specs
        with (
            regions.expanded_file(artifact.graphs[0]) as path,
            tempfile.NamedTemporaryFile(dir=path.parent, suffix=".onnx") as file,
        ):
            if len(specs) > 1:  # It must lie beside the weights.
                file.write(saved.stitch(artifact.graphs, interface).SerializeToString())
                file.flush()
            whole = Path(file.name) if len(specs) > 1 else path
            self._model = load(whole, setup.work, as_written=True).model
        self._sizes = Sizes(self._model, self._workload.shapes, self._observe)
        graph, self._probe = self._model.graph, SupportProbe(self._target, self._model)
        self._names = tensor_origins(graph, known)
        self._origins: dict[ir.Node, Origin] = placer.origins.trace(graph) if placer else {}
        counts = [len(regions.read_expanded(each).graph.node) for each in artifact.graphs[:-1]]
        nodes = iter(graph)
        self._pieces = [list(itertools.islice(nodes, count)) for count in (*counts, None)]
        self._on_cpu: set[ir.Node] = set()
        for spec, piece in zip(specs, self._pieces, strict=True):
            has_device = len(spec.providers) > 1
            names = open_recording(folder, spec).nodes_on_cpu() if has_device else set()
            self._on_cpu.update(n for n in _with_inner(piece) if not has_device or n.name in names)

    def _observe(self) -> dict[str, Fact]:
        folder, specs, workload = self._artifact.folder, self._artifact.specs, self._workload
        seen: dict[str, Fact] = {}
        for spec in specs:
            # A provider that compiles nodes shows nothing of the tensors between them.
            plain = spec.on_cpu() if self._target.compiles else spec
            seen |= observe(folder, plain, workload.feed)
            workload = workload if spec is specs[-1] else workload.after(folder, plain)
        return seen

    def origin_of(self, tensor: str) -> str:
        """The original's name for a tensor of the session."""
        return self._names.get(tensor, tensor)

    def _device_of(self, node: ir.Node) -> str:
        return CPU if node in self._on_cpu else self._target.device

    def memory(self) -> Memory | None:
        """The plan, unless the sizes of inputs are nobody's and nothing was run."""
        if self._workload.is_assumed and self._workload.feed is None:
            return None
        return plan(self._model.graph, self._sizes, self._workload, self._device_of, self._names)

    def placement(self, source: int | None = None) -> Placement:
        """How many nodes each device has, and why those on the CPU are there; or for one stage."""
        pairs = zip(self._pieces, self._artifact.sources, strict=True)
        nodes = _with_inner([n for piece, each in pairs if source in (None, each) for n in piece])

        def back_off(node: ir.Node) -> BackOff:
            reason = saved.marked_reason(node) or self._probe.why(node)
            origin = self._origins.get(node)
            output = origin.output if origin else node.outputs[0].name or ""
            return BackOff(
                node=origin.name if origin else node.name or "",
                session_node=node.name or "",
                operator=node.op_type,
                output=self._names.get(output, output),
                reason=reason.code,
                detail=reason.detail,
            )

        backed_off = [] if self._target.device == CPU else filter(self._on_cpu.__contains__, nodes)
        return Placement(
            nodes=Counter(map(self._device_of, nodes)),
            back_offs=list(map(back_off, backed_off)),
            is_segmented=len(self._pieces) > 1,
        )

    def write_segments(
        self, *, staged: bool, by_device: bool = True
    ) -> tuple[list[SegmentSpec], list[SegmentRecord]]:
        """List the graphs, each cut `by_device`. New files share the data file of their graph."""
        built, parts = self._artifact, []
        for spec, nodes, source in zip(built.specs, self._pieces, built.sources, strict=True):
            groups = segments.group(nodes, self._device_of, self._call_of) or [(CPU, [])]
            specs = [spec]
            if len(groups) > 1 and not (
                by_device and (specs := self._write_slices(spec, nodes, groups))
            ):
                specs, groups = [spec], [(self._target.device, nodes)]
            parts += [(*pair, source) for pair in zip(specs, groups, strict=True)]
        described = segments.describe(self._model.graph, [group for _, group, _ in parts])
        listed, records = [], []
        for index, ((spec, _, source), segment) in enumerate(zip(parts, described, strict=True)):
            inputs, outputs = (
                [v.name or "" for v in vs] for vs in (segment.inputs, segment.outputs)
            )
            listed.append(SegmentSpec(spec, segment.device, segment.depends_on, inputs, outputs))
            records.append(
                SegmentRecord(
                    index=index,
                    device=segment.device,
                    file=spec.model,
                    stage=source if staged else None,
                    nodes=len(segment.nodes),
                    depends_on=segment.depends_on,
                    inputs=inputs,
                    outputs=outputs,
                    input_bytes=self._bytes(segment.inputs),
                    output_bytes=self._bytes(segment.outputs),
                    moved_bytes=self._bytes([v for v in segment.inputs if self._moves(v, segment)]),
                    weight_bytes=segment.weight_bytes,
                )
            )
        return listed, records

    def _call_of(self, node: ir.Node) -> str | None:
        return self._origins[node].call if node in self._origins else None

    def _moves(self, value: ir.Value, segment: segments.Segment) -> bool:
        producer = value.producer()
        return (CPU if producer is None else self._device_of(producer)) != segment.device

    def _bytes(self, values: Sequence[ir.Value]) -> int | None:
        if self._workload.is_assumed and self._workload.feed is None:
            return None
        return sum(map(self._sizes.likely_bytes, values))

    def _write_slices(
        self, spec: SessionSpec, nodes: list[ir.Node], groups: list[segments.Group]
    ) -> list[SessionSpec]:
        """A file for each group; or none, if the provider would place the nodes otherwise."""
        folder, place = self._artifact.folder, {node: i for i, node in enumerate(nodes)}
        model = protos.read_graph(folder / spec.model)
        indices = [[place[node] for node in members] for _, members in groups]
        boundary = slicing.Boundary(model.graph)
        pieces, specs = slicing.cut(model, indices, boundary.declare), []
        for number, (piece, (_, members)) in enumerate(zip(pieces, groups, strict=True)):
            every = _with_inner(members)
            own = replace(spec, model=f"{spec.model.removesuffix('.onnx')}-{number}.onnx")
            specs.append(own := own.on_cpu() if self._on_cpu.issuperset(every) else own)
            (folder / own.model).write_bytes(piece.SerializeToString())
            try:
                session = open_recording(folder, own)
            except OrtError:
                break
            boundary.learn({arg.name: arg.type for arg in session.outputs})
            expected = {node.name for node in every if node in self._on_cpu}
            if len(own.providers) > 1 and session.nodes_on_cpu() != expected:
                break
        else:
            return specs
        for each in specs:
            (folder / each.model).unlink()
        return []


def _with_inner(nodes: Sequence[ir.Node]) -> list[ir.Node]:
    return [each for node in nodes for each in (node, *walk.inside(node))]
