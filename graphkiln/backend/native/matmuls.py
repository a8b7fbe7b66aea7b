"""Kernels round the library's matmuls: their prologues, epilogues and packed weights.

The library's loops run over the last value of the epilogue, not over the matmul's own result. So if
a residual or a mask turns out to be larger at run time, the matmul is repeated along with it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from graphkiln.backend.native import vectors
from graphkiln.backend.native.builder import DeclinedError, Position
from graphkiln.backend.native.elements import Elements, misfit
from graphkiln.backend.native.index import ZERO, Index, Indices, Type, flatten, product
from graphkiln.backend.native.loops import Argument, Function
from graphkiln.backend.native.movement import before_view, fixed, permutation
from graphkiln.backend.native.nests import over_columns, slow_loads
from graphkiln.backend.native.prefetching import prefetcher
from graphkiln.backend.native.reduced.formats import DIRECT, Site
from graphkiln.backend.native.reduced.schemes import LINEAR
from graphkiln.backend.native.vectors import Vector
from graphkiln.backend.native.weights import MATMULS, Weights, is_transposed
from graphkiln.ir import walk
from graphkiln.ir.operators import VIEWS, operand


@dataclass
class Matmul:
    """A MatMul or Gemm with the nodes that are done to its result while that is in the cache."""

    node: ir.Node
    epilogue: list[ir.Node] = field(default_factory=list)
    """Elementwise nodes and views in order, with those that make their other operands."""
    layout: list[ir.Node] = field(default_factory=list)
    """A Transpose of leading axes, and then views. They only decide where the rows are stored."""

    @property
    def nodes(self) -> list[ir.Node]:
        """All of them."""
        return [self.node, *self.epilogue, *self.layout]

    @property
    def result(self) -> ir.Value:
        """What the epilogue computes."""
        return (self.epilogue or [self.node])[-1].outputs[0]

    @property
    def output(self) -> ir.Value:
        """What is stored."""
        return self.nodes[-1].outputs[0]


class Writer:
    """The shapes and the block functions of one matmul."""

    def __init__(self, elements: Elements, matmul: Matmul, tile_axes: int = 2) -> None:
        self._tile_axes = tile_axes
        self.elements, self.matmul, self.node = elements, matmul, matmul.node
        self.tensors, self.builder = elements.tensors, elements.builder
        self.depth = self._operand_shape(0)[-1]
        self.shape = self.tensors.shape(matmul.result)

    def _operand_shape(self, side: int) -> Indices:
        shape = self.tensors.shape(self.node.inputs[side])
        return shape[::-1] if is_transposed(self.node, side) else shape

    def source(self, index: Indices) -> Indices:
        """The element of the matmul's own result that the epilogue uses for the one at `index`."""
        own = self.node.outputs[0]
        derived = {own}
        for node in self.matmul.epilogue:
            if derived.intersection(node.inputs):
                # Only if every path goes through a view do they all lead to one element.
                if node.op_type in VIEWS and any(
                    derived.intersection(later.inputs)
                    for later in self.matmul.epilogue[self.matmul.epilogue.index(node) + 1 :]
                ):
                    raise DeclinedError("a view in its epilogue is not on every path")
                derived.update(node.outputs)
        value = self.matmul.result
        while value is not own and (step := value.producer()) is not None:
            shape = self.tensors.shape(value)
            value = next(each for each in step.inputs if each is not None and each in derived)
            if step.op_type in VIEWS:
                # A view can get here on behalf of another matmul that the epilogue also reads.
                if shape[-self._tile_axes :] != self.tensors.shape(value)[-self._tile_axes :]:
                    raise DeclinedError("a view in its epilogue cuts across its tiles")
                index = before_view(step, self.tensors, index)
            else:
                index = self.tensors.repeated(index, shape, self.tensors.shape(value))
        return index

    def operand_index(self, side: int, index: Indices, inner: Index) -> Indices:
        """The element of an operand that is term `inner` of the epilogue's element at `index`."""
        *batch, row, column = self.source(index)
        whole = self.tensors.shape(self.node.outputs[0])[:-2]
        batch = [*self.tensors.repeated(tuple(batch), whole, self._operand_shape(side)[:-2])]
        place = (inner, column) if side else (row, inner)
        return *batch, *(place[::-1] if is_transposed(self.node, side) else place)

    def operand(self, side: int, index: Indices, inner: Index) -> Vector:
        """That element's value."""
        return self.elements.at(self.node.inputs[side], self.operand_index(side, index, inner))

    def finished(self, at: Position, index: Indices) -> Vector:
        """The epilogue's element at `index`, from the block's tile."""

        def from_tile(own: Indices) -> Vector:
            x = vectors.load(self.builder, *self.builder.in_tile(at), Type.F32)
            if self.node.op_type != "Gemm":
                return x
            alpha, beta = (fixed(self.node, self.tensors, name) for name in ("alpha", "beta"))
            x, bias = x if alpha == 1 else x * alpha, operand(self.node, 2)
            if bias is None or beta == 0:
                return x
            shapes = self.tensors.shape(self.node.outputs[0]), self.tensors.shape(bias)
            term = self.elements.at(bias, self.tensors.repeated(own, *shapes))
            return x + (term if beta == 1 else term * beta)

        self.elements.given[self.node.outputs[0]] = from_tile
        return self.elements.at(self.matmul.result, index)

    def epilogue(self, rows: Index, locate: Callable[[Position], Indices]) -> Function:
        """The function that finishes a block and stores it."""
        builder, layout = self.builder, self.matmul.layout
        output = self.tensors.output(self.matmul.output)
        order = permutation(layout[0], self.tensors) if layout else range(len(self.shape))

        def store(at: Position, _: Index) -> None:
            index = locate(at)
            offset = flatten(*(tuple(each[axis] for axis in order) for each in (index, self.shape)))
            vectors.store(output, offset, self.finished(at, index))

        return over_columns(builder, "epilogue", rows, self.shape[-1], store)

    def locate(self, at: Position) -> Indices:
        """The epilogue's element for a position in a batch of matrices."""
        return *self.builder.unflatten(at.batch, self.shape[:-2]), at.row, at.column


def add_nodes(elements: Elements, nodes: Sequence[ir.Node]) -> None:
    """Compute the shapes of a kernel's nodes, in order."""
    tensors = elements.tensors
    for node in nodes:
        error = misfit(node)
        if node.op_type == "Softmax":
            tensors.set_shape(node.outputs[0], tensors.shape(node.inputs[0]), error)
        elif node.op_type in MATMULS:
            left, right = (
                tensors.shape(node.inputs[side])[:: -1 if is_transposed(node, side) else 1]
                for side in (0, 1)
            )
            tensors.builder.check_equal(left[-1], right[-2], error)
            shape = *tensors.broadcast([left[:-2], right[:-2]], error), left[-2], right[-1]
            tensors.set_shape(node.outputs[0], shape, error)
            if (bias := operand(node, 2)) is not None:
                widened = tensors.broadcast([shape, tensors.shape(bias)], error)
                tensors.set_shape(node.outputs[0], widened, error)
                for size, own in zip(widened, shape, strict=True):
                    tensors.builder.check_equal(size, own, error)
        else:
            elements.add(node)


def write_prologue(
    elements: Elements, name: str, rows: Index, columns: Index, get: Callable[[Position], Vector]
) -> Function:
    """The function that computes a block into its tile."""
    builder = elements.builder
    with builder.function(name) as function, builder.block(rows, columns) as at:
        vectors.store(*builder.in_tile(at), get(at))
    return function


def write_operand(
    elements: Elements,
    name: str,
    rows: Index,
    columns: Index,
    get: Callable[[Position], Vector],
    *,
    prefetches: bool = False,
) -> dict[str, Argument | None]:
    """An operand's prologue, whichever way round reads memory in order."""
    straight = write_prologue(elements, name, rows, columns, get)
    turned = write_prologue(
        elements, name, columns, rows, lambda at: get(Position(at.batch, at.column, at.row))
    )
    best = min(straight, turned, key=slow_loads)
    fields: dict[str, Argument | None] = {"prologue": best, "is_transposed": best is turned}
    fields["prefetch"] = prefetcher(best) if prefetches else None
    return {f"{name}.{field}": value for field, value in fields.items()}


def _weights(elements: Elements, node: ir.Node) -> Mapping[str, Argument]:
    """The members of a `Linear` that give its weights."""
    weights = Weights.of(node)
    if formats := elements.formats(Site.at(LINEAR, node, weights, **{DIRECT: weights.panels})):
        return formats
    return {"weights": weights.stored(elements.tensors), "storage": Index.of(int(weights.storage))}


def write_linear(elements: Elements, matmul: Matmul, nodes: Sequence[ir.Node]) -> None:
    """Write the kernel of a matmul with constant weights. All leading axes are its rows."""
    add_nodes(elements, nodes)
    writer, builder, tensors = Writer(elements, matmul, 1), elements.builder, elements.tensors
    leading, columns = writer.shape[:-1], writer.shape[-1]
    if columns != tensors.shape(matmul.node.outputs[0])[-1]:
        raise DeclinedError("its epilogue repeats its one column")
    rows = product(leading)

    def locate(at: Position) -> Indices:
        return *builder.unflatten(at.row, leading), at.column

    left = matmul.node.inputs[0]
    while (view := walk.producer(left)) is not None and view in nodes and view.op_type in VIEWS:
        left = view.inputs[0]
    assert left is not None
    own_rows = product(tensors.shape(matmul.node.outputs[0])[:-1])
    is_in_place: Argument = False
    if left.producer() not in nodes and not is_transposed(matmul.node, 0):
        is_in_place = own_rows == rows or builder.index("is_equal", own_rows, rows)
    prologue = None
    if is_in_place is not True:
        prologue = write_prologue(
            elements,
            "prologue",
            rows,
            writer.depth,
            lambda at: writer.operand(0, locate(at._replace(column=ZERO)), at.column),
        )
    epilogue = writer.epilogue(rows, locate)
    weights = _weights(elements, matmul.node)
    builder.run(
        "ReducedLinear" if DIRECT in weights else "Linear",
        rows=rows,
        depth=writer.depth,
        columns=columns,
        is_in_place=is_in_place,
        left=None if is_in_place is False else tensors.input(left),
        prologue=prologue,
        **weights,
        epilogue=epilogue,
        prefetch_epilogue=prefetcher(epilogue),
    )


def write_matmul(elements: Elements, matmul: Matmul, nodes: Sequence[ir.Node]) -> None:
    """Write the kernel of a batch of matmuls."""
    add_nodes(elements, nodes)
    writer = Writer(elements, matmul)
    *batch, rows, columns = writer.shape

    def left(at: Position) -> Vector:
        return writer.operand(0, writer.locate(at._replace(column=ZERO)), at.column)

    def right(at: Position) -> Vector:
        return writer.operand(1, writer.locate(at._replace(row=ZERO)), at.row)

    elements.builder.run(
        "Matmul",
        batches=product(batch),
        rows=rows,
        depth=writer.depth,
        columns=columns,
        **write_operand(elements, "left", rows, writer.depth, left),
        **write_operand(elements, "right", writer.depth, columns, right),
        epilogue=writer.epilogue(rows, writer.locate),
    )
