"""The real memory and time of a deep graph with a backward sweep, under budgets. Needs Linux."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

import graphkiln
from benchmarks.measure import print_table
from benchmarks.workspace import ROOT, Workspace

_ROWS, _WIDTH, _ROUNDS = 1024, 256, 15
_GRAPHS = {
    "48 equal layers": [_WIDTH] * 49,
    "24 widening layers": [_WIDTH + 16 * i for i in range(25)],
}
_SHARES = (1.0, 0.5, 0.25)
_HEADER = ("Session", "Planned MB", "Measured MB", "Of the default", "Repeated nodes", "Time")


def _sweep(widths: list[int]) -> onnx.ModelProto:
    """A stack of tanh layers, and the gradient of its output's square with respect to its input."""
    count = len(widths) - 1
    lines = [f"z{i} = MatMul(h{i - 1}, w{i})  h{i} = Tanh(z{i})" for i in range(1, count + 1)]
    lines.append(f"g{count} = Add(h{count}, h{count})")
    for i in range(count, 0, -1):
        lines.append(f"s{i} = Mul(h{i}, h{i})  d{i} = Sub(one, s{i})  e{i} = Mul(g{i}, d{i})")
        lines.append(f"t{i} = Transpose(w{i})  g{i - 1} = MatMul(e{i}, t{i})")
    tensor = f"float[{_ROWS},{_WIDTH}]"
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["" : 18]> sweep ({tensor} h0) => ({tensor} g0) '
        f"<float one = {{1}}> {{ {' '.join(lines)} }}"
    )
    rng = np.random.default_rng(0)
    for i in range(1, count + 1):
        weights = rng.standard_normal(widths[i - 1 : i + 1], np.float32) / np.float32(
            widths[i] ** 0.5
        )
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"w{i}"))
    return model


def _open(path: Path) -> ort.InferenceSession:
    if path.is_dir():
        return graphkiln.load_session(path, threads=1)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return ort.InferenceSession(path, options)


def _feed() -> dict[str, np.ndarray]:
    return {"h0": np.random.default_rng(1).standard_normal((_ROWS, _WIDTH), np.float32)}


def _growth(path: Path) -> int:
    """How far resident memory rises over three runs, less the weights that they map in."""

    def status(field: str) -> int:
        lines = Path("/proc/self/status").read_text().splitlines()
        return 1024 * int(next(line.split()[1] for line in lines if line.startswith(field)))

    session, feed = _open(path), _feed()
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = status("VmRSS") - status("RssFile")
    for _ in range(3):
        session.run(None, feed)
    return status("VmHWM") - status("RssFile") - before


def _rows(folder: Path, widths: list[int]) -> Iterator[list[object]]:
    onnx.save(_sweep(widths), model := folder / "sweep.onnx")
    graphkiln.compile(model, folder / "plain", threads=1, require_verified=True)
    paths, fits = {"ONNX Runtime's default": model, "no budget": folder / "plain"}, {}
    held = graphkiln.compile(model, folder / "held", threads=1, memory_budget=2**40).budgets[0]
    for share in _SHARES:
        budget = int(share * held.peak_bytes)
        name = f"budget {budget / 1e6:.0f} MB"
        paths[name] = folder / str(budget)
        options = {"threads": 1, "memory_budget": budget, "require_verified": True}
        fits[name] = graphkiln.compile(model, paths[name], **options).budgets[0]
    command = [sys.executable, "-m", "benchmarks.budget"]
    grown = {n: int(subprocess.check_output([*command, p], cwd=ROOT)) for n, p in paths.items()}
    sessions, feed = {name: _open(path) for name, path in paths.items()}, _feed()
    times: dict[str, list[float]] = {name: [] for name in paths}
    for _ in range(_ROUNDS):
        for name, session in sessions.items():
            started = time.perf_counter()
            session.run(None, feed)
            times[name].append(time.perf_counter() - started)
    first = next(iter(paths))
    for name in paths:
        ratio = statistics.median(a / b for a, b in zip(times[name], times[first], strict=True))
        fit = fits.get(name)
        yield [
            name,
            round(fit.peak_bytes / 1e6) if fit else "",
            round(grown[name] / 1e6),
            f"{grown[name] / grown[first]:.2f}",
            fit.repeated_nodes if fit else "",
            f"{ratio:.2f}",
        ]


def run(workspace: Workspace) -> None:
    """Print a table for each graph."""
    for name, widths in _GRAPHS.items():
        with tempfile.TemporaryDirectory(dir=workspace.folder) as scratch:
            print_table(f"Memory budgets: {name}", _HEADER, _rows(Path(scratch), widths))


if __name__ == "__main__":
    print(_growth(Path(sys.argv[1])))
