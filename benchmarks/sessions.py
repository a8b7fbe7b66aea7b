"""Sessions beside ONNX Runtime's default, the peers' graphs and OpenVINO."""

import json
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.graphs import peer_commands
from benchmarks.measure import cost_of, print_table
from benchmarks.workspace import ROOT, Workspace, graphkiln_command

_RATIOS = ("Best peer", "OpenVINO", "graphkiln", "With `--tune`", "Opens faster by")
_HEADER = ("Model", "Threads", "Baseline ms", *_RATIOS, "Tuned compile: seconds", "Peak MB")

Ratios = dict[str, dict[str, float]]


def _measure(
    workspace: Workspace, name: str, threads: int, peers: dict[str, Path], scratch: Path
) -> tuple[list[float | None], list[object]]:
    """The model's ratios, and its row."""
    model, samples = workspace.model(name), workspace.samples(name)
    paths = {"baseline": model, **peers, "OpenVINO": model}
    for label, flags in (("untuned", []), ("tuned", ["--tune"])):
        paths[label] = scratch / label
        flags += ["--threads", str(threads), "--require-verified"]
        flags += [f"--sample={sample}" for sample in samples]
        cost = cost_of(graphkiln_command("compile", model, "-o", paths[label], *flags))
        if not cost.succeeded:
            raise RuntimeError(f"{name} does not compile with {' '.join(flags)}")
    command = [workspace.peers() / "python", "-m", "benchmarks.race", str(threads), samples[0]]
    named = [f"{label}={path}" for label, path in paths.items()]
    raced = json.loads(subprocess.check_output([*command, *named], cwd=ROOT))
    ratios = [
        max((raced[peer]["speed_up"] for peer in peers if peer in raced), default=None),
        *(raced.get(label, {}).get("speed_up") for label in ("OpenVINO", "untuned", "tuned")),
        raced["baseline"]["open"] / raced["tuned"]["open"],
    ]
    shown = ("fails" if ratio is None else f"{ratio:.2f}" for ratio in ratios)
    baseline = f"{raced['baseline']['seconds'] * 1000:.3g}"
    return ratios, [name, threads, baseline, *shown, round(cost.seconds), round(cost.megabytes)]


def _rows(workspace: Workspace, found: dict[int, Ratios]) -> Iterator[list[object]]:
    for name in workspace.names:
        scratch = Path(tempfile.mkdtemp(dir=workspace.folder))
        peers = {}
        out = scratch / "out.onnx"
        for tool, command in peer_commands(workspace.peers(), workspace.model(name), out).items():
            if cost_of(command).succeeded:
                peers[tool] = out.rename(scratch / f"{tool}.onnx")
        for threads, columns in found.items():
            ratios, row = _measure(workspace, name, threads, peers, scratch)
            for column, ratio in zip(_RATIOS, ratios, strict=True):
                columns[column] |= {} if ratio is None else {name: ratio}
            yield row
        shutil.rmtree(scratch)
    for threads, columns in found.items():
        means = (
            f"{statistics.geometric_mean(each.values() or [1]):.2f}" for each in columns.values()
        )
        yield ["geometric mean", threads, "", *means, "", ""]


def run(workspace: Workspace) -> None:
    """Print the table, and draw `speed.svg` in the workspace."""
    found: dict[int, Ratios] = {threads: {each: {} for each in _RATIOS} for threads in (1, 2)}
    print_table("Sessions", _HEADER, _rows(workspace, found))
    series = {"graphkiln --tune": found[1]["With `--tune`"]}
    series |= {label: found[1][label] for label in ("OpenVINO", "Best peer")}
    chart = [
        workspace.peers() / "python",
        ROOT / "benchmarks/chart.py",
        workspace.folder / "speed.svg",
    ]
    subprocess.run(chart, input=json.dumps(series), text=True, check=True)
