"""The stages round the session: what may run where before it, and its segments and plan after."""

import tempfile
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field, replace
from pathlib import Path

from graphkiln.assembly import SESSIONS, Assembly
from graphkiln.candidates import Candidate, Workshop
from graphkiln.errors import Code, GraphkilnError
from graphkiln.layout import Layout
from graphkiln.model.load import load
from graphkiln.optimise import open_model
from graphkiln.options import Options
from graphkiln.partition import pins, saved
from graphkiln.partition.origins import Origins
from graphkiln.partition.placer import Placer
from graphkiln.partition.stages import write_stages
from graphkiln.progress import Progress
from graphkiln.report import APPROXIMATE, Placement
from graphkiln.runtime.manifest import PORTABLE, SegmentSpec, SessionSpec
from graphkiln.targets import CPU
from graphkiln.targets.build import SessionBuilder
from graphkiln.targets.recipe import EVERYTHING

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
        whole = best.specs[0] if len(best.specs) == 1 else None
        staged = None
        if self.options.segments:
            with progress.stage("cut stages"):
                staged = self._stages(keep_whole=whole is not None)
        with progress.stage("plan memory"):
            default = best if whole is not None else staged or best
            layout = Layout(self.workshop, default, self.known)
            progress.memory = layout.memory()
            progress.budgets = default.built.budgets
            if staged is not None and staged is not default:
                progress.budgets = [*progress.budgets, *staged.built.budgets]
        with progress.stage("segments"):
            progress.placement = layout.placement()
            self._judge(progress.placement)
            parts = staged or best
            if parts is not default:
                layout = Layout(self.workshop, parts, self.known)
            segments = self._segments(layout, parts)
            for files in (
                [s.session.model for s in segments],
                [s.file for s in progress.stage_files],
            ):
                saved.space_draws([best.folder / file for file in files])
        if estimated := sum(each.estimated_tensors for each in default.built.budgets):
            progress.warnings.append(
                f"memory_budget: the sizes of {estimated} tensors depend on data or are not known, "
                "and are counted as they came out on one input; a subgraph's own are not counted"
            )
        return Sessions(whole, segments if len(segments) > 1 else [])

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
        files = write_stages(best.folder, wanted, self.workshop.assembler.workload, work)
        self.progress.stage_files = files
        if len(files) < wanted:
            message = f"segments: {wanted} were asked for, but the graph allows only {len(files)}"
            self.progress.warnings.append(message)
        if len(files) == 1:
            return None
        sources, folder = (
            [best.folder / each.file for each in files],
            Path(tempfile.mkdtemp(dir=work)),
        )
        # In a smaller graph an optimiser may do something else, and so go wrong.
        for recipe in (best.recipe, best.recipe.without([EVERYTHING])):
            staged = self.workshop.build(sources, folder, recipe)
            if staged.refusal is not None:
                raise staged.refusal
            if (fault := self._fault_of(staged)) is None:
                break
            self.progress.warnings.append(f"the stages are not optimised further: {fault}")
        else:
            raise GraphkilnError(Code.VERIFICATION_FAILED, f"the stages are wrong: {fault}")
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
