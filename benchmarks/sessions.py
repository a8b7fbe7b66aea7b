"""Sessions beside ONNX Runtime's default, the peers' graphs and OpenVINO."""

import json
import statistics
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.graphs import peer_commands
from benchmarks.measure import Cost, cost_of, print_table
from benchmarks.workspace import ROOT, Workspace, graphkiln_command

_SPEED_UPS = ("Best peer", "OpenVINO", "graphkiln", "With `--tune`")
_OPENING = ("Opens in ms: baseline", "best peer", "OpenVINO", "graphkiln", "Faster by")
_COMPILING = ("Compile s / MB: best peer", "graphkiln", "with `--tune`")

Raced = Mapping[str, Mapping[str, float]]


def compile_bundle(workspace: Workspace, name: str, out: Path, *flags: object) -> Cost:
    """Compile a model with its samples, as a user would."""
    samples = [f"--sample={sample}" for sample in workspace.samples(name)]
    command = graphkiln_command("compile", workspace.model(name), "-o", out, *flags, *samples)
    if not (cost := cost_of([*command, "--require-verified"])).succeeded:
        raise RuntimeError(f"this fails: {' '.join(command)}")
    return cost


def race(workspace: Workspace, name: str, threads: int, paths: Mapping[str, Path]) -> Raced:
    """Race `paths` against the original, on the model's first sample."""
    command = [workspace.peers() / "python", "-m", "benchmarks.race", str(threads)]
    named = [
        f"{label}={path}" for label, path in {"baseline": workspace.model(name), **paths}.items()
    ]
    raced: Raced = json.loads(
        subprocess.check_output([*command, workspace.samples(name)[0], *named], cwd=ROOT)
    )
    return raced


def mean(ratios: Sequence[float]) -> str:
    """The geometric mean, for a table."""
    return f"{statistics.geometric_mean(ratios):.2f}" if ratios else ""


class _Tables:
    def __init__(self) -> None:
        self.ratios: dict[tuple[int, str], dict[str, float]] = {
            (threads, column): {} for threads in (1, 2) for column in (*_SPEED_UPS, "Faster by")
        }
        self.cost_rows: list[list[object]] = []

    def measure(self, workspace: Workspace, name: str, scratch: Path) -> Iterator[list[object]]:
        """Yield the model's rows of speed-ups, and keep those of costs."""
        model, out, peers, costs = workspace.model(name), scratch / "out.onnx", {}, []
        for tool, command in peer_commands(workspace.peers(), model, out).items():
            if (cost := cost_of(command)).succeeded:
                peers[tool] = out.rename(scratch / f"{tool}.onnx")
                costs.append(cost)
        for threads in (1, 2):
            own = {"untuned": scratch / "untuned", "tuned": scratch / "tuned"}
            compiles = [
                min(costs, default=None),
                compile_bundle(workspace, name, own["untuned"], "--threads", threads),
                compile_bundle(workspace, name, own["tuned"], "--threads", threads, "--tune"),
            ]
            raced = race(workspace, name, threads, {**peers, "OpenVINO": model, **own})
            yield self._add(name, threads, raced, [peer for peer in peers if peer in raced])
            self.cost_rows[-1] += (
                f"{c.seconds:.0f} / {c.megabytes:.0f}" if c else "" for c in compiles
            )

    def _add(self, name: str, threads: int, raced: Raced, peers: list[str]) -> list[object]:
        fastest = max(peers, key=lambda peer: raced[peer]["speed_up"], default="")
        row: list[object] = [name, threads, f"{raced['baseline']['seconds'] * 1000:.3g}"]
        for column, label in zip(
            _SPEED_UPS, (fastest, "OpenVINO", "untuned", "tuned"), strict=True
        ):
            if label in raced:
                self.ratios[threads, column][name] = raced[label]["speed_up"]
            row.append(f"{raced[label]['speed_up']:.2f}" if label in raced else "fails")
        quickest = min(peers, key=lambda peer: raced[peer]["open"], default="")
        labels = "baseline", quickest, "OpenVINO", "tuned"
        openings = (f"{raced[each]['open'] * 1000:.0f}" if each in raced else "" for each in labels)
        ratio = self.ratios[threads, "Faster by"][name] = (
            raced["baseline"]["open"] / raced["tuned"]["open"]
        )
        self.cost_rows.append([name, threads, *openings, f"{ratio:.1f}"])
        return row

    def mean(self, threads: int, column: str) -> str:
        return mean(list(self.ratios[threads, column].values()))


def _speed_rows(workspace: Workspace, tables: _Tables) -> Iterator[list[object]]:
    for name in workspace.names:
        with tempfile.TemporaryDirectory(dir=workspace.folder) as scratch:
            yield from tables.measure(workspace, name, Path(scratch))
    for threads in (1, 2):
        yield ["geometric mean", threads, "", *(tables.mean(threads, c) for c in _SPEED_UPS)]


def run(workspace: Workspace) -> None:
    """Print the tables, and draw `speed.svg` in the workspace."""
    tables = _Tables()
    header = ("Model", "Threads", "Baseline ms", *_SPEED_UPS)
    print_table("Sessions", header, _speed_rows(workspace, tables))
    means = [
        ["geometric mean", threads, *[""] * 4, tables.mean(threads, "Faster by"), *[""] * 3]
        for threads in (1, 2)
    ]
    header = ("Model", "Threads", *_OPENING, *_COMPILING)
    print_table("Opening and compiling", header, [*tables.cost_rows, *means])
    series = {"graphkiln --tune": tables.ratios[1, "With `--tune`"]}
    series |= {label: tables.ratios[1, label] for label in ("OpenVINO", "Best peer")}
    chart = [workspace.peers() / "python", ROOT / "benchmarks/chart.py"]
    subprocess.run(
        [*chart, workspace.folder / "speed.svg"], input=json.dumps(series), text=True, check=True
    )
