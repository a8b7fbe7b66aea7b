"""The inputs that sizes, costs and memory are counted for."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from graphkiln.analysis.shapes.fact import is_static, of_input
from graphkiln.backend.build import quiet_options
from graphkiln.errors import Code, GraphkilnError
from graphkiln.ir import walk
from graphkiln.options import Options
from graphkiln.ort import kernels
from graphkiln.ort.running import run_part
from graphkiln.runtime.manifest import SessionSpec
from graphkiln.runtime.opening import open_spec
from graphkiln.verification.samples import Feed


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
        arrays = {name: value for name, value in feed.items() if isinstance(value, np.ndarray)}
        shapes = {name: list(array.shape) for name, array in arrays.items()}
        shapes |= {n: value.shape() for n, value in feed.items() if isinstance(value, ort.OrtValue)}
        return cls(shapes, feed, is_assumed)

    def after(self, folder: Path, spec: SessionSpec) -> "Workload":
        """This workload with what a session hands on to later ones; without a feed if it fails."""
        if self.feed is None:
            return self
        try:
            session = open_spec(folder, spec, quiet_options(spec))
            return Workload.of(self.feed | run_part(session, self.feed))
        except Exception:  # ONNX Runtime's errors share no base class; verification reports them.
            return Workload(self.shapes, None)


def choose(
    model: ir.Model, samples: Sequence[Feed], generated: Sequence[Feed], options: Options
) -> Workload:
    """The largest input at `test_shapes`, or else the largest sample, or else what there is."""
    chosen = _choose(model, samples, generated, options.test_shapes)
    if options.memory_budget is not None and chosen.is_assumed:
        raise GraphkilnError(
            Code.INVALID_OPTIONS,
            "memory_budget: the model's inputs have free axes, and memory depends on their sizes; "
            "give a sample, or test_shapes or input_shapes for each",
        )
    return chosen


def _choose(
    model: ir.Model,
    samples: Sequence[Feed],
    generated: Sequence[Feed],
    test_shapes: Mapping[str, Sequence[int]],
) -> Workload:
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
    shapes = {
        name: [size if isinstance(size, int) else 1 for size in fact.shape]
        for name, fact in inputs.items()
        if fact.shape is not None
    }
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
