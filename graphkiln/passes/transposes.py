"""Merge transposes, and move them to where they cancel."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.shapes import dims
from graphkiln.analysis.shapes.site import from_front
from graphkiln.analysis.shapes.views import is_only_zero
from graphkiln.ir import walk
from graphkiln.ir.operators import BROADCASTING, UNARY, constant
from graphkiln.rewrite import Builder, Var, any_op, exact, op

x = Var("x")

_ELEMENTWISE = UNARY | BROADCASTING | {"Cast", "Clip", "IsInf", "IsNaN", "PRelu"}
_ALONG_AXIS = frozenset({"Concat", "LogSoftmax", "Softmax"})
_MAX_REGION = 32
_MAX_CONSTANT_BYTES = 1 << 20


def permutation(node: ir.Node, g: Builder) -> list[int]:
    """The `perm` of a Transpose. Left out, it reverses the axes."""
    return g.attribute(node, "perm") or list(range(g.rank(node.inputs[0])))[::-1]


def _transposed(value: ir.Value, perm: Sequence[int], g: Builder) -> ir.Value:
    """`value` permuted, without a Transpose of a Transpose."""
    if inner := g.made_by(value, "Transpose"):
        first = permutation(inner, g)
        value, perm = _data_operands(inner)[0], [first[axis] for axis in perm]
    return value if list(perm) == sorted(perm) else g.Transpose(value, perm=perm)


@exact(op.Transpose(op.Transpose()), shared=True)
def merge_transposes(node: ir.Node, g: Builder) -> ir.Value:
    """Two transposes are one, with the permutations composed."""
    return _transposed(_data_operands(node)[0], permutation(node, g), g)


@exact(op.Reshape(op.Transpose(op.Reshape(x).named("flat"), perm=[0, 2, 1])))
def unflatten_transpose(node: ir.Node, flat: ir.Node, x: ir.Value, g: Builder) -> ir.Value | None:
    """Swapping the last two axes needs no flattening of those before them."""
    shape, rank = g.shape(x), g.rank(x)
    swapped = (*shape[:-2], *shape[:-3:-1])
    # What a target says holds unless `x` is empty, and then only the last shape matters.
    flattened = g.shape(flat.outputs[0]), g.fact(flat.inputs[1]).content or ()
    if rank < 2 or all(sizes[1:] != shape[-2:] for sizes in flattened):
        return None
    is_spelled_out = g.fact(node.inputs[1]).content == swapped and all(
        dims.at_least(size, 1) or is_only_zero(axis, shape, swapped)
        for axis, size in enumerate(swapped)
    )
    if not is_spelled_out and g.shape(node.outputs[0]) != swapped:
        return None
    return g.Transpose(x, perm=[*range(rank - 2), rank - 1, rank - 2])


def _commutes(node: ir.Node, g: Builder) -> bool:
    """Whether `node` can work on permuted operands."""
    if node.op_type in _ALONG_AXIS:  # Before opset 13, Softmax spans several axes.
        return (node.op_type == "Concat" or g.opset.version >= 13) and g.opset.is_plain(node)
    return node.op_type in _ELEMENTWISE and g.opset.is_plain(node)


def _data_operands(node: ir.Node) -> Sequence[ir.Value]:
    operands = node.inputs[:1] if node.op_type == "Clip" else node.inputs
    return [value for value in operands if value is not None]


def _is_free(value: ir.Value, rank: int, g: Builder) -> bool:
    """Whether `value` can be permuted with no work at run time."""
    tensor, shape = constant(value), g.shape(value)
    is_small = tensor is not None and tensor.nbytes <= _MAX_CONSTANT_BYTES
    return len(shape) <= rank and (is_small or all(size == 1 for size in shape))


def _permuted_free(value: ir.Value, perm: Sequence[int], g: Builder) -> ir.Value:
    if all(size == 1 for size in g.shape(value)):
        return value
    array = g.array(value)
    return g.constant(array.reshape((1,) * (len(perm) - array.ndim) + array.shape).transpose(perm))


def _rebuilt(
    node: ir.Node, operands: dict[ir.Value, ir.Value], perm: Sequence[int], g: Builder
) -> ir.Value:
    """`node` on operands that are permuted by `perm`."""
    inputs = (None if value is None else operands.get(value, value) for value in node.inputs)
    if node.op_type in _ALONG_AXIS:
        return g.like(
            node, *inputs, axis=perm.index(from_front(g.attribute(node, "axis"), len(perm)))
        )
    return g.like(node, *inputs)


@exact(op.Transpose(any_op(_ELEMENTWISE, _ALONG_AXIS)()), shared=True)
def lift_transpose(node: ir.Node, g: Builder) -> ir.Value | None:
    """Move a Transpose up through elementwise operators when fewer transposes remain."""
    perm, source = permutation(node, g), node.inputs[0]
    assert source is not None
    region, leaves = _region_above(node, len(perm), g)
    if not region:
        return None
    gain = 1
    for leaf in leaves:
        if _is_free(leaf, len(perm), g):
            continue
        if g.rank(leaf) != len(perm):
            return None
        if (producer := g.made_by(leaf, "Transpose")) is None:
            gain -= 1
        else:
            cancels = list(np.argsort(permutation(producer, g))) == perm
            gain += _is_private(leaf, region, node) - (not cancels)
    if gain <= 0 or all(_is_free(leaf, len(perm), g) for leaf in leaves):
        return None
    permuted = {
        leaf: (_permuted_free if _is_free(leaf, len(perm), g) else _transposed)(leaf, perm, g)
        for leaf in leaves
    }
    for member in reversed(region):
        permuted[member.outputs[0]] = _rebuilt(member, permuted, perm, g)
    return permuted[source]


def _is_private(value: ir.Value, region: Sequence[ir.Node], root: ir.Node) -> bool:
    if value.is_graph_output() or walk.consumer_count(value) > _MAX_REGION:
        return False
    return all(use.node is root or use.node in region for use in value.uses())


def _region_above(root: ir.Node, rank: int, g: Builder) -> tuple[list[ir.Node], list[ir.Value]]:
    """The commuting nodes that only `root` depends on, consumers first, and what they read."""
    region: list[ir.Node] = []
    leaves = dict.fromkeys(_data_operands(root))
    while len(region) < _MAX_REGION:
        for value in leaves:
            producer = value.producer()
            if producer is None or producer.graph is not root.graph or not _commutes(producer, g):
                continue
            if g.fact(value).rank == rank and _is_private(value, region, root):
                region.append(producer)
                del leaves[value]
                leaves.update(dict.fromkeys(_data_operands(producer)))
                break
        else:
            break
    return region, list(leaves)


@exact(any_op(BROADCASTING, "Concat")(), shared=True)
def sink_transposes(node: ir.Node, g: Builder) -> ir.Value | None:
    """Transpose the result once, where several operands are transposed alike."""
    operands = dict.fromkeys(_data_operands(node))
    sources = {value: inner for value in operands if (inner := g.made_by(value, "Transpose"))}
    if len(sources) < 2:
        return None
    perm, *others = (permutation(producer, g) for producer in sources.values())
    if any(other != perm for other in others):
        return None
    if not all(v.graph is node.graph and _is_private(v, (), node) for v in sources):
        return None
    if not all(value in sources or _is_free(value, len(perm), g) for value in operands):
        return None
    inverse = [perm.index(axis) for axis in range(len(perm))]
    permuted = {
        value: _data_operands(sources[value])[0]
        if value in sources
        else _permuted_free(value, inverse, g)
        for value in operands
    }
    return g.Transpose(_rebuilt(node, permuted, inverse, g), perm=perm)
