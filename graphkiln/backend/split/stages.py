"""Cut the portable graph into standalone files of like cost."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from graphkiln.analysis.cost import cost
from graphkiln.analysis.observe import observe
from graphkiln.analysis.shapes import Facts
from graphkiln.analysis.shapes.annotate import Annotator
from graphkiln.analysis.sizes import Sizes
from graphkiln.analysis.workload import Workload
from graphkiln.backend.placement import segments
from graphkiln.backend.placement.origins import with_ours_alone
from graphkiln.backend.split import branches, cuts
from graphkiln.ir import maps, protos, slicing
from graphkiln.ir.load import from_proto, load
from graphkiln.ir.names import Names
from graphkiln.ir.save import save_proto, to_proto
from graphkiln.report import StageFile
from graphkiln.runtime.manifest import PORTABLE, STAGES, SessionSpec


def write_stages(
    folder: Path, count: int, workload: Workload, work: Path, warnings: list[str]
) -> list[StageFile]:
    """Write `segments/` from the portable graph in `folder`: `count` files, or all there can be."""
    loaded = load(folder / PORTABLE, work)
    model = with_ours_alone(loaded).model
    seen = functools.cache(lambda: observe(folder, SessionSpec(PORTABLE), workload.feed))
    sizes = Sizes(model, workload.shapes, seen)
    if (split := _with_ifs_split(model, sizes.facts, count)) is not None:
        model = from_proto(split, loaded.scratch)
        sizes = Sizes(model, workload.shapes, seen)
    nodes, general = list(model.graph), Facts.inferred(model)
    costs = [cost(node, sizes.facts) for node in nodes]
    prices = cuts.cut_costs(nodes, (), sizes.facts, general)
    ends = cuts.choose(costs, prices, count) if nodes else [0]
    groups = [range(start, end) for start, end in itertools.pairwise([0, *ends])]
    stages = segments.describe(model.graph, [("", [nodes[i] for i in each]) for each in groups])

    if len(groups) < count:
        warnings.append(
            f"segments: {count} were asked for, but the graph allows only {len(groups)}"
        )
    passed = {v.name: general.of(v) for stage in stages for v in stage.inputs if v.producer()}
    if vague := [name for name, fact in passed.items() if fact.is_tensor and fact.rank is None]:
        warnings.append(f"segments: onnx's checker wants a rank for {vague[0]!r}, which is unknown")

    (folder / STAGES).mkdir()
    files = [f"{STAGES}/{index}.onnx" for index in range(len(groups))]
    for file, piece in zip(files, cut_model(model, groups, general), strict=True):
        save_proto(piece, folder / file, external=bool(loaded.data_files))
    return [
        StageFile(
            file=file,
            nodes=len(stage.nodes),
            share=round(sum(costs[index] for index in group) / sum(costs), 4) if nodes else 1,
            depends_on=stage.depends_on,
            inputs=[value.name or "" for value in stage.inputs],
            outputs=[value.name or "" for value in stage.outputs],
            input_bytes=sum(map(sizes.likely_bytes, stage.inputs)),
            weight_bytes=stage.weight_bytes,
        )
        for file, group, stage in zip(files, groups, stages, strict=True)
    ]


def cut_model(
    model: ir.Model, groups: Sequence[Sequence[int]], facts: Facts
) -> Iterator[onnx.ModelProto]:
    """A model for each group of nodes, for `save_proto`. `facts` must hold for all inputs."""
    annotator = Annotator(facts)
    values = {value.name: value for node in model.graph for value in node.outputs}

    def declare(name: str) -> onnx.ValueInfoProto:
        annotator.declare(values[name])
        return ir.serde.serialize_value(values[name])

    whole = to_proto(model)
    for piece in slicing.cut(whole, groups, declare):
        piece.metadata_props.extend(whole.metadata_props)
        maps.restore(piece)
        yield piece


def _with_ifs_split(model: ir.Model, facts: Facts, count: int) -> onnx.ModelProto | None:
    """The model with each If that would overfill a stage in several parts, if there is one."""
    costs = [cost(node, facts) for node in model.graph]
    share = sum(costs) / count
    parts = {
        node: math.ceil(each / share)
        for node, each in zip(model.graph, costs, strict=True)
        if each > cuts.SLACK * share and branches.can_split(node, facts)
    }
    if not parts:
        return None
    proto, names, general = to_proto(model), Names(model.graph), Facts.inferred(model)
    nodes: list[onnx.NodeProto] = []
    for node, own in zip(model.graph, proto.graph.node, strict=True):
        is_split = node in parts
        nodes += (
            branches.split(node, own, parts[node], facts, general, names) if is_split else [own]
        )
    protos.keep_nodes(proto.graph, nodes)
    return proto
