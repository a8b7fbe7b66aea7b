"""Fold explicit zero padding into the window operator that follows it."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.shapes import dims, layout
from graphkiln.analysis.shapes.fact import is_static
from graphkiln.analysis.shapes.site import Undecided
from graphkiln.rewrite import Builder, Change, Var, exact, op, rule

_pad = op.Pad(Var("x"), mode="constant", constant_value=Var("fill")).named("pad")


def _total_pads(
    node: ir.Node, pad: ir.Node, fill: float | None, g: Builder, factors: Sequence[int] = ()
) -> list[int]:
    """The node's own `pads` plus `factors` times those of `pad`, which must be spatial zeros."""
    amounts = layout.pad_amounts(g.site(pad))
    extra = (*(before for before, _ in amounts[2:]), *(after for _, after in amounts[2:]))
    if np.any(fill) or amounts[:2] != [(0, 0), (0, 0)] or not is_static(extra):
        raise Undecided
    if min(extra, default=-1) < 0 or g.attribute(node, "auto_pad") not in ("NOTSET", "VALID"):
        raise Undecided
    is_explicit = g.attribute(node, "auto_pad") == "NOTSET"
    own = (is_explicit and g.attribute(node, "pads")) or [0] * len(extra)
    return [a + f * b for a, f, b in zip(own, factors or [1] * len(extra), extra, strict=True)]


@exact(op.Conv(_pad))
def fuse_pad_conv(
    node: ir.Node, pad: ir.Node, x: ir.Value, fill: float | None, g: Builder
) -> ir.Value:
    """Conv pads with zeros itself."""
    pads = _total_pads(node, pad, fill, g)
    return g.like(node, x, *node.inputs[1:], pads=pads, auto_pad=None)


@exact(op.ConvTranspose(_pad, output_shape=None))
def fuse_pad_conv_transpose(
    node: ir.Node, pad: ir.Node, x: ir.Value, fill: float | None, g: Builder
) -> ir.Value | None:
    """Zeros round the input of a ConvTranspose give back what its own `pads` crop."""
    strides = g.attribute(node, "strides") or [1] * (g.rank(x) - 2)
    pads = _total_pads(node, pad, fill, g, [-stride for stride in strides * 2])
    if min(pads) < 0 or not all(dims.at_least(size, 1) for size in g.shape(x)[2:]):
        return None
    return g.like(node, x, *node.inputs[1:], pads=pads, auto_pad=None)


@rule(op.AveragePool(_pad, kernel_shape=Var("kernel")), changes=Change.ROUNDING)
def fuse_pad_average_pool(
    node: ir.Node, pad: ir.Node, x: ir.Value, fill: float | None, kernel: list[int], g: Builder
) -> ir.Value | None:
    """AveragePool pads with zeros itself, provided that all its padding counts in the average."""
    if any(g.attribute(node, "pads") or ()) and not g.attribute(node, "count_include_pad"):
        return None
    if g.attribute(node, "ceil_mode") or set(g.attribute(node, "dilations") or ()) - {1}:
        return None
    if not all(dims.at_least(size, 1) for size in g.shape(x)[2:]):
        return None  # ONNX Runtime refuses to pool an empty image, padded or not.
    pads = _total_pads(node, pad, fill, g)
    if any(amount >= size for amount, size in zip(pads, kernel * 2, strict=True)):
        return None  # ONNX Runtime refuses a window that is all padding.
    return g.like(node, x, pads=pads, auto_pad=None, count_include_pad=1)
