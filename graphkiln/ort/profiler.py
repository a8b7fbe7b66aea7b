"""Run a session under ONNX Runtime's profiler, and read what each kernel did."""

import bisect
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from graphkiln.ir import protos, regions
from graphkiln.ort.session import Feed, open_session
from graphkiln.runtime.manifest import SessionSpec
from graphkiln.scratch import scratch_folder

# A long loop leaves an event for each node of each iteration.
_MAX_PROFILE_BYTES = 256 << 20


class KernelRun(NamedTuple):
    """One run of one node."""

    node: str
    operator: str
    microseconds: float
    outputs: list[tuple[str, list[int]]]
    """The element type and the shape of each."""

    @property
    def has_bodies(self) -> bool:
        """Whether its time includes that of other nodes, which are listed too."""
        return self.operator in ("If", "Loop", "Scan")


def profile(
    folder: Path, spec: SessionSpec, feeds: Sequence[Feed], graph: bytes | None = None
) -> list[list[KernelRun]]:
    """Run once on each of `feeds`, and list each run's kernels; none if there are too many.

    A region times its own steps, which are listed in its place, without their outputs. One that
    has no name goes by that of its first output.
    """
    timed: dict[str, regions.Timed] = {}
    if graph is None and spec.library is not None:
        timed = regions.add_timers(model := protos.read_graph(folder / spec.model))
        graph = model.SerializeToString()
    runs: list[list[KernelRun]] = [[] for _ in feeds]
    steps: list[dict[str, list[KernelRun]]] = [{} for _ in feeds]
    with scratch_folder() as scratch:
        prefix = str(Path(scratch, "profile"))
        session = open_session(
            folder, spec, graph, enable_profiling=True, profile_file_prefix=prefix
        )
        for feed, run in zip(feeds, steps, strict=True):
            results = session.run_part(feed)
            for name, (output, owners) in timed.items():
                spent = zip(owners, results[output].tolist(), strict=True)
                run[name] = [
                    KernelRun(n.name or n.output[0], n.op_type, t / 1000, []) for n, t in spent if t
                ]
        if (file := session.end_profiling()).stat().st_size > _MAX_PROFILE_BYTES:
            return runs
        try:
            events = json.loads(file.read_text(errors="replace"), strict=False)
        except json.JSONDecodeError:  # The profiler does not escape the names of nodes.
            return runs
    starts = [event["ts"] for event in events if event["name"] == "model_run"]
    for event in events:
        if (node := event["name"].removesuffix("_kernel_time")) != event["name"]:
            details = event["args"]
            made = [pair for each in details.get("output_type_shape", ()) for pair in each.items()]
            kernel = KernelRun(node, details["op_name"], event["dur"], made)
            number = bisect.bisect_right(starts, event["ts"]) - 1
            runs[number] += steps[number].get(node, [kernel])
    return runs
