"""The traps of tests/conformance: small valid models on which optimisers go wrong."""

import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx
import onnxruntime as ort

import graphkiln
from benchmarks.measure import print_table
from benchmarks.workspace import Workspace
from tests.conformance.judge import assert_same_values, interface, passes_checker
from tests.conformance.test_traps import TRAPS, read
from tests.graphs import run as run_plain

# Each optimises every model in a folder, in one process, with its default settings.
_PEERS = {
    "onnxsim": ("import onnxsim", "onnxsim.simplify(model)[0]"),
    "onnxslim": ("import onnxslim", "onnxslim.slim(model)"),
    "onnxscript": ("import onnxscript.optimizer", "onnxscript.optimizer.optimize(model)"),
}
_SCRIPT = """
import contextlib, pathlib, sys, onnx
{}
for path in pathlib.Path(sys.argv[1]).glob("*.onnx"):
    with contextlib.suppress(Exception):
        model = onnx.load(path)
        onnx.save({}, path.with_suffix(".out"))
"""


def _passes(check: Callable[..., None], folder: Path) -> int:
    count = 0
    for trap in TRAPS:
        try:
            check(folder / f"{trap.stem}.onnx", *read(trap))
        except Exception:  # A result that is missing, invalid or wrong fails alike.
            continue
        count += 1
    return count


def _judge(model: onnx.ModelProto, result: onnx.ModelProto, feeds: list) -> None:
    """Looser than the tests: a tool may add metadata, change versions and refine shapes."""
    onnx.checker.check_model(result, full_check=passes_checker(model, full=True))
    before, after = interface(model), interface(result)
    for side in ("inputs", "outputs"):
        assert [entry[0] for entry in after[side]] == [entry[0] for entry in before[side]]
    assert after["metadata"].items() >= before["metadata"].items()
    assert result.ByteSize() <= 10 * model.ByteSize() + 1_000_000
    for feed in feeds:
        assert_same_values(run_plain(model, feed), run_plain(result, feed))


def _graph_is_faithful(path: Path, model: onnx.ModelProto, feeds: list) -> None:
    result = onnx.load(path.with_suffix(".out"), format="protobuf")
    path.with_suffix(".out").unlink()
    _judge(model, result, feeds)


def _our_graph_is_faithful(path: Path, model: onnx.ModelProto, feeds: list) -> None:
    graphkiln.compile(path, path.parent / "ours" / path.name, verify=False)
    _judge(model, onnx.load(path.parent / "ours" / path.name), feeds)


def _session_check(open_session: Callable[[Path], ort.InferenceSession]) -> Callable[..., None]:
    def check(path: Path, model: onnx.ModelProto, feeds: list) -> None:
        session = open_session(path)
        for feed in feeds:
            assert_same_values(run_plain(model, feed), session.run(None, feed))

    return check


def _our_session(path: Path) -> ort.InferenceSession:
    graphkiln.compile(path, path.with_suffix(""), require_verified=True)
    return graphkiln.load_session(path.with_suffix(""))


def _rows(workspace: Workspace, folder: Path) -> Iterator[list[object]]:
    for trap in TRAPS:
        onnx.save(read(trap)[0], folder / f"{trap.stem}.onnx")
    for name, parts in _PEERS.items():
        command = [workspace.peers() / "python", "-c", _SCRIPT.format(*parts), folder]
        subprocess.run(command, capture_output=True, check=True)
        yield [f"{name}'s graph", _passes(_graph_is_faithful, folder)]
    yield ["graphkiln's graph, verification off", _passes(_our_graph_is_faithful, folder)]
    yield ["`InferenceSession(original)`", _passes(_session_check(ort.InferenceSession), folder)]
    yield ["graphkiln's session", _passes(_session_check(_our_session), folder)]


def run(workspace: Workspace) -> None:
    """Print the table."""
    ort.set_default_logger_severity(4)
    with tempfile.TemporaryDirectory(dir=workspace.folder) as scratch:
        print_table("Traps", ["", f"Right, of {len(TRAPS)}"], _rows(workspace, Path(scratch)))
