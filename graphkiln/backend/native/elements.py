"""Compute one element of a value from the kernel's inputs, through the operators between them."""

from collections.abc import Callable

import onnx_ir as ir

from graphkiln.backend.native import vectors, weights
from graphkiln.backend.native.builder import Builder, Scope
from graphkiln.backend.native.elementwise import OPERATORS
from graphkiln.backend.native.index import ONE, Indices, Type, Variable, flatten
from graphkiln.backend.native.movement import MOVEMENTS
from graphkiln.backend.native.reduced.formats import Formats, Site
from graphkiln.backend.native.tensors import Tensors
from graphkiln.backend.native.vectors import Vector
from graphkiln.ir.operators import constant


def name_of(node: ir.Node) -> str:
    """A node's operator, with its domain unless that is the standard one."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def misfit(node: ir.Node) -> str:
    """The error for operands whose shapes `node` cannot take. It is one that kernels know."""
    return f"{node.op_type}: the shapes of its operands do not fit together"


class Elements:
    """Nothing between the inputs and a value is stored: each consumer asks its producer."""

    def __init__(self, tensors: Tensors, formats: Formats | None = None) -> None:
        self.tensors, self._formats = tensors, formats
        self.given: dict[ir.Value, Callable[[Indices], Vector]] = {}
        """The values that the library computes, such as a matmul's result in its tile."""
        self._rules: dict[ir.Value, Callable[[Indices], Vector]] = {}
        self._made: dict[tuple[ir.Value, Indices, Scope], Vector] = {}

    @property
    def builder(self) -> Builder:
        """What the code is written with."""
        return self.tensors.builder

    def formats(self, site: Site) -> dict[str, Variable]:
        """Those of a layer in reduced precision, by member; none for a layer in float32."""
        return {} if self._formats is None else self._formats.of(site, self.tensors)

    def add(self, node: ir.Node) -> None:
        """Compute the shapes of an elementwise or moving node, after those of its producers."""
        if name_of(node) in OPERATORS:
            self._add_elementwise(node)
            return
        moved = MOVEMENTS[node.op_type](node, self.tensors, self.at, misfit(node))
        for value, (shape, rule) in zip(node.outputs, moved, strict=True):
            self.tensors.set_shape(value, shape, misfit(node))
            self._rules[value] = rule

    def at(self, value: ir.Value | None, index: Indices) -> Vector:
        """The element of `value` at `index`."""
        assert value is not None
        key = value, index, self.builder.scope
        if key not in self._made:
            rule = self.given.get(value) or self._rules.get(value)
            self._made[key] = rule(index) if rule else self._load(value, index)
        return self._made[key]

    def _load(self, value: ir.Value, index: Indices) -> Vector:
        tensors, tensor = self.tensors, constant(value)
        if tensor is not None and tensor.size == 1:
            return Vector.literal(self.builder, tensor.numpy().item(), tensors.type(value))
        if weights.is_table(value):
            return weights.look_up(tensors, value, index)
        offset = flatten(
            *(tensors.as_stored(value, each) for each in (index, tensors.shape(value)))
        )
        return vectors.load(self.builder, tensors.stored(value), offset, tensors.type(value))

    def _add_elementwise(self, node: ir.Node) -> None:
        tensors, result, operator = self.tensors, node.outputs[0], OPERATORS[name_of(node)]
        shapes = [() if value is None else tensors.shape(value) for value in node.inputs]
        aligned = shapes
        if node.op_type == "BatchNormalization":  # Its lists run along the second axis.
            aligned = [shapes[0], *((*each, *[ONE] * (len(shapes[0]) - 2)) for each in shapes[1:])]
        tensors.set_shape(result, tensors.broadcast(aligned, misfit(node)), misfit(node))
        whole, opset = tensors.shape(result), tensors.facts.opset
        attributes = {name: opset.attribute(node, name) for name in operator.attributes}
        has_bounds = node.op_type == "Clip" and opset.version < 11
        bounds = [opset.attribute(node, name) for name in ("min", "max") if has_bounds]

        def rule(index: Indices) -> Vector:
            operands = [
                None
                if value is None
                else self.at(value, tensors.repeated(index, whole, as_broadcast)[: len(shape)])
                for value, shape, as_broadcast in zip(node.inputs, shapes, aligned, strict=True)
            ]
            operands += (Vector.literal(self.builder, bound, Type.F32) for bound in bounds)
            return operator.compute(*operands, **attributes)

        self._rules[result] = rule
