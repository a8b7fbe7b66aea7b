"""Have ONNX Runtime optimise a graph and save the result, so that opening it later is quick."""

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
    _drop_repeated_weights(saved)
    if spec.library is not None:  # Its kernels read the weights where they are mapped.
        align_data_file(saved)
    if data_path(saved).exists() and not data_path(saved).stat().st_size:
        data_path(saved).unlink()


def _drop_repeated_weights(saved: Path) -> None:
    """ONNX Runtime 1.24 writes a subgraph's weights twice: as it read them, then as they are."""
    model, is_changed = protos.read_graph(saved), False
    for body in protos.bodies(model):
        if isinstance(body, onnx.GraphProto):
            last = {tensor.name: index for index, tensor in enumerate(body.initializer)}
            for index in sorted(set(range(len(body.initializer))) - {*last.values()}, reverse=True):
                del body.initializer[index]
                is_changed = True
    if is_changed:
        saved.write_bytes(model.SerializeToString())
