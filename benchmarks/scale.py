"""How a compile grows: with the bytes of a model, and with its nodes."""

import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.measure import cost_of, print_table
from benchmarks.workspace import Workspace, graphkiln_command

_FLOAT = onnx.TensorProto.FLOAT
_WIDTH, _LAYERS = 4096, 45


def _save(
    path: Path, nodes: list[onnx.NodeProto], weights: list[onnx.TensorProto], width: int
) -> None:
    x, y = (
        helper.make_tensor_value_info(n, _FLOAT, ["n", width]) for n in ("x", nodes[-1].output[0])
    )
    graph = helper.make_graph(nodes, path.stem, [x], [y], weights)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    path.write_bytes(model.SerializeToString())


def write_heavy(path: Path) -> None:
    """3 GB of linear layers. Each has a scale to fold in, so every weight is read and rewritten."""
    rng, nodes, last = np.random.default_rng(0), [], "x"
    weights = [numpy_helper.from_array(np.float32(0.03), "scale")]
    with path.with_suffix(".data").open("wb") as data:
        for i in range(_LAYERS):
            tensor = onnx.TensorProto(name=f"w{i}", data_type=_FLOAT, dims=[_WIDTH, _WIDTH])
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value=path.with_suffix(".data").name)
            tensor.external_data.add(key="offset", value=str(data.tell()))
            data.write((rng.random((_WIDTH, _WIDTH), np.float32) - 0.5).data)
            weights += [tensor, numpy_helper.from_array(rng.random(_WIDTH, np.float32), f"b{i}")]
            nodes += [
                helper.make_node("MatMul", [last, f"w{i}"], [f"product{i}"]),
                helper.make_node("Mul", [f"product{i}", "scale"], [f"scaled{i}"]),
                helper.make_node("Add", [f"scaled{i}", f"b{i}"], [f"biased{i}"]),
                helper.make_node("Tanh", [f"biased{i}"], [last := f"y{i}"]),
            ]
    _save(path, nodes, weights, _WIDTH)


def write_deep(path: Path, count: int) -> None:
    """One chain of residual blocks, each with a fusion, no-ops and shape arithmetic to remove."""
    rng, nodes, last = np.random.default_rng(0), [], "x"
    constants = {"one": np.float32(1), "first": np.int64([0]), "width": np.int64([16])}
    for i in range(count // 10):
        constants[f"w{i}"] = rng.standard_normal((16, 16), np.float32) / 8
        constants[f"b{i}"] = rng.standard_normal(16, np.float32)
        nodes += [
            helper.make_node("MatMul", [last, f"w{i}"], [f"product{i}"]),
            helper.make_node("Add", [f"product{i}", f"b{i}"], [f"biased{i}"]),
            helper.make_node("Identity", [f"biased{i}"], [f"same{i}"]),
            helper.make_node("Tanh", [f"same{i}"], [f"active{i}"]),
            helper.make_node("Mul", [f"active{i}", "one"], [f"scaled{i}"]),
            helper.make_node("Shape", [f"scaled{i}"], [f"shape{i}"]),
            helper.make_node("Gather", [f"shape{i}", "first"], [f"rows{i}"]),
            helper.make_node("Concat", [f"rows{i}", "width"], [f"target{i}"], axis=0),
            helper.make_node("Reshape", [f"scaled{i}", f"target{i}"], [f"flat{i}"]),
            helper.make_node("Add", [f"flat{i}", last], [f"y{i}"]),
        ]
        last = f"y{i}"
    _save(path, nodes, [numpy_helper.from_array(a, name) for name, a in constants.items()], 16)


def _rows(scratch: Path) -> Iterator[list[object]]:
    def measure(
        label: str, model: Path, out: str, *flags: str, rounds: int = 1, verb: str = "compile"
    ) -> list[object]:
        command = graphkiln_command(verb, model, "-o", scratch / out, *flags)
        costs = [cost_of(command) for _ in range(rounds)]
        if not all(cost.succeeded for cost in costs):
            raise RuntimeError(f"failed: {' '.join(command)}")
        seconds = statistics.median(cost.seconds for cost in costs)
        return [label, round(seconds, 1), round(max(cost.megabytes for cost in costs))]

    for count, rounds in (10_000, 3), (100_000, 1):
        write_deep(scratch / "deep.onnx", count)
        label = f"{count:,} nodes, graph alone, `--no-verify`"
        yield measure(label, scratch / "deep.onnx", "out.onnx", "--no-verify", rounds=rounds)
        for verb, source, out in (("fuse", "deep", "fused"), ("defuse", "fused", "out")):
            label = f"{count:,} nodes, `{verb}`"
            model = scratch / f"{source}.onnx"
            yield measure(label, model, f"{out}.onnx", rounds=rounds, verb=verb)
    heavy = scratch / "heavy.onnx"
    write_heavy(heavy)
    yield measure("3 GB, graph alone, `--no-verify`", heavy, "out.onnx", "--no-verify")
    yield measure("3 GB, graph alone, verified", heavy, "out.onnx", "--require-verified")
    yield measure("3 GB, bundle, verified", heavy, "bundle", "--require-verified")


def run(workspace: Workspace) -> None:
    """Print the table. It needs 16 GB of disk."""
    with tempfile.TemporaryDirectory(dir=workspace.folder) as scratch:
        print_table("Scale", ["Compile", "Seconds", "Peak MB"], _rows(Path(scratch)))
