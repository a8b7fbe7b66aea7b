"""Run a graph once, and read the shape of each tensor from ONNX Runtime's profile."""

from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from graphkiln.analysis.shapes import Fact
from graphkiln.ir import protos, regions
from graphkiln.ort.profiler import profile
from graphkiln.ort.session import NO_PREPACKING, Feed, OrtError
from graphkiln.runtime.manifest import UNOPTIMISED, SessionSpec


def observe(folder: Path, spec: SessionSpec, feed: Feed | None) -> dict[str, Fact]:
    """What the main graph's nodes made, by name; nothing if the model does not run."""
    if feed is None:
        return {}
    model = regions.read_expanded(folder / spec.model)
    for body in protos.bodies(model):  # The profile does not escape names.
        for index, node in enumerate(body.node):
            node.name = str(index) if body is model.graph else ""
    outputs = {node.name: list(filter(None, node.output)) for node in model.graph.node}
    spec = replace(spec, graph_optimization_level=UNOPTIMISED, enable_mem_pattern=False)
    try:
        (run,) = profile(folder, spec.with_config(NO_PREPACKING), [feed], model.SerializeToString())
    except OrtError:  # Verification reports it.
        return {}
    return {
        name: Fact(ir.DataType.__members__.get(dtype.upper()), tuple(shape))
        for kernel in run
        if len(kernel.outputs) == len(names := outputs.get(kernel.node, []))
        for name, (dtype, shape) in zip(names, kernel.outputs, strict=True)
    }
