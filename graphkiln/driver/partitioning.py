"""The steps that cut the finished session into stages and segments, and report on its layout."""

from collections import Counter
from dataclasses import replace

from graphkiln.backend import interlocks, versions
from graphkiln.backend.placement import saved
from graphkiln.backend.placement.layout import Layout
from graphkiln.backend.split.stages import write_stages
from graphkiln.driver.context import Context
from graphkiln.driver.sessions import build_right
from graphkiln.errors import Code, GraphkilnError
from graphkiln.report import Memory, Placement
from graphkiln.runtime.host import version_of
from graphkiln.runtime.manifest import SegmentSpec
from graphkiln.search.candidates import Candidate
from graphkiln.targets.target import CPU

_NAMED_BACK_OFFS = 3


def cut_stages(c: Context) -> None:
    """Write the stages and build their sessions. One stage needs no session but the model's."""
    folder, count = c.portable_folder, c.options.segments or 1
    c.report.stage_files = write_stages(folder, count, c.workload, c.work, c.report.warnings)
    if len(sources := [folder / each.file for each in c.report.stage_files]) > 1:
        # In a smaller graph an optimiser or a provider may do something else, and so go wrong.
        c.staged = build_right(c, c.builder, sources, c.default.recipe)


def plan_memory(c: Context) -> None:
    """Fail if the memory budget is missed, and report the memory plan."""
    if lowest := max(each.artifact.lowest_budget or 0 for each in c.handed_out):
        shapes = c.workload.shapes
        sizes = " ".join(f"{name}:{','.join(map(str, s))}" for name, s in shapes.items())
        is_stage = lowest != c.default.artifact.lowest_budget
        raise GraphkilnError(
            Code.OVER_BUDGET,
            f"memory_budget: {c.options.memory_budget} bytes cannot be met at "
            f"{sizes or 'any input'}; the lowest that can is {lowest} bytes"
            + f" ({lowest / 2**20:.1f} MiB)" * (lowest >= 2**20)
            + ", for a stage, which holds all that it hands on" * is_stage,
        )
    c.layout = _read_layout(c, c.default)
    c.report.memory = c.layout.memory()
    if c.options.memory_budget and c.report.memory is not None:
        _warn_of_gaps(c.report.memory, c.report.warnings)


def cut_segments(c: Context) -> None:
    """Report where the nodes run, and cut the sessions by device."""
    layout, parts = c.layout, c.handed_out[-1]
    c.report.placement = layout.placement()
    _judge(c, c.report.placement)
    if parts is not c.default:
        layout = _read_layout(c, parts)
        if not c.options.fallback:
            _judge(c, layout.placement())
    for index, stage in enumerate(c.report.stage_files):
        stage.back_offs = layout.placement(index).back_offs
    segments = _segments(c, layout, parts)
    saved.separate_random_streams([parts.artifact.folder / s.session.model for s in segments])
    saved.separate_random_streams([c.portable_folder / s.file for s in c.report.stage_files])
    c.segments = segments if len(segments) > 1 else []
    files = {
        (each.artifact.folder, s.model): s for each in c.handed_out for s in each.artifact.specs
    }
    files |= {(parts.artifact.folder, each.session.model): each.session for each in segments}
    needed = []
    for (folder, _), spec in files.items() if c.target.device == CPU else ():
        interlocks.add(folder, spec)
        needed.append(versions.settle_oldest(folder / spec.model))
    c.oldest_onnxruntime = max(needed, key=version_of, default=None)


def _read_layout(c: Context, candidate: Candidate) -> Layout:
    """This also reports how the candidate meets the budget, in the original's names."""
    layout = Layout(c.builder.setup, candidate.artifact, c.interface, c.tensor_names)
    for record in candidate.artifact.budgets:
        checkpoints = list(dict.fromkeys(map(layout.origin_of, record.checkpoints)))
        c.report.budgets.append(record.model_copy(update={"checkpoints": checkpoints}))
    return layout


def _warn_of_gaps(memory: Memory, warnings: list[str]) -> None:
    if memory.unknown:
        warnings.append(
            f"memory_budget: the sizes of {len(memory.unknown)} tensors, such as "
            f"{memory.unknown[0]!r}, are not known. They count as they came out on one input, "
            "and sequences and strings not at all"
        )
    if memory.unplanned:
        warnings.append(
            f"memory_budget: the tensors inside {len(memory.unplanned)} nodes with subgraphs, "
            f"such as {memory.unplanned[0]!r}, are not counted"
        )


def _judge(c: Context, placement: Placement) -> None:
    device, back_offs = c.target.device, placement.back_offs
    if back_offs and not c.options.fallback:
        counts = Counter(each.reason for each in back_offs).most_common()
        named = (f"{b.operator} {b.node!r}: {b.detail}" for b in back_offs[:_NAMED_BACK_OFFS])
        raise GraphkilnError(
            Code.PLACEMENT_FAILED,
            f"fallback is off, but {len(back_offs)} of {sum(placement.nodes.values())} nodes "
            f"would run on the CPU ({', '.join(f'{n} {reason}' for reason, n in counts)}); "
            + "; ".join(named),
        )
    if back_offs and device not in placement.nodes:
        c.report.warnings.append(f"no node runs on {device}: all have backed off")


def _segments(c: Context, layout: Layout, parts: Candidate) -> list[SegmentSpec]:
    """Cut the sessions by device, unless the provider goes wrong on the smaller graphs."""
    staged = bool(c.options.segments)
    segments, c.report.segments = layout.write_segments(staged=staged)
    if len(segments) == len(parts.artifact.specs):
        return segments
    slices = replace(parts.artifact, specs=[segment.session for segment in segments])
    sliced = c.builder.check(replace(parts, built=slices), can_rebuild=False)
    if sliced.is_wrong:
        for path in set(slices.graphs) - set(parts.artifact.graphs):
            path.unlink()
        c.report.warnings.append(f"segments are not cut by device: {sliced.result.reason}")
        segments, c.report.segments = layout.write_segments(staged=staged, by_device=False)
    return segments
