"""Run a session under ONNX Runtime's profiler, and read what each kernel did."""

import bisect
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from graphkiln.ort.session import Feed, open_session
from graphkiln.runtime.manifest import SessionSpec

# A long loop leaves an event for each node of each iteration.
_MAX_PROFILE_BYTES = 256 << 20


class KernelRun(NamedTuple):
    """One run of one node."""

    node: str
    operator: str
    microseconds: int
    outputs: list[tuple[str, list[int]]]
    """The element type and the shape of each."""


def profile(
    folder: Path, spec: SessionSpec, feeds: Sequence[Feed], graph: bytes | None = None
) -> list[list[KernelRun]]:
    """Run once on each of `feeds`, and list each run's kernels; none if there are too many."""
    runs: list[list[KernelRun]] = [[] for _ in feeds]
    with tempfile.TemporaryDirectory() as scratch:
        prefix = str(Path(scratch, "profile"))
        session = open_session(
            folder, spec, graph, enable_profiling=True, profile_file_prefix=prefix
        )
        for feed in feeds:
            session.run_part(feed)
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
            runs[bisect.bisect_right(starts, event["ts"]) - 1].append(kernel)
    return runs
