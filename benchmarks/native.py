"""The default session on the float transformers: its speed, its limit, and what it costs."""

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks import limit
from benchmarks.compiling import try_compile
from benchmarks.corpus import TRANSFORMERS
from benchmarks.measure import Cost, mean, print_table
from benchmarks.race import BASELINE, OpenVINO, Results, Trial, race, shown, shown_mean
from benchmarks.workspace import AGAINST, Workspace

_OURS, _NO_NATIVE, _OPENVINO = "graphkiln", "`--no-native`", "OpenVINO"
_COLD = "empty cache"
_MEAN = "geometric mean"


@dataclass(frozen=True)
class _Measured:
    name: str
    operations: int
    verdict: str
    native_share: float
    compiles: dict[str, Cost]
    one_thread: Results
    second_sample: Results
    two_threads: Results


def _measure(workspace: Workspace, name: str, scratch: Path) -> _Measured:
    model, (first, second) = workspace.model(name), workspace.samples(name)
    ours, plain, other, cache = (scratch / part for part in ("ours", "plain", "other", "cache"))
    cache.mkdir()
    # The compile without our kernels goes first, and brings the model into the page cache.
    compiles = {
        _NO_NATIVE: try_compile(workspace, name, plain, "--no-native"),
        _COLD: try_compile(workspace, name, scratch / "cold", cache=cache),
        _OURS: try_compile(workspace, name, ours, cache=cache),
    }
    if not compiles[_OURS].succeeded:
        raise RuntimeError(f"{name} does not compile")
    candidates = {
        _OPENVINO: OpenVINO(model, workspace.peer_packages()),
        _NO_NATIVE: plain,
        _OURS: ours,
    }
    if workspace.against:
        compiles[AGAINST] = try_compile(workspace, name, other, packages=workspace.against)
        candidates[AGAINST] = other
    report = json.loads((ours / "report.json").read_text())
    return _Measured(
        name,
        limit.count_operations(model, first),
        report["summary"]["verdict"],
        native["share"] if (native := report.get("native")) else 0,
        compiles,
        *race(model, candidates, 1, [Trial(first, 13, 3), Trial(second, 7, 2)]),
        *race(model, candidates, 2, [Trial(first, 9, 3)]),
    )


def _speed_cells(results: Results, labels: Sequence[str]) -> list[str]:
    return [shown(results.get(label)) for label in labels]


def _mean_cells(races: Sequence[Results], labels: Sequence[str]) -> list[str]:
    return [shown_mean([results.get(label) for results in races]) for label in labels]


def _milliseconds(results: Results) -> str:
    return f"{results[BASELINE].seconds * 1000:.3g}"


def _main_rows(
    models: Iterable[_Measured], labels: Sequence[str], peak: float
) -> Iterator[list[object]]:
    races, limits = [], []
    for model in models:
        races.append(results := model.one_thread)
        limits.append(results[BASELINE].seconds * peak / model.operations)
        head = model.name, _milliseconds(results), f"{limits[-1]:.2f}"
        yield [*head, *_speed_cells(results, labels), f"{model.native_share:.1%}", model.verdict]
    yield [_MEAN, "", mean(limits), *_mean_cells(races, labels), "", ""]


def _side_rows(
    models: Sequence[_Measured], labels: Sequence[str], pick: Callable[[_Measured], Results]
) -> Iterator[list[object]]:
    for model in models:
        yield [model.name, _milliseconds(pick(model)), *_speed_cells(pick(model), labels)]
    yield [_MEAN, "", *_mean_cells([pick(model) for model in models], labels)]


def _cost_rows(models: Sequence[_Measured], labels: Sequence[str]) -> Iterator[list[object]]:
    ratios = []
    for model in models:
        baseline, ours = model.one_thread[BASELINE], model.one_thread.get(_OURS)
        opening = ["fails", ""]
        if ours:
            ratios.append(baseline.opening / ours.opening)
            opening = [f"{ours.opening * 1000:.1f}", f"{ratios[-1]:.1f}"]
        costs = (model.compiles[label] for label in labels)
        seconds = (f"{cost.seconds:.1f}" if cost.succeeded else "fails" for cost in costs)
        yield [model.name, f"{baseline.opening * 1000:.0f}", *opening, *seconds]
    yield [_MEAN, "", "", mean(ratios), *[""] * len(labels)]


def run(workspace: Workspace) -> None:
    """Print the tables."""
    models: list[_Measured] = []

    def measure_each() -> Iterator[_Measured]:
        for name in workspace.chosen or TRANSFORMERS:
            with tempfile.TemporaryDirectory(dir=workspace.folder) as scratch:
                models.append(_measure(workspace, name, Path(scratch)))
            yield models[-1]

    against = [AGAINST] if workspace.against else []
    labels, peak = [_OPENVINO, *against, _NO_NATIVE, _OURS], limit.peak_rate()
    print_table(
        f"Native sessions on one thread (peak: {peak / 1e9:.0f} GFLOP/s)",
        ["Model", "Baseline ms", "Limit", *labels, "Native share", "Verdict"],
        _main_rows(measure_each(), labels, peak),
    )
    header = ["Model", "Baseline ms", *labels]
    print_table("On two threads", header, _side_rows(models, labels, lambda m: m.two_threads))
    print_table(
        "On the second sample", header, _side_rows(models, labels, lambda m: m.second_sample)
    )
    labels = [_OURS, _COLD, _NO_NATIVE, *against]
    header = ["Model", "Opens in ms: baseline", _OURS, "Faster by", "Compile s: warm cache"]
    print_table("Opening and compiling", [*header, *labels[1:]], _cost_rows(models, labels))
