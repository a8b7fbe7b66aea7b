"""How the nodes that call our own kernels are stored in a session graph."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # Stepping through a session needs onnx alone.
    import onnx_ir as ir

DOMAIN = "graphkiln.native"
"""As in `backend/native/c/operators.c`."""

SIZE_LISTS = "size_lists"
"""The attribute that lists the inputs whose elements decide the shapes of the outputs."""

MULTIPLICATIONS = "multiplications"
"""The attribute that estimates its matmuls' multiplications for each output element."""

IS_ELEMENTWISE = "is_elementwise"
"""The attribute that says: an input of the output's size is read only where that is written."""

HAS_FIXED_SHAPES = "has_fixed_shapes"
"""The attribute that says: its outputs have the same shapes whatever its inputs are."""


def size_lists(node: ir.Node) -> list[ir.Value | None]:
    """Those inputs."""
    return [node.inputs[place] for place in node.attributes.get_ints(SIZE_LISTS, ())]
