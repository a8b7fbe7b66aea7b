"""The stages of a compile, in order.

load -> simplify -> patterns -> recognise -> fuse -> fusion groups -> verify => the portable graph
     -> partition -> build session -> verify session -> tune -> precision
     -> cut stages -> plan memory -> segments -> measure -> describe         => the bundle
"""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from graphkiln import targets
from graphkiln.analysis import workload
from graphkiln.backend.assembly import Assembler
from graphkiln.backend.build import SessionBuilder, rule_names
from graphkiln.backend.placement import pins
from graphkiln.driver import finish
from graphkiln.driver.device_session import DeviceSession
from graphkiln.driver.partitioning import Segmenter, Sessions, placer_for
from graphkiln.driver.portable import PortableGraph
from graphkiln.driver.progress import Progress
from graphkiln.ir import walk
from graphkiln.options import Options
from graphkiln.passes.optimise import check_rule_names, open_model, with_inputs_named
from graphkiln.report import UNVERIFIED, Report, Tuning
from graphkiln.search import measuring
from graphkiln.search.candidates import Workshop
from graphkiln.verification.reference import Reference
from graphkiln.verification.samples import check_can_hold_out, read_samples


def run(
    model: Path,
    folder: Path,
    options: Options,
    samples: Sequence[Path] = (),
    on_stage: Callable[[str], None] | None = None,
    earlier: Tuning | None = None,
    cached: Path | None = None,
) -> Report:
    """Compile `model` into the empty `folder`, which holds no usable result if this raises.

    Tuning repeats the choices of `earlier`, which the caller found under the same `tuning_key`.
    `cached` is a folder with the portable graph and the report of a compile with the same
    `Options.for_graph`. It is used up.
    """
    progress, options = Progress(on_stage), with_inputs_named(options, model)
    target = targets.resolve(options.target).with_options(options.provider_options)
    check_rule_names(options.skip, rule_names())
    target.check(options.precision, options.memory_budget)
    pins.check_devices(options.place, target)
    with (
        finish.explaining_faults(model, folder),
        tempfile.TemporaryDirectory(dir=folder) as scratch,
    ):
        work = Path(scratch)
        with progress.stage("load"):
            loaded = open_model(model, work, options)
            feeds = read_samples(samples, loaded.model.graph)
            if options.precision:
                check_can_hold_out(feeds)
            outcome = finish.Outcome(options, loaded)
            known = {value.name or "" for value in walk.defined(loaded.model.graph)}
        reference = None
        if options.verify:
            with progress.stage("run original"):
                reference = Reference(loaded, work, feeds, options.test_shapes, keep=options.keep)
        generated = reference.feeds[len(feeds) :] if reference else []
        typical = workload.choose(loaded.model, feeds, generated, options)
        shapes = {name: np.shape(value) for feed in feeds[:1] for name, value in feed.items()}
        portable = PortableGraph(folder, work, options, progress, {**shapes, **options.test_shapes})
        outcome.add_graph(*portable.make(loaded, reference, cached))
        if options.emit == "bundle":
            builder = SessionBuilder(target, options.threads, work)
            with progress.stage("partition"):
                placer = placer_for(model, folder, options, builder, progress)
            assembler = Assembler(builder, placer, typical, options.memory_budget)
            workshop = Workshop(assembler, outcome.interface, reference)
            session = DeviceSession(model, folder, options, workshop, progress, earlier)
            best, fallback = session.make()
            sessions = Sessions(fallback)
            if best.specs:
                sessions = Segmenter(workshop, best, options, progress, known).finish()
            outcome.add_session(target, sessions, fallback, best.result)
            if options.measure and reference and best.result.verdict != UNVERIFIED:
                with progress.stage("measure"):
                    progress.timing = measuring.measure(best, reference, typical, work)
            with progress.stage("describe"):
                outcome.describe(model, folder, work, progress)
    return outcome.write(folder, progress)
