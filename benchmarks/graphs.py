"""The portable graph beside the peers': its nodes, and the time and memory to make it."""

import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import graphkiln
from benchmarks.measure import Cost, cost_of, print_table
from benchmarks.peers import OPTIMISERS, peer_commands
from benchmarks.workspace import Workspace, graphkiln_command
from graphkiln.ir import protos
from graphkiln.ir.read import read_proto

ROUNDS = 3


def count_nodes(path: Path) -> int:
    """Nodes other than Constant, with those in subgraphs and functions."""
    bodies = protos.bodies(read_proto(path))
    return sum(node.op_type != "Constant" for body in bodies for node in body.node)


def _race(workspace: Workspace, model: Path, out: Path) -> dict[str, tuple[int, Cost]]:
    """After the first round, only the fastest of the peers goes on."""
    commands = peer_commands(workspace.peers(), model, out)
    commands["graphkiln"] = [*graphkiln_command("compile", model, "-o", out, "--no-verify")]
    nodes: dict[str, int] = {}
    costs: dict[str, list[Cost]] = {tool: [] for tool in commands}
    for _ in range(ROUNDS):
        for tool, command in commands.items():
            cost = cost_of(command)
            if cost.succeeded:
                costs[tool].append(cost)
                nodes[tool] = count_nodes(out)
            out.unlink(missing_ok=True)
        fastest = min((tool for tool in OPTIMISERS if costs[tool]), key=lambda t: min(costs[t]))
        commands = {tool: commands[tool] for tool in (fastest, "graphkiln")}
    return {tool: (nodes[tool], sorted(costs[tool])[len(costs[tool]) // 2]) for tool in nodes}


def _rows(workspace: Workspace, scratch: Path) -> Iterator[list[object]]:
    ratios = []
    for name in workspace.names:
        model = workspace.model(name)
        peers = _race(workspace, model, scratch / "out.onnx")
        nodes, ours = peers.pop("graphkiln")
        fastest = min(cost.seconds for _, cost in peers.values())
        ratios.append(ours.seconds / fastest)
        report = graphkiln.compile(model, scratch / "bundle", measure=False)
        yield [
            name,
            count_nodes(model),
            min(count for count, _ in peers.values()),
            nodes,
            f"{fastest:.2f}",
            f"{ours.seconds:.2f}",
            f"{ratios[-1]:.2f}",
            round(min(cost.megabytes for _, cost in peers.values())),
            round(ours.megabytes),
            report.summary.verdict + "".join(f", without {b.rule}" for b in report.blamed),
        ]
    yield ["geometric mean", *[""] * 5, f"{statistics.geometric_mean(ratios):.2f}", *[""] * 3]


def run(workspace: Workspace) -> None:
    """Print the table."""
    header = ["Model", "Nodes", "Best peer", "graphkiln", "Seconds: best peer", "graphkiln"]
    header += ["Ratio", "Peak MB: best peer", "graphkiln", "With generated inputs"]
    with tempfile.TemporaryDirectory(dir=workspace.folder) as scratch:
        print_table("Portable graphs", header, _rows(workspace, Path(scratch)))
