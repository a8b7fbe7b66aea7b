"""One data file for several graphs, which holds each distinct weight once."""

from pathlib import Path

import onnx

from graphkiln.ir import external, protos
from graphkiln.ir.read import OWN_FILE, read_proto
from graphkiln.ir.save import append_weight, digest_of_span
from graphkiln.ir.tensors import chunks
from graphkiln.ir.wire import Span

# Shape inference must be able to read a list of sizes, so a small tensor stays in its graph.
_LEAST_BYTES = 1 << 16


def read_located(graph: Path) -> onnx.ModelProto:
    """A model whose weights are external data at absolute paths, as `save_proto` takes it."""
    model = read_proto(graph)
    files = external.locate(model, graph) | {OWN_FILE: graph.absolute()}
    stored = [
        t for b in protos.bodies(model) if isinstance(b, onnx.GraphProto) for t in b.initializer
    ]
    offsets = {protos.span_of(tensor) for tensor in stored if protos.is_external(tensor)}
    for tensor in filter(protos.is_external, protos.tensors(model)):
        given = protos.span_of(tensor)
        span = Span(files[given.path.as_posix()], given.offset, given.length)
        if given.path.name == OWN_FILE and (span.length < _LEAST_BYTES or given not in offsets):
            protos.drop_reference(tensor)
            tensor.raw_data = b"".join(chunks(span))
        else:
            protos.point_at(tensor, span)
    return model


class SharedData:
    """The file at `path`, for graphs that lie beside it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stored: dict[bytes, Span] = {}

    def write(self, model: onnx.ModelProto, name: str) -> None:
        """Write, and use up, a model as `read_located` gives it."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        for tensor in filter(protos.is_external, protos.tensors(model)):
            span = protos.span_of(tensor)
            if (key := digest_of_span(span)) not in self._stored:
                with self.path.open("ab") as file:
                    self._stored[key] = Span(
                        Path(self.path.name), append_weight(file, span), span.length
                    )
            protos.point_at(tensor, self._stored[key])
        self.path.with_name(name).write_bytes(model.SerializeToString())
