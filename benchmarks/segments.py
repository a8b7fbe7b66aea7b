"""Each corpus model whole, in four segments and operator by operator; and its memory plan."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

import graphkiln
from benchmarks.measure import print_table
from benchmarks.workspace import Workspace

_HEADER = (
    *("Model", "Shares of the work", "Segments", "Operators", "Stage files"),
    *("Arena MB", "Over the lower bound", "Without sharing MB", "Unknown sizes"),
)


def _distance(expected: list[np.ndarray], actual: list[np.ndarray]) -> float:
    pairs = zip(expected, actual, strict=True)
    return max(float(np.abs(a - b).max() / np.abs(a).max()) for a, b in pairs)


def _in_plain_sessions(files: list[Path], names: list[str], feed: dict) -> list[np.ndarray]:
    """With ONNX Runtime's optimiser off, so that only the cuts can make a difference."""
    options, values = ort.SessionOptions(), dict(feed)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for file in files:
        onnx.checker.check_model(file)
        session = ort.InferenceSession(file, options)
        results = session.run(None, {arg.name: values[arg.name] for arg in session.get_inputs()})
        values |= zip((arg.name for arg in session.get_outputs()), results, strict=True)
    return [values[name] for name in names]


def _rows(workspace: Workspace) -> Iterator[list[object]]:
    for name in workspace.names:
        samples = workspace.samples(name)
        feeds = [dict(np.load(sample)) for sample in samples]
        with tempfile.TemporaryDirectory(dir=workspace.folder) as scratch:
            out = Path(scratch, "out")
            report = graphkiln.compile(
                workspace.model(name),
                out,
                samples=samples,
                segments=4,
                measure=False,
                require_verified=True,
            )
            whole = graphkiln.load_session(out)
            names, distances = [arg.name for arg in whole.get_outputs()], []
            for mode in ("segments", "operators"):
                other = graphkiln.load_session(out, mode=mode)
                distances.append(
                    max(_distance(whole.run(None, f), other.run(None, f)) for f in feeds)
                )
            files = [out / stage.file for stage in report.stage_files]
            runs = (
                [_in_plain_sessions(each, names, feed) for each in ([out / "model.onnx"], files)]
                for feed in feeds
            )
            distances.append(max(_distance(*pair) for pair in runs))
        memory = report.memory
        yield [
            name,
            " ".join(f"{stage.share:.0%}" for stage in report.stage_files),
            *(f"{distance:.1g}" for distance in distances),
            f"{memory.peak_bytes / 1e6:.2f}",
            f"{memory.peak_bytes / memory.lower_bound_bytes - 1:.1%}",
            f"{memory.unshared_bytes / 1e6:.1f}",
            len(memory.unknown),
        ]


def run(workspace: Workspace) -> None:
    """Print the table."""
    print_table("Segments and memory plans", _HEADER, _rows(workspace))
