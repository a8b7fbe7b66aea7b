"""The stages of a compile, in order.

load -> simplify -> patterns -> recognise -> fuse -> fusion groups -> verify => the portable graph
     -> partition -> build session -> verify session -> tune -> precision    => the bundle
"""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from graphkiln import finish, targets
from graphkiln.candidates import Workshop
from graphkiln.device_session import DeviceSession
from graphkiln.model import walk
from graphkiln.optimise import check_rule_names, open_model
from graphkiln.options import Options
from graphkiln.partition.segments import partition
from graphkiln.portable import PortableGraph
from graphkiln.progress import Progress
from graphkiln.report import Report, Tuning
from graphkiln.targets.build import SessionBuilder, rule_names
from graphkiln.verification.reference import Reference
from graphkiln.verification.samples import check_can_hold_out, read_samples


def run(
    model: Path,
    folder: Path,
    options: Options,
    samples: Sequence[Path] = (),
    on_stage: Callable[[str], None] | None = None,
    earlier: Tuning | None = None,
) -> Report:
    """Compile `model` into the empty `folder`, which holds no usable result if this raises.

    Tuning repeats the choices of `earlier`, which the caller found under the same `tuning_key`.
    """
    progress = Progress(on_stage)
    target = targets.resolve(options.target)
    check_rule_names(options.skip, rule_names())
    target.check_precision(options.precision)
    with finish.explaining_faults(model), tempfile.TemporaryDirectory(dir=folder) as scratch:
        work = Path(scratch)
        with progress.stage("load"):
            loaded = open_model(model, work, options)
            feeds = read_samples(samples, loaded.model.graph)
            if options.precision:
                check_can_hold_out(feeds)
            outcome = finish.Outcome(options, loaded.size, walk.operator_counts(loaded.model))
        reference = None
        if options.verify:
            with progress.stage("run original"):
                reference = Reference(loaded, work, feeds, options.test_shapes, keep=options.keep)
        shapes = {name: np.shape(value) for feed in feeds[:1] for name, value in feed.items()}
        portable = PortableGraph(folder, work, options, progress, {**shapes, **options.test_shapes})
        loaded, checked = portable.make(loaded, reference)
        outcome.add_graph(loaded.model, checked)
        if options.emit == "bundle":
            with progress.stage("partition"):
                outcome.add_segments(partition(loaded.model.graph, lambda _: target.device))
            workshop = Workshop(SessionBuilder(target, options.threads, work), reference)
            session = DeviceSession(model, folder, options, workshop, progress, earlier)
            outcome.add_session(target, *session.make())
    return outcome.write(folder, progress)
