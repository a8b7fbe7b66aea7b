"""A session for each operator, for debugging. Unlike the rest of `runtime`, this needs onnx."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import onnxruntime as ort

from graphkiln.ir import protos, slicing
from graphkiln.runtime.chain import Chain, Part, part_options
from graphkiln.runtime.manifest import Interface, SessionSpec
from graphkiln.runtime.opening import open_model


def open_operators(folder: Path, specs: Sequence[SessionSpec], interface: Interface) -> Chain:
    """Open each node of the graphs of `specs`. One with subgraphs stays whole."""
    streams: set[int] = set()
    parts = [part for spec in specs for part in _parts(folder / spec.model, spec, streams)]
    return Chain(parts, interface)


def _parts(path: Path, spec: SessionSpec, streams: set[int]) -> Iterator[Part]:
    model = protos.read_graph(path)
    nodes, boundary = model.graph.node, slicing.Boundary(model.graph)
    groups = [[i] for i, node in enumerate(nodes) if not slicing.is_spacer(node)] or [[]]
    pieces = slicing.cut(model, groups, boundary.declare, every_output=True)
    for group, piece in zip(groups, pieces, strict=True):
        options = part_options(spec, 1)  # A pool for each operator would be thousands of threads.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(path.parent.absolute())
        )
        slicing.separate_random_streams(piece, streams)
        session = open_model(piece.SerializeToString(), spec, options)
        boundary.learn({arg.name: arg.type for arg in session.get_outputs()})
        names = (nodes[index].name or nodes[index].output[0] for index in group)
        yield Part(next(names, spec.model), session)
