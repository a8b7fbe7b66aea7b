"""Write inferred facts into the model, where viewers show them and runtimes plan with them."""

import onnx_ir as ir

from graphkiln.analysis.shapes import dims
from graphkiln.analysis.shapes.dims import Dim
from graphkiln.analysis.shapes.facts import Facts


class Annotator:
    """Declares the types and shapes of values, naming sizes so that equal ones share a name."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._names: dict[Dim, str] = {}
        graph = facts.model.graph
        self._taken = {
            str(size) for value in (*graph.inputs, *graph.outputs) for size in value.shape or ()
        }
        for value in graph.inputs:
            for size, declared in zip(facts.of(value).shape or (), value.shape or (), strict=False):
                if isinstance(declared, ir.SymbolicDim) and declared.value not in (None, "", "?"):
                    self._names[size] = str(declared.value)

    def declare(self, value: ir.Value) -> None:
        """Replace what is declared about the tensor `value` with what is known."""
        fact = self._facts.of(value)
        if fact.is_tensor and fact.dtype is not None:
            value.type = ir.TensorType(fact.dtype)
            value.shape = None if fact.shape is None else ir.Shape(map(self._label, fact.shape))

    def _label(self, size: Dim) -> int | str | None:
        if isinstance(size, int):
            return size if size >= 0 else None
        if size not in self._names:
            # Axes that the model calls by one name keep it when they are broadcast together.
            shared = {self._names.get(member) for member in dims.broadcast_members(size)}
            name = shared.pop() if len(shared) == 1 else None
            if name is None:
                name = f"size_{len(self._names)}"
                while name in self._taken:
                    name += "_"
            self._names[size] = name
        return self._names[size]
