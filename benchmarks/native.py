"""The default session of each corpus model: its speed, its limit, and what it costs."""

import json
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks import footprint, limit, peers
from benchmarks.compiling import try_compile
from benchmarks.measure import Cost, mean, print_table
from benchmarks.race import BASELINE, OpenVINO, Results, Trial, race, shown, shown_mean
from benchmarks.workspace import AGAINST, ROOT, Workspace

_OURS, _GENERIC, _OPENVINO = "graphkiln", "`cpu:generic`", "OpenVINO"
_PEER = "Best peer"
_MEAN = "geometric mean"
_LOW_SHARE = 0.7


@dataclass(frozen=True)
class _Measured:
    name: str
    operations: int
    report: dict
    compile: Cost
    one_thread: Results
    second_sample: Results
    two_threads: Results
    memory: list[footprint.Footprint]
    """The baseline's, and ours."""

    def limit(self, peak: float) -> float:
        return self.one_thread[BASELINE].seconds * peak / self.operations

    def share_of_limit(self, peak: float) -> float:
        return self.one_thread[_OURS].speed_up / self.limit(peak)


def _measure(workspace: Workspace, name: str, scratch: Path, *, is_whole: bool) -> _Measured:
    model, (first, second) = workspace.model(name), workspace.samples(name)
    ours, generic, other = (scratch / part for part in ("ours", "generic", "other"))
    if not (cost := try_compile(workspace, name, ours)).succeeded:
        raise RuntimeError(f"{name} does not compile")
    candidates = {_OPENVINO: OpenVINO(model, workspace.peer_packages()), _OURS: ours}
    if is_whole:
        try_compile(workspace, name, generic, "--target", "cpu:generic", "--no-verify")
        candidates |= {_GENERIC: generic} | peers.optimised(workspace, name)
    if workspace.against:
        try_compile(workspace, name, other, packages=workspace.against)
        candidates[AGAINST] = other
    one_thread, second_sample = race(
        model, candidates, 1, [Trial(first, 11, 3), Trial(second, 3, 1, only=[_OURS])]
    )
    if ran := [one_thread[tool] for tool in peers.OPTIMISERS if tool in one_thread]:
        one_thread[_PEER] = max(ran, key=lambda result: (not result.mismatch, result.speed_up))
    return _Measured(
        name,
        limit.count_operations(model, first),
        json.loads((ours / "report.json").read_text()),
        cost,
        one_thread,
        second_sample,
        *race(model, {_OURS: ours}, 2, [Trial(first, 9, 2)]),
        [footprint.measure(each, first) for each in (model, ours)],
    )


def _speed_rows(
    models: Iterable[_Measured], labels: Sequence[str], peak: float
) -> Iterator[list[object]]:
    done, races = [], []
    for model in models:
        done.append(model)
        others = (each.get(_OURS) for each in (model.two_threads, model.second_sample))
        races.append([*map(model.one_thread.get, labels), *others])
        yield [
            model.name,
            f"{model.one_thread[BASELINE].seconds * 1000:.3g}",
            *map(shown, races[-1]),
            f"{model.limit(peak):.2f}",
            f"{model.share_of_limit(peak):.0%}",
            model.report["summary"]["verdict"],
        ]
    means = map(shown_mean, zip(*races, strict=True))
    yield [_MEAN, "", *means, mean([model.limit(peak) for model in done]), "", ""]


def _cost_rows(models: Sequence[_Measured]) -> Iterator[list[object]]:
    for model in models:
        openings = (f"{model.one_thread[each].opening * 1000:.0f}" for each in (BASELINE, _OURS))
        pairs = zip(*model.memory, strict=True)
        memory = (" / ".join(str(round(n, 1)) for n in pair) for pair in pairs)
        yield [model.name, " / ".join(openings), *memory, f"{model.compile.seconds:.1f}"]


def _profile_rows(models: Sequence[_Measured], peak: float) -> Iterator[list[object]]:
    for model in models:
        if model.share_of_limit(peak) < _LOW_SHARE:
            shares = (model.report.get("timing") or {}).get("time_by_operator", {})
            largest = sorted(shares.items(), key=lambda pair: -pair[1])[:4]
            yield [model.name, ", ".join(f"{operator} {share:.0%}" for operator, share in largest)]


def _draw(workspace: Workspace, models: Sequence[_Measured]) -> None:
    legend = {
        _OURS: _OURS,
        _OPENVINO: _OPENVINO,
        _PEER: f"The best of {', '.join(peers.OPTIMISERS)}",
    }
    series = {
        title: {m.name: m.one_thread[label].speed_up for m in models if label in m.one_thread}
        for label, title in legend.items()
    }
    chart = [workspace.peers() / "python", ROOT / "benchmarks/chart.py"]
    subprocess.run(
        [*chart, workspace.folder / "speed.svg"], input=json.dumps(series), text=True, check=True
    )


def compare(workspace: Workspace, names: Sequence[str], title: str, *, is_whole: bool) -> None:
    """Print the tables for these models.

    If `is_whole`, `cpu:generic` and the peers' graphs race too, and a chart is drawn.
    """
    models: list[_Measured] = []

    def measure_each() -> Iterator[_Measured]:
        for name in names:
            with tempfile.TemporaryDirectory(dir=workspace.folder) as scratch:
                models.append(_measure(workspace, name, Path(scratch), is_whole=is_whole))
            yield models[-1]

    labels = [*[_PEER] * is_whole, _OPENVINO, *[AGAINST] * bool(workspace.against)]
    labels += [*[_GENERIC] * is_whole, _OURS]
    peak = limit.peak_rate()
    header = ["Model", "Baseline ms", *labels, "Two threads", "Other sizes", "Limit", "Share of it"]
    print_table(title, [*header, "Verdict"], _speed_rows(measure_each(), labels, peak))
    header = [f"Under {_LOW_SHARE:.0%} of its limit", "Shares of the session's time"]
    print_table(f"{title}: profiles", header, list(_profile_rows(models, peak)) or [["none", ""]])
    header = ["Model", "Opens in ms", "Memory of a run, MB", "Peak of the process, MB"]
    header += ["Page faults of a run", "Compile s"]
    print_table(f"{title}: costs", header, _cost_rows(models))
    if is_whole:
        _draw(workspace, models)


def run(workspace: Workspace) -> None:
    """Print the tables."""
    compare(workspace, workspace.names, "Native sessions", is_whole=not workspace.quick)
