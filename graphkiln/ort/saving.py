"""Have ONNX Runtime optimise a graph and save the result, so that opening it later is quick."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import onnx

from graphkiln.ir import protos
from graphkiln.ir.read import LARGE_BYTES
from graphkiln.ir.save import align_data_file, data_path
from graphkiln.ort.session import NO_PREPACKING, open_session
from graphkiln.runtime.manifest import SessionSpec


def save_optimised(source: Path, folder: Path, spec: SessionSpec) -> None:
    """Write the file that `spec` names in `folder`: `source`, optimised with its options."""
    saved = folder / spec.model
    saved.parent.mkdir(parents=True, exist_ok=True)
    data_path(saved).unlink(missing_ok=True)
    config = {
        "session.optimized_model_external_initializers_file_name": data_path(saved).name,
        "session.optimized_model_external_initializers_min_size_in_bytes": str(8 * LARGE_BYTES),
        **NO_PREPACKING,  # Packed weights are not saved, so that would be wasted.
    }
    spec = replace(spec.with_config(config), model=str(source.absolute()), threads=1)
    open_session(folder, spec, optimized_model_filepath=str(saved))
    _repair(saved)
    if spec.library is not None:  # Its kernels read the weights where they are mapped.
        align_data_file(saved)
    if data_path(saved).exists() and not data_path(saved).stat().st_size:
        data_path(saved).unlink()


def _repair(saved: Path) -> None:
    """ONNX Runtime writes graphs that it would not read."""
    model = protos.read_graph(saved)
    if any(any(protos.subgraphs(node)) for node in model.graph.node):
        _drop_repeated_weights(model)
        _rename_shadows(model.graph, set(), itertools.count())
        saved.write_bytes(model.SerializeToString())


def _rename_shadows(graph: onnx.GraphProto, outer: set[str], numbers: Iterator[int]) -> None:
    """It names its casts and reordered tensors for each graph anew, so subgraphs repeat them."""
    made = [name for node in graph.node for name in node.output if name]
    given = {value.name for value in graph.input}
    made += (tensor.name for tensor in graph.initializer if tensor.name not in given)
    names = {name: f"{name}_inner_{next(numbers)}" for name in made if name in outer}
    visible = outer | {*made, *names.values()}
    for node in graph.node:
        for inner in protos.subgraphs(node):
            _rename_shadows(inner, visible, numbers)
        protos.rename(node, names)
    for tensor in graph.initializer:
        tensor.name = names.get(tensor.name, tensor.name)
    for value in (*graph.output, *graph.value_info):
        value.name = names.get(value.name, value.name)


def _drop_repeated_weights(model: onnx.ModelProto) -> None:
    """Version 1.24 writes a subgraph's weights twice: as it read them, then as they are.

    In a nested subgraph, a Constant may stay beside the weight that it has become.
    """
    for body in protos.bodies(model):
        if isinstance(body, onnx.GraphProto):
            last = {tensor.name: index for index, tensor in enumerate(body.initializer)}
            for index in sorted(set(range(len(body.initializer))) - {*last.values()}, reverse=True):
                del body.initializer[index]
            for index, node in reversed(list(enumerate(body.node))):
                if node.op_type == "Constant" and node.output[0] in last:
                    del body.node[index]
