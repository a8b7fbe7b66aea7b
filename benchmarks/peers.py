"""The optimisers and quantisers that graphkiln is compared with."""

import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.measure import cost_of
from benchmarks.workspace import ROOT, Workspace

OPTIMISERS = ("onnxsim", "onnxslim", "onnxscript")
QUANTISERS = ("quantize_dynamic", "quantize_static")

_ONNXSCRIPT = """
import sys, onnx_ir, onnxscript.optimizer
model = onnx_ir.load(sys.argv[1])
onnxscript.optimizer.optimize(model)
onnx_ir.save(model, sys.argv[2])
"""


def peer_commands(peers: Path, model: Path, out: Path) -> dict[str, list[object]]:
    """Each optimiser with its default settings, which do not verify."""
    return {
        "onnxsim": [peers / "onnxsim", model, out],
        "onnxslim": [peers / "onnxslim", model, out],
        "onnxscript": [peers / "python", "-c", _ONNXSCRIPT, model, out],
    }


def optimised(workspace: Workspace, name: str) -> dict[str, Path]:
    """The graph that each optimiser makes of a corpus model, unless it fails."""

    def command(tool: str, out: Path) -> list[object]:
        return peer_commands(workspace.peers(), workspace.model(name), out)[tool]

    return _made(workspace, name, OPTIMISERS, command)


def quantised(workspace: Workspace, name: str) -> dict[str, Path]:
    """The same for the quantisers. The static one calibrates on the samples that compiles get."""

    def command(tool: str, out: Path) -> list[object]:
        script = workspace.peers() / "python", ROOT / "benchmarks/quantisers.py"
        return [*script, tool, workspace.model(name), out, *workspace.samples(name)]

    return _made(workspace, name, QUANTISERS, command)


def _made(
    workspace: Workspace,
    name: str,
    tools: Sequence[str],
    command: Callable[[str, Path], list[object]],
) -> dict[str, Path]:
    """The graphs are kept with the peers' environment, since the models and peers are pinned."""
    home = workspace.peers().parent / "graphs" / name
    home.mkdir(parents=True, exist_ok=True)
    for tool in tools:
        if (home / tool).exists():
            continue
        with tempfile.TemporaryDirectory(dir=home) as scratch:
            (folder := Path(scratch, tool)).mkdir()
            if cost_of(command(tool, folder / "model.onnx")).succeeded:
                folder.rename(home / tool)
            else:
                print(f"{tool} fails on {name}", file=sys.stderr)
    return {tool: home / tool / "model.onnx" for tool in tools if (home / tool).exists()}
