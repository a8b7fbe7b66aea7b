"""A session for each operator, for debugging. Unlike the rest of `runtime`, this needs onnx."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from graphkiln.ir import regions, slicing
from graphkiln.runtime.chain import Chain, Part, part_options
from graphkiln.runtime.manifest import INTERLOCK, UNOPTIMISED, Interface, SessionSpec
from graphkiln.runtime.opening import open_spec


def open_operators(folder: Path, specs: Sequence[SessionSpec], interface: Interface) -> Chain:
    """Open each node of the graphs of `specs`. One with subgraphs stays whole."""
    streams: set[int] = set()
    parts = [part for spec in specs for part in _parts(folder, spec, streams)]
    return Chain(parts, interface)


def _parts(folder: Path, spec: SessionSpec, streams: set[int]) -> Iterator[Part]:
    # A pool for each operator would be thousands of threads.
    spec = replace(spec, graph_optimization_level=UNOPTIMISED, threads=1)
    model = regions.read_expanded(folder / spec.model)
    nodes, boundary = model.graph.node, slicing.Boundary(model.graph)
    own = (not (slicing.is_spacer(node) or node.name.startswith(INTERLOCK)) for node in nodes)
    groups = [[index] for index, is_own in enumerate(own) if is_own] or [[]]
    pieces = slicing.cut(model, groups, boundary.declare, every_output=True)
    for group, piece in zip(groups, pieces, strict=True):
        slicing.separate_random_streams(piece, streams)
        session = open_spec(folder, spec, part_options(spec), piece.SerializeToString())
        boundary.learn({arg.name: arg.type for arg in session.get_outputs()})
        names = (nodes[index].name or nodes[index].output[0] for index in group)
        yield Part(next(names, spec.model), session)
