"""A kernel's tensors: its inputs and outputs, and the shape of every value at run time.

Shapes are computed in the kernel's entry from those of the inputs, by each operator's own rule.
What shape inference knows only makes the code simpler, and is checked before it is used: a size
that it calls 768, or the same as another, is compared with that. So no index rests on a guess.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.shapes import Facts
from graphkiln.analysis.shapes.dims import Dim
from graphkiln.analysis.shapes.fact import of_input
from graphkiln.backend.native.builder import Builder, DeclinedError
from graphkiln.backend.native.constants import Constants
from graphkiln.backend.native.index import ONE, ZERO, Index, Indices, Type, Variable
from graphkiln.backend.native.layouts import channels_first, channels_last, has_two_layouts
from graphkiln.backend.native.vectors import ELEMENTS, TYPES, Vector, load
from graphkiln.ir.operators import constant
from graphkiln.ir.tensors import Array

# Exporters spell "to the end" with the largest integer. This is as good, and can be added to.
_HUGE = 2**60


class Tensors:
    """Those of one kernel."""

    def __init__(
        self,
        builder: Builder,
        facts: Facts,
        constants: Constants | None = None,
        twins: Mapping[ir.Value, ir.Value] = {},
    ) -> None:
        self.builder = builder
        self._constants, self._twins = constants, twins
        self.facts = facts
        self.inputs: dict[ir.Value, Variable] = {}
        self.outputs: list[ir.Value] = []
        self.size_lists: set[ir.Value] = set()
        """The inputs whose elements, and not only whose shapes, decide other shapes."""
        self._shapes: dict[ir.Value, Indices] = {}
        self._allocated: dict[ir.Value, Variable] = {}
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
        if value not in self._shapes and value in self._twins:
            self._shapes[value] = channels_first(self.shape(self._twins[value]))
        elif value not in self._shapes:
            self.input(value)
        return self._shapes[value]

    def has_twin(self, value: ir.Value) -> bool:
        """Whether it is stored in another order than that of its axes."""
        return value in self._twins

    def has_channels_last(self, value: ir.Value) -> bool:
        """Whether `stored` gives it so."""
        return value in self._twins or not has_two_layouts(self.facts.of(value))

    def reads_channels_last(self, rank: int) -> bool:
        """Whether one of the inputs so far has this rank, and is stored so."""
        twins = (self._twins.get(value) for value in self._shapes)
        return any(twin in self.inputs and self.facts.of(twin).rank == rank for twin in twins)

    def stored(self, value: ir.Value) -> Variable:
        """The elements of an input as its producer has left them."""
        return self.input(self._twins.get(value, value))

    def as_stored(self, value: ir.Value, axes: Indices) -> Indices:
        """An index of `value`, or its shape, in the order in which it is stored."""
        return channels_last(axes) if value in self._twins else axes

    def as_declared(self, value: ir.Value, axes: Indices) -> Indices:
        """The reverse."""
        return channels_first(axes) if value in self._twins else axes

    def listed(self, value: ir.Value, repeats: int, place: Index) -> Vector:
        """The element at `place` of a constant list in which each is there `repeats` times."""
        tensor = constant(value)
        assert tensor is not None
        spread = self.packed(
            (np.repeat, value, repeats), lambda: np.repeat(tensor.numpy(), repeats)
        )
        return load(self.builder, spread, place, Type.F32)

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
        """The elements of a tensor that the kernel is given, with its axes in their order."""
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

    def packed(self, key: Hashable, make: Callable[[], Array]) -> Variable:
        """The elements of a constant that is made for kernels, once for each `key`."""
        assert self._constants is not None
        return self.input(self._constants.get(key, make))

    def new_input(self) -> ir.Value:
        """A list of int32 of any length, which becomes an input of the main graph."""
        assert self._constants is not None
        value = ir.val(self._constants.names.fresh("format"), ir.DataType.INT32, [None])
        self.facts.root.inputs.append(value)
        self.facts.assume({value: of_input(value)})
        return value

    def output(self, value: ir.Value) -> Variable:
        """Where `value` is stored. The first call allocates it as the kernel's next output."""
        if value not in self._allocated:
            number, pointer = Index.of(len(self.outputs)), f"{ELEMENTS[self.type(value)]} *"
            self.outputs.append(self._twins.get(value, value))
            shape = self.as_stored(value, self.shape(value))
            self._allocated[value] = self.builder.declare("output", pointer, number, *shape)
        return self._allocated[value]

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
