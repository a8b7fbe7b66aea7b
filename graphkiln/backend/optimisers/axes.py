"""Keep ONNX Runtime from taking axes of one name for equal, for as long as it optimises."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import onnx

from graphkiln.ir import protos


@contextlib.contextmanager
def without_shared_names(source: Path) -> Iterator[Path | None]:
    """A copy of the model without the names that several axes of its inputs have, if any do."""
    model = protos.read_graph(source)
    counts = Counter(dim.dim_param for value in model.graph.input for dim in _axes(value))
    if not (shared := {name for name, count in counts.items() if name and count > 1}):
        yield None
        return
    for index, dim in enumerate(dim for value in model.graph.input for dim in _axes(value)):
        if dim.dim_param in shared:
            dim.dim_param += f" ({index})"
    for body in protos.bodies(model):
        ends = (*body.input, *body.output) if isinstance(body, onnx.GraphProto) else ()
        for dim in (dim for value in (*ends, *body.value_info) for dim in _axes(value)):
            if dim.dim_param in shared:
                dim.Clear()
    # Beside the model, so that it shares the weights: ONNX refuses any kind of link to them.
    copy = source.with_name(f"apart-{source.name}")
    try:
        copy.write_bytes(model.SerializeToString())
        yield copy
    finally:
        copy.unlink(missing_ok=True)


def restore_names(saved: Path, source: Path) -> None:
    """Give the optimised model at `saved` the inputs and outputs that `source` declares."""
    graph = protos.read_graph(source).graph
    declared = {value.name: value.type for value in (*graph.input, *graph.output)}
    with protos.editing(saved) as model:
        for value in (*model.graph.input, *model.graph.output):
            if value.name in declared:
                value.type.CopyFrom(declared[value.name])


def _axes(value: onnx.ValueInfoProto) -> list[onnx.TensorShapeProto.Dimension]:
    return list(value.type.tensor_type.shape.dim)
