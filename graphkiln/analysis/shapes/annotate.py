"""Write inferred facts into the model, where viewers show them and runtimes plan with them."""

from collections import Counter

import onnx_ir as ir

from graphkiln.analysis.shapes.dims import Dim
from graphkiln.analysis.shapes.facts import Facts
from graphkiln.ir.annotations import axis_denotations


class Annotator:
    """Declares the types and shapes of values, naming sizes so that only equal ones share a name.

    ONNX Runtime shares buffers and fuses nodes by those names. Two input axes of one name may still
    differ, so neither hands that name on.
    """

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._names: dict[Dim, str] = {}
        graph = facts.model.graph
        self._taken = {
            str(size) for value in (*graph.inputs, *graph.outputs) for size in value.shape or ()
        }
        named = {
            size: str(declared.value)
            for value in graph.inputs
            for size, declared in zip(facts.of(value).shape or (), value.shape or (), strict=False)
            if isinstance(declared, ir.SymbolicDim) and declared.value not in (None, "", "?")
        }
        counts = Counter(named.values())
        for size, name in named.items():
            self._names[size] = name if counts[name] == 1 else self._fresh(name)

    def declare(self, value: ir.Value) -> None:
        """Replace what is declared about the tensor `value` with what is known."""
        fact = self._facts.of(value)
        if fact.is_tensor and fact.dtype is not None:
            meanings = axis_denotations(value)
            denotation = value.type.denotation if value.type else None
            value.type, value.shape = ir.TensorType(fact.dtype, denotation=denotation), None
            if fact.shape is not None:
                kept = meanings if len(meanings) == len(fact.shape) else None
                value.shape = ir.Shape(map(self._label, fact.shape), denotations=kept)

    def _label(self, size: Dim) -> int | str | None:
        if isinstance(size, int):
            return size if size >= 0 else None
        if size not in self._names:
            self._names[size] = self._fresh("size")
        return self._names[size]

    def _fresh(self, stem: str) -> str:
        name = f"{stem}_{len(self._names)}"
        while name in self._taken:
            name += "_"
        return name
