"""Sessions beside ONNX Runtime's default, the peers' graphs and OpenVINO."""

import json
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.compiling import compile_verified
from benchmarks.graphs import peer_commands
from benchmarks.measure import Cost, cost_of, mean, print_table
from benchmarks.race import BASELINE, OpenVINO, Results, Trial, race, shown, shown_mean
from benchmarks.workspace import AGAINST, ROOT, Workspace

_PEER, _OPENVINO, _OURS, _TUNED = "Best peer", "OpenVINO", "graphkiln", "With `--tune`"
_THREADS = (1, 2)


@dataclass(frozen=True)
class _Row:
    name: str
    threads: int
    results: Results
    compiles: dict[str, Cost]

    def ratio_to_other(self) -> float:
        """How many times as fast this checkout's session is as the other's."""
        return self.results[_OURS].speed_up / self.results[AGAINST].speed_up

    def opening_ratio(self) -> float:
        return self.results[BASELINE].opening / self.results[_OURS].opening


def _measure(workspace: Workspace, name: str, scratch: Path) -> Iterator[_Row]:
    model, out, peers, costs = workspace.model(name), scratch / "out.onnx", {}, []
    if not workspace.quick:
        for tool, command in peer_commands(workspace.peers(), model, out).items():
            if (cost := cost_of(command)).succeeded:
                peers[tool] = out.rename(scratch / f"{tool}.onnx")
                costs.append(cost)
    builds = {_OURS: ([], None)}
    builds |= {} if workspace.quick else {_TUNED: (["--tune"], None)}
    builds |= {AGAINST: ([], workspace.against)} if workspace.against else {}
    for threads in _THREADS:
        candidates = {**peers, _OPENVINO: OpenVINO(model, workspace.peer_packages())}
        compiles = {_PEER: min(costs)} if costs else {}
        for index, (label, (flags, packages)) in enumerate(builds.items()):
            bundle = candidates[label] = scratch / f"bundle-{threads}-{index}"
            compiles[label] = compile_verified(
                workspace, name, bundle, "--threads", threads, *flags, packages=packages
            )
        (results,) = race(model, candidates, threads, [Trial(workspace.samples(name)[0])])
        if ran := [results[tool] for tool in peers if tool in results]:
            best = max(ran, key=lambda result: (not result.mismatch, result.speed_up))
            results[_PEER] = best._replace(opening=min(result.opening for result in ran))
        yield _Row(name, threads, results, compiles)


def _speed_rows(
    workspace: Workspace, labels: Sequence[str], rows: list[_Row]
) -> Iterator[list[object]]:
    """Yield the table as it is measured, and add its measurements to `rows`."""

    def over_other(some: Sequence[_Row]) -> list[str]:
        return [mean([row.ratio_to_other() for row in some])] if workspace.against else []

    for name in workspace.names:
        with tempfile.TemporaryDirectory(dir=workspace.folder) as scratch:
            for row in _measure(workspace, name, Path(scratch)):
                rows.append(row)
                head = name, row.threads, f"{row.results[BASELINE].seconds * 1000:.3g}"
                yield [
                    *head,
                    *(shown(row.results.get(each)) for each in labels),
                    *over_other([row]),
                ]
    for threads in _THREADS:
        own = [row for row in rows if row.threads == threads]
        means = (shown_mean([row.results.get(label) for row in own]) for label in labels)
        yield ["geometric mean", threads, "", *means, *over_other(own)]


def _print_costs(rows: Sequence[_Row], labels: Sequence[str]) -> None:
    opened = [label for label in labels if label != _TUNED]
    compiled = [label for label in labels if label != _OPENVINO]
    table: list[list[object]] = []
    for row in rows:
        results = (row.results.get(label) for label in (BASELINE, *opened))
        openings = (f"{result.opening * 1000:.0f}" if result else "" for result in results)
        costs = (row.compiles.get(label) for label in compiled)
        compiles = (f"{cost.seconds:.1f} / {cost.megabytes:.0f}" if cost else "" for cost in costs)
        table.append([row.name, row.threads, *openings, f"{row.opening_ratio():.1f}", *compiles])
    for threads in _THREADS:
        ratio = mean([row.opening_ratio() for row in rows if row.threads == threads])
        table.append(["geometric mean", threads, "", *[""] * len(opened), ratio])
        table[-1] += [""] * len(compiled)
    header = ["Model", "Threads", "Opens in ms: baseline", *opened, "Faster by"]
    header += [f"Compile s / MB: {compiled[0]}", *compiled[1:]]
    print_table("Opening and compiling", header, table)


def _draw(workspace: Workspace, rows: Sequence[_Row]) -> None:
    labels = {"graphkiln --tune": _TUNED, _OPENVINO: _OPENVINO, _PEER: _PEER}
    series = {
        title: {
            r.name: r.results[label].speed_up for r in rows if r.threads == 1 and label in r.results
        }
        for title, label in labels.items()
    }
    chart = [workspace.peers() / "python", ROOT / "benchmarks/chart.py"]
    subprocess.run(
        [*chart, workspace.folder / "speed.svg"], input=json.dumps(series), text=True, check=True
    )


def run(workspace: Workspace) -> None:
    """Print the tables. A full run also draws `speed.svg` in the workspace."""
    labels = [_OPENVINO, *([AGAINST] if workspace.against else []), _OURS]
    labels = labels if workspace.quick else [_PEER, *labels, _TUNED]
    header = ["Model", "Threads", "Baseline ms", *labels]
    header += ["graphkiln over the other"] if workspace.against else []
    rows: list[_Row] = []
    print_table("Sessions", header, _speed_rows(workspace, labels, rows))
    _print_costs(rows, labels)
    if not workspace.quick:
        _draw(workspace, rows)
