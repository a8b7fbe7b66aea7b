"""Resize, and the other movements that graphkiln takes only among images."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from graphkiln.backend.native.builder import Builder, DeclinedError
from graphkiln.backend.native.index import ZERO, Index, Indices, Type
from graphkiln.backend.native.loops import Literal, Operand
from graphkiln.backend.native.movement import At, Result, axis_of, fixed, movement
from graphkiln.backend.native.printer import float_text
from graphkiln.backend.native.tensors import Tensors
from graphkiln.backend.native.vectors import Vector

RESIZES = frozenset({"Resize", "Upsample"})
RESAMPLINGS = RESIZES | {"DepthToSpace"}

_COORDINATES = "asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"
_ROUNDINGS = "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"
"""Both as in `c/resampling.h`."""
_REPEATING = {
    ("asymmetric", "floor"),
    *itertools.product(("half_pixel", "pytorch_half_pixel"), _ROUNDINGS[2:]),
}
"""With these and a whole scale, each element is repeated."""


def is_interpolated(node: ir.Node) -> bool:
    """Whether a Resize computes its elements, and does not just pick them."""
    return node.op_type in RESIZES and node.attributes.get_string("mode", "nearest") != "nearest"


@dataclass(frozen=True)
class _Axis:
    builder: Builder
    size: Index
    results: Index
    scale: float
    """0 if it follows from the sizes."""
    coordinates: str

    def _let(self, operation: str, at: Index, type: Type | None, *more: Operand) -> Operand:
        builder = self.builder
        place = builder.in_lanes(at) if at.is_varying else at
        type = type or (Type.I64 if at.is_varying else Type.INDEX)
        kind, scale = Index.of(_COORDINATES.index(self.coordinates)), float_text(self.scale)
        mapping = builder.let(
            "mapping_of", "Mapping", kind, self.size, self.results, Literal(scale, "float")
        )
        return builder.let(operation, type, place, mapping, *more)

    def nearest(self, at: Index, rounding: str) -> Index:
        times, rest = self.results.split(self.size)
        is_whole = rest == ZERO and times.constant and self.scale in (0, times.constant)
        if is_whole and (self.coordinates, rounding) in _REPEATING:
            return self.builder.divide(at, times)
        return _as_index(self._let("nearest_place", at, None, Index.of(_ROUNDINGS.index(rounding))))

    def neighbours(self, at: Index) -> list[tuple[Index, Vector]]:
        sides = ZERO, Index.of(1)
        weights = (self._let("neighbour_weight", at, Type.F32, side) for side in sides)
        places = (_as_index(self._let("neighbour_place", at, None, side)) for side in sides)
        return [(p, Vector(self.builder, w)) for p, w in zip(places, weights, strict=True)]  # type: ignore[arg-type]


def _as_index(operand: Operand) -> Index:
    assert not isinstance(operand, Literal)
    return Index.of(operand)


def _resized(node: ir.Node, tensors: Tensors, source: Indices) -> tuple[list[Index], list[float]]:
    """The shape of the result, and each axis's scale."""
    axes = [axis_of(a, len(source)) for a in fixed(node, tensors, "axes") or range(len(source))]
    shape, scales = list(source), [1.0] * len(source)
    factors = fixed(node, tensors, "scales")
    sizes = [] if factors else tensors.integers(node, "sizes") or []
    if len(factors or sizes) != len(set(axes)):
        raise DeclinedError("its scales or sizes do not fit its input")
    for axis, size in zip(axes, sizes, strict=False):
        shape[axis], scales[axis] = size, 0
    for axis, factor in zip(axes, factors or (), strict=False):
        # ONNX Runtime copies its input if another scale happens to leave the size as it is.
        if not (0 < factor < 1 or (float(factor).is_integer() and 0 < factor < 2**12)):
            raise DeclinedError("it enlarges by a fraction")
        scales[axis] = factor
        if factor < 1:
            literal = Literal(float_text(factor), "float")
            shape[axis] = tensors.builder.index("scaled_size", source[axis], literal)
        else:
            shape[axis] = source[axis] * int(factor)
    return shape, scales


@movement(*RESIZES)
def _resize(node: ir.Node, tensors: Tensors, at: At, error: str) -> list[Result]:
    builder, source = tensors.builder, tensors.shape(node.inputs[0])
    is_old = tensors.facts.opset.version < 11
    coordinates = fixed(node, tensors, "coordinate_transformation_mode") or "asymmetric"
    rounding = "floor" if is_old else fixed(node, tensors, "nearest_mode")
    shape, scales = _resized(node, tensors, source)
    if (
        fixed(node, tensors, "mode") not in ("nearest", "linear")
        or coordinates not in _COORDINATES
        or rounding not in _ROUNDINGS
        or fixed(node, tensors, "antialias")
        or fixed(node, tensors, "keep_aspect_ratio_policy") not in (None, "stretch")
        or (is_old and min(scales) < 1)
        or tensors.type(node.outputs[0]) != Type.F32
    ):
        raise DeclinedError("it resizes in a way that graphkiln has no kernel for")
    tensors.set_shape(node.outputs[0], shape, error)
    axes = {}
    for axis, (size, count) in enumerate(zip(source, tensors.shape(node.outputs[0]), strict=True)):
        if size != count:
            axes[axis] = _Axis(builder, size, count, scales[axis], coordinates)
            builder.check(builder.index("can_resize", size, count), error)
    if is_interpolated(node) and (len(axes) > 2 or min(axes, default=2) < 2):
        raise DeclinedError("it may interpolate between images or channels")

    def nearest(index: Indices) -> Vector:
        places = (axes[n].nearest(i, rounding) if n in axes else i for n, i in enumerate(index))
        return at(node.inputs[0], tuple(places))

    def linear(index: Indices) -> Vector:
        def corner(sides: Sequence[tuple[Index, Vector]]) -> Vector:
            moved = dict(zip(axes, (place for place, _ in sides), strict=True))
            x = at(node.inputs[0], tuple(moved.get(n, i) for n, i in enumerate(index)))
            weights = [weight for _, weight in sides]
            return (
                x if not weights else x * (weights[0] * weights[1] if weights[1:] else weights[0])
            )

        sides = (each.neighbours(index[axis]) for axis, each in axes.items())
        first, *others = map(corner, itertools.product(*sides))
        return sum(others, first)

    return [(tensors.shape(node.outputs[0]), linear if is_interpolated(node) else nearest)]


@movement("DepthToSpace")
def _depth_to_space(node: ir.Node, tensors: Tensors, at: At, error: str) -> list[Result]:
    builder, source = tensors.builder, tensors.shape(node.inputs[0])
    block, is_by_channel = fixed(node, tensors, "blocksize"), fixed(node, tensors, "mode") == "CRD"
    if len(source) != 4 or not 0 < block < 2**12 or (source[1].constant or 1) % block**2:
        raise DeclinedError("its blocks are not known to fit its channels")
    channels = builder.divide(source[1], Index.of(block**2))

    def element(index: Indices) -> Vector:
        y, x = (builder.divide(place, Index.of(block)) for place in index[2:])
        phase = (index[2] - y * block) * block + index[3] - x * block
        channel = index[1] * block**2 + phase if is_by_channel else phase * channels + index[1]
        return at(node.inputs[0], (index[0], channel, y, x))

    return [((source[0], channels, source[2] * block, source[3] * block), element)]
