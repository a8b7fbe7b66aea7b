"""The inputs that sizes, costs and memory are counted for."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.shapes.fact import is_static, of_input
from graphkiln.analysis.sizes import likely_shape
from graphkiln.ir import walk
from graphkiln.ort import kernels
from graphkiln.ort.session import Feed, OrtError, open_session, shape_of
from graphkiln.runtime.manifest import SessionSpec


@dataclass(frozen=True)
class Workload:
    """Shapes of inputs, and inputs of those shapes if the model may be run."""

    shapes: dict[str, list[int]]
    feed: Feed | None
    is_assumed: bool = False
    """Whether some of the sizes are neither the model's nor the user's."""

    @classmethod
    def of(cls, feed: Feed, *, is_assumed: bool = False) -> "Workload":
        """The workload of one set of inputs."""
        shapes = {name: s for name, value in feed.items() if (s := shape_of(value)) is not None}
        return cls(shapes, feed, is_assumed)

    def after(self, folder: Path, spec: SessionSpec) -> "Workload":
        """This workload with what a session hands on to later ones; without a feed if it fails."""
        if self.feed is None:
            return self
        try:
            return Workload.of(self.feed | open_session(folder, spec).run_part(self.feed))
        except OrtError:  # Verification reports it.
            return Workload(self.shapes, None)


def choose(
    model: ir.Model,
    samples: Sequence[Feed],
    generated: Sequence[Feed],
    test_shapes: Mapping[str, Sequence[int]],
) -> Workload:
    """The largest input at `test_shapes`, or else the largest sample, or else what there is."""
    inputs = {
        value.name or "": of_input(value)
        for value in model.graph.inputs
        if value.const_value is None
    }
    free = {name for name, fact in inputs.items() if fact.is_tensor and not is_static(fact.shape)}
    if samples and not test_shapes:
        return Workload.of(max(samples, key=_elements))
    if generated:
        return Workload.of(
            max(generated, key=_elements), is_assumed=bool(free - test_shapes.keys())
        )
    shapes = {name: list(likely_shape(f)) for name, f in inputs.items() if f.shape is not None}
    types = {
        name: f.dtype for name, f in inputs.items() if f.dtype and kernels.is_numpy_type(f.dtype)
    }
    # On inputs that are made up, a loop might never end.
    may_loop = any(node.op_type == "Loop" for node in walk.model_nodes(model))
    if free or may_loop or not inputs.keys() == types.keys() == shapes.keys():
        return Workload(shapes, None, bool(free))
    return Workload.of({name: np.zeros(shapes[name], types[name].numpy()) for name in inputs})


def _elements(feed: Feed) -> int:
    return sum(map(math.prod, Workload.of(feed).shapes.values()))
