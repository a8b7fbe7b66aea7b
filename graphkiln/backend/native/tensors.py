"""A kernel's tensors: its inputs and outputs, and the shape of every value at run time.

Shapes are computed in the kernel's entry from those of the inputs, by each operator's own rule.
What shape inference knows only makes the code simpler, and is checked before it is used: a size
that it calls 768, or the same as another, is compared with that. So no index rests on a guess.
"""

from collections.abc import Sequence

import onnx_ir as ir

from graphkiln.analysis.shapes import Facts
from graphkiln.analysis.shapes.dims import Dim
from graphkiln.backend.native.builder import Builder, DeclinedError
from graphkiln.backend.native.index import ONE, ZERO, Index, Indices, Type, Variable
from graphkiln.backend.native.vectors import ELEMENTS, TYPES
from graphkiln.ir.operators import constant

# Exporters spell "to the end" with the largest integer. This is as good, and can be added to.
_HUGE = 2**60


class Tensors:
    """Those of one kernel."""

    def __init__(self, builder: Builder, facts: Facts) -> None:
        self.builder = builder
        self.facts = facts
        self.inputs: dict[ir.Value, Variable] = {}
        self.outputs: list[ir.Value] = []
        self.size_lists: set[ir.Value] = set()
        """The inputs whose elements, and not only whose shapes, decide other shapes."""
        self._shapes: dict[ir.Value, Indices] = {}
        self._sizes: dict[Dim, Index] = {}

    def type(self, value: ir.Value) -> Type:
        """The element type of `value`."""
        dtype = self.facts.of(value).dtype
        assert dtype is not None
        return TYPES[dtype]

    def shape(self, value: ir.Value | None) -> Indices:
        """The shape of an input, a constant, or a value that `set_shape` was called for."""
        assert value is not None
        if (tensor := constant(value)) is not None:
            return tuple(map(Index.of, tensor.shape.numpy()))
        if value not in self._shapes:
            self.input(value)
        return self._shapes[value]

    def set_shape(self, value: ir.Value, sizes: Sequence[Index], error: str) -> None:
        """Record the shape that an operator gives `value`."""
        known = self.facts.of(value).shape
        if known is None or len(known) != len(sizes):
            raise DeclinedError("its shapes do not fit together")
        shape = tuple(
            self._settle(dim, size, error) for dim, size in zip(known, sizes, strict=True)
        )
        if value not in self.inputs and shape not in self._shapes.values() and shape:
            self.builder.check(self.builder.index("is_shape", *shape), error)
        self._shapes[value] = shape

    def _settle(self, dim: Dim, size: Index, error: str) -> Index:
        if isinstance(dim, int):
            settled = Index.of(dim)
        else:  # Division needs a size to be a single term.
            single = size if len(size.terms) <= 1 else self.builder.index("copy", size)
            settled = self._sizes.setdefault(dim, single)
            size = single
        self.builder.check_equal(size, settled, error)
        return settled

    def input(self, value: ir.Value) -> Variable:
        """The elements of a tensor that the kernel is given."""
        if value not in self.inputs:
            builder, rank = self.builder, self.facts.of(value).rank
            assert rank is not None
            with builder.within(builder.entry):
                number, pointer = (
                    Index.of(len(self.inputs)),
                    f"const {ELEMENTS[self.type(value)]} *",
                )
                tensor = self.inputs[value] = builder.declare(
                    "input", pointer, number, Index.of(rank)
                )
                sizes = [builder.index("size", tensor, axis) for axis in range(rank)]
                self.set_shape(value, sizes, "an input's shape does not fit the model")
        return self.inputs[value]

    def output(self, value: ir.Value) -> Variable:
        """Allocate the kernel's next output."""
        number, pointer = Index.of(len(self.outputs)), f"{ELEMENTS[self.type(value)]} *"
        self.outputs.append(value)
        return self.builder.declare("output", pointer, number, *self.shape(value))

    def integers(self, node: ir.Node, name: str) -> list[Index] | None:
        """The list `name` of a node, whether that is an attribute, a constant or computed."""
        signature = self.facts.opset.signature(node)
        assert signature is not None
        given = self.facts.opset.attribute(node, name)
        if given is None or (isinstance(given, list) and all(isinstance(n, int) for n in given)):
            return given and [Index.of(max(-_HUGE, min(each, _HUGE))) for each in given]
        value = node.inputs[signature.inputs[name]] if name in signature.inputs else None
        if value is None or self.facts.of(value).rank != 1:
            raise DeclinedError(f"its {name} is not a list")
        if (count := self.shape(value)[0].constant) is None:
            raise DeclinedError(f"the length of its {name} is not known")
        if value not in self.inputs:
            raise DeclinedError(f"its {name} would be computed within the kernel")
        self.size_lists.add(value)
        return [self.builder.index("element", self.input(value), place) for place in range(count)]

    def broadcast(self, shapes: Sequence[Indices], error: str) -> Indices:
        """The shape that `shapes` broadcast to."""
        result = [ONE] * max(map(len, shapes))
        for shape in shapes:
            for axis, size in enumerate(shape, len(result) - len(shape)):
                if result[axis] == ONE:
                    result[axis] = size
                elif size not in (ONE, result[axis]):
                    result[axis] = self.builder.index("broadcast_size", result[axis], size)
                    self.builder.check(self.builder.index("is_natural", result[axis]), error)
        return tuple(result)

    def repeated(self, index: Indices, whole: Indices, shape: Indices) -> Indices:
        """The place in `shape` that is broadcast to `index` in `whole`."""

        def place(at: Index, size: Index, whole_size: Index) -> Index:
            if size == ONE:
                return ZERO
            if size == whole_size or size.constant is not None:
                return at
            return at * Index.of(self.builder.let("is_unequal", Type.FLAG, size, ONE))

        front = len(whole) - len(shape)
        return tuple(map(place, index[front:], shape, whole[front:]))
