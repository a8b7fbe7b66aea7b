"""The stages round the session: what may run where before it, and its segments and plan after."""

import tempfile
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field, replace
from pathlib import Path

from graphkiln.backend.assembly import SESSIONS, Assembly
from graphkiln.backend.build import SessionBuilder
from graphkiln.backend.placement import pins, saved
from graphkiln.backend.placement.layout import Layout
from graphkiln.backend.placement.origins import Origins
from graphkiln.backend.placement.placer import Placer
from graphkiln.backend.split.stages import write_stages
from graphkiln.driver.progress import Progress
from graphkiln.errors import Code, GraphkilnError
from graphkiln.ir.load import load
from graphkiln.options import Options
from graphkiln.passes.optimise import open_model
from graphkiln.report import APPROXIMATE, Memory, Placement
from graphkiln.runtime.manifest import PORTABLE, SegmentSpec, SessionSpec
from graphkiln.search.bisection import Culprits
from graphkiln.search.candidates import Candidate, Workshop
from graphkiln.targets import CPU

_NAMED_BACK_OFFS = 3


def placer_for(
    model: Path, folder: Path, options: Options, builder: SessionBuilder, progress: Progress
) -> Placer | None:
    """Resolve the pins against the portable graph in `folder`. The CPU needs no placer."""
    is_cpu = builder.target.device == CPU
    if is_cpu and not options.place:
        return None
    origins, pinned = Origins(load(folder / PORTABLE, builder.work)), {}
    if options.place:
        original = open_model(model, builder.work, options).model.graph
        pinned = pins.resolve(options.place, origins, original, progress.warnings)
    return None if is_cpu else Placer(builder, origins, pinned)


@dataclass(frozen=True)
class Sessions:
    """What a bundle can run."""

    whole: SessionSpec | None
    segments: list[SegmentSpec] = field(default_factory=list)


@dataclass(frozen=True)
class Segmenter:
    """Completes the bundle in which `best` is. `known` has the original's names of tensors."""

    workshop: Workshop
    best: Candidate
    options: Options
    progress: Progress
    known: Container[str]

    def finish(self) -> Sessions:
        """Cut stages and segments, verify them, and report placement and memory."""
        progress, best = self.progress, self.best
        whole, staged = best.specs[0] if len(best.specs) == 1 else None, None
        if self.options.segments:
            with progress.stage("cut stages"):
                staged = self._stages(keep_whole=whole is not None)
        default, parts = best if whole is not None else staged or best, staged or best
        self._check_budget([default, parts])
        with progress.stage("plan memory"):
            layout = Layout(self.workshop, default, self.known)
            progress.memory = layout.memory()
            self._report_budgets(default, layout)
        with progress.stage("segments"):
            progress.placement = layout.placement()
            self._judge(progress.placement)
            if parts is not default:
                layout = Layout(self.workshop, parts, self.known)
                self._report_budgets(parts, layout)
            for index, stage in enumerate(progress.stage_files):
                stage.back_offs = layout.placement(index).back_offs
            if parts is not default and not self.options.fallback:
                self._judge(layout.placement())
            segments = self._segments(layout, parts)
            sessions = [segment.session.model for segment in segments]
            for files in (sessions, [stage.file for stage in progress.stage_files]):
                saved.separate_random_streams([best.folder / file for file in files])
        if self.options.memory_budget and progress.memory is not None:
            self._warn_of_gaps(progress.memory)
        return Sessions(whole, segments if len(segments) > 1 else [])

    def _check_budget(self, candidates: list[Candidate]) -> None:
        if lowest := max(each.built.lowest_budget or 0 for each in candidates):
            shapes = self.workshop.assembler.workload.shapes
            sizes = " ".join(f"{name}:{','.join(map(str, s))}" for name, s in shapes.items())
            is_stage = lowest != candidates[0].built.lowest_budget
            raise GraphkilnError(
                Code.OVER_BUDGET,
                f"memory_budget: {self.options.memory_budget} bytes cannot be met at "
                f"{sizes or 'any input'}; the lowest that can is {lowest} bytes"
                + f" ({lowest / 2**20:.1f} MiB)" * (lowest >= 2**20)
                + ", for a stage, which holds all that it hands on" * is_stage,
            )

    def _report_budgets(self, candidate: Candidate, layout: Layout) -> None:
        for record in candidate.built.budgets:
            record.checkpoints = list(dict.fromkeys(map(layout.origin_of, record.checkpoints)))
            self.progress.budgets.append(record)

    def _warn_of_gaps(self, memory: Memory) -> None:
        if memory.unknown:
            self.progress.warnings.append(
                f"memory_budget: the sizes of {len(memory.unknown)} tensors, such as "
                f"{memory.unknown[0]!r}, are not known. They count as they came out on one input, "
                "and sequences and strings not at all"
            )
        if memory.unplanned:
            self.progress.warnings.append(
                f"memory_budget: the tensors inside {len(memory.unplanned)} nodes with subgraphs, "
                f"such as {memory.unplanned[0]!r}, are not counted"
            )

    def _judge(self, placement: Placement) -> None:
        device, back_offs = self.workshop.builder.target.device, placement.back_offs
        if back_offs and not self.options.fallback:
            counts = Counter(each.reason for each in back_offs).most_common()
            named = (f"{b.operator} {b.node!r}: {b.detail}" for b in back_offs[:_NAMED_BACK_OFFS])
            raise GraphkilnError(
                Code.PLACEMENT_FAILED,
                f"fallback is off, but {len(back_offs)} of {sum(placement.nodes.values())} nodes "
                f"would run on the CPU ({', '.join(f'{n} {reason}' for reason, n in counts)}); "
                + "; ".join(named),
            )
        if back_offs and device not in placement.nodes:
            self.progress.warnings.append(f"no node runs on {device}: all have backed off")

    def _stages(self, *, keep_whole: bool) -> Candidate | None:
        """Write the stages and their sessions. One stage needs no session but the model's."""
        best, wanted, work = self.best, self.options.segments or 1, self.workshop.builder.work
        workload, warnings = self.workshop.assembler.workload, self.progress.warnings
        files = self.progress.stage_files = write_stages(
            best.folder, wanted, workload, work, warnings
        )
        if len(files) == 1:
            return None
        sources, folder = (
            [best.folder / each.file for each in files],
            Path(tempfile.mkdtemp(dir=work)),
        )
        staged = self.workshop.build(sources, folder, best.recipe)
        # In a smaller graph an optimiser or a provider may do something else, and so go wrong.
        if staged.refusal is None and (fault := self._fault_of(staged)) is not None:
            if best.result.verdict == APPROXIMATE:
                warnings.append(f"the stages keep their precision: {fault}")
                staged = self.workshop.build(sources, folder, replace(best.recipe, precision=()))
                self.workshop.check(staged)
            if staged.is_wrong:
                off = Culprits(self.workshop, best.folder / PORTABLE, self.progress).blame(staged)
                staged = self.workshop.build(sources, folder, staged.recipe.without(off))
                self.workshop.check(staged)
        if staged.refusal is not None:
            raise staged.refusal
        if staged.is_wrong:
            message = f"the stages are wrong even unoptimised: {staged.result.reason}"
            raise GraphkilnError(Code.VERIFICATION_FAILED, message)
        staged.built.specs = [replace(spec, needs=best.specs[0].needs) for spec in staged.specs]
        if keep_whole:
            for path in (folder / SESSIONS).iterdir():
                path.rename(best.folder / SESSIONS / path.name)
            staged.folder = best.folder
        else:
            staged.move_to(best.folder)
        return staged

    def _fault_of(self, candidate: Candidate) -> str | None:
        """Why it may not stand beside the best one."""
        reference, limit = self.workshop.reference, self.options.max_error
        if self.best.result.verdict != APPROXIMATE or not candidate.specs:
            self.workshop.check(candidate)
            return candidate.result.reason if candidate.is_wrong else None
        assert reference is not None
        assert limit is not None
        session = candidate.open()
        for test in filter(reference.shows_errors, range(reference.samples)):
            if (
                not (error := reference.error(test, session.run(None, reference.feeds[test])))
                <= limit
            ):
                return f"the error on sample {test + 1} is {error:.2g}, over {limit:g}"
        return None

    def _segments(self, layout: Layout, parts: Candidate) -> list[SegmentSpec]:
        """Cut the sessions by device, unless the provider goes wrong on the smaller graphs."""
        staged, reference = bool(self.options.segments), self.workshop.reference
        segments, self.progress.segments = layout.write_segments(staged=staged)
        if len(segments) == len(parts.specs):
            return segments
        sliced = replace(parts, built=Assembly([segment.session for segment in segments]))
        if reference is not None and reference.seeds:  # A finished session cannot be seeded.
            fault = reference.failure_to_run(sliced.open()) if reference.feeds else None
        else:
            fault = self._fault_of(sliced)
        if fault is not None:
            for path in set(sliced.graphs) - set(parts.graphs):
                path.unlink()
            self.progress.warnings.append(f"segments are not cut by device: {fault}")
            segments, self.progress.segments = layout.write_segments(staged=staged, by_device=False)
        return segments
