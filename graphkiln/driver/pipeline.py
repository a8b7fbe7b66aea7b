"""A compile is the list of steps at the top of this file, run over one `Context`."""

import contextlib
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from graphkiln import targets
from graphkiln.driver import (
    answering,
    finish,
    fleet,
    loading,
    partitioning,
    portable,
    precision,
    racing,
    sessions,
)
from graphkiln.driver.context import Context
from graphkiln.driver.faults import explaining_faults
from graphkiln.driver.progress import Progress
from graphkiln.options import Options
from graphkiln.report import Tuning
from graphkiln.search.timing import Timer


class Step(NamedTuple):
    """One step of a compile."""

    phase: str | None
    """What it is timed and announced as. None if it is quick, or has phases of its own."""
    run: Callable[[Context], None]
    when: Callable[[Context], object] = lambda _: True


def _is_bundle(c: Context) -> bool:
    return c.options.emit == "bundle"


def _has_session(c: Context) -> bool:
    return c.best is not None


def _can_improve(c: Context) -> bool:
    """A session that misses its memory budget is going to fail the compile."""
    return c.best is not None and c.best.artifact.lowest_budget is None


STEPS = [
    Step(None, loading.check_options),
    Step("load", loading.load_model),
    Step("run original", loading.run_original, lambda c: c.options.verify),
    Step(None, loading.choose_workload),
    # simplify, patterns, recognise, fuse, fusion groups, save, verify graph; blame, and again
    Step(None, portable.make),
    Step("partition", sessions.set_up, _is_bundle),
    # build session, verify session; blame, and again
    Step(None, sessions.build, _is_bundle),
    Step("tune", sessions.tune, lambda c: c.options.tune and _can_improve(c)),
    Step("precision", precision.lower, lambda c: c.options.max_error and _can_improve(c)),
    Step("measure", racing.race, lambda c: c.options.measure and c.reference and _can_improve(c)),
    Step("cut stages", partitioning.cut_stages, lambda c: c.options.segments and _has_session(c)),
    Step("plan memory", partitioning.plan_memory, _has_session),
    Step(None, racing.judge, _is_bundle),
    Step("libraries", fleet.build_other_libraries, fleet.has_other_libraries),
    Step("segments", partitioning.cut_segments, _has_session),
    Step("portable session", sessions.choose_portable_options, _is_bundle),
    Step("answers", answering.write_answers, lambda c: c.reference and _has_session(c)),
    Step("describe", finish.describe, _is_bundle),
    Step(None, finish.write),
]


def compiled(
    model: Path,
    folder: Path,
    options: Options,
    samples: Sequence[Path] = (),
    on_phase: Callable[[str], None] | None = None,
    *,
    earlier: Tuning | None = None,
    cached: Path | None = None,
    timer: Timer | None = None,
) -> Context:
    """Compile `model` into the empty `folder`, which holds no usable result if this raises.

    Tuning repeats the choices of `earlier`, which the caller found under the same `tuning_key`.
    `cached` is a folder with the portable graph and the report of a compile with the same
    `Options.for_graph`. It is used up. `timer` decides the searches' races.
    """
    progress, options = Progress(on_phase), loading.with_inputs_named(options, model)
    target = targets.resolve(options.target).with_options(options.provider_options)
    with explaining_faults(model, folder), tempfile.TemporaryDirectory(dir=folder) as work:
        context = Context(
            model=model,
            out=folder,
            work=Path(work),
            options=options,
            target=target,
            sample_files=samples,
            earlier_tuning=earlier,
            cached_graph=cached,
            progress=progress,
            timer=timer or Timer(),
        )
        for step in STEPS:
            if step.when(context):
                with progress.phase(step.phase) if step.phase else contextlib.nullcontext():
                    step.run(context)
    return context
