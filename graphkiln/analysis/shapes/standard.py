"""Ask onnx's own inference about one node, for operators without a transfer function here."""

import onnx
import onnx_ir as ir

from graphkiln.analysis.shapes.dims import Dim
from graphkiln.analysis.shapes.fact import MAX_CONTENT, UNKNOWN, Fact
from graphkiln.analysis.shapes.site import Site
from graphkiln.ir.operators import Signature, constant

# onnx takes the first size that it finds for a label, which may be a 1 that is broadcast.
_INEXACT = frozenset({"Einsum"})


def infer(site: Site, signature: Signature, *, sizes: bool) -> list[Fact]:
    """Infer the node's outputs; without `sizes`, only their types and ranks."""
    node = site.node
    given = [(v, f) for v, f in zip(node.inputs, site.inputs, strict=True) if v is not None]
    if not site.facts.opset.is_plain(node) or any(f.dtype is None for _, f in given):
        return []
    if not all(fact.is_tensor for _, fact in given):
        return []
    symbols: dict[Dim, str] = {}
    types, data = {}, {}
    for value, fact in given:
        assert value.name is not None
        assert fact.dtype is not None
        shape = [
            size if isinstance(size, int) else symbols.setdefault(size, f"s{len(symbols)}")
            for size in fact.shape or ()
        ]
        known = None if fact.shape is None else shape
        types[value.name] = onnx.helper.make_tensor_type_proto(fact.dtype, known)
        tensor = constant(value)
        if tensor is not None and tensor.size <= MAX_CONTENT:
            data[value.name] = ir.serde.serialize_tensor(tensor)
    imports = [onnx.helper.make_opsetid(*entry) for entry in site.facts.opset.imports.items()]
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            signature.schema, ir.serde.serialize_node(node), types, data, opset_imports=imports
        )
    except Exception:  # It reports a node that cannot run with errors of many types.
        return []
    named = {name: size for size, name in symbols.items()}
    sizes = sizes and node.op_type not in _INEXACT
    return [
        _read(site, index, inferred.get(value.name or ""), named if sizes else None)
        for index, value in enumerate(node.outputs)
    ]


def _read(
    site: Site, output: int, proto: onnx.TypeProto | None, named: dict[str, Dim] | None
) -> Fact:
    if proto is None or proto.WhichOneof("value") is None:
        return UNKNOWN
    if not proto.HasField("tensor_type"):
        element = proto.sequence_type.elem_type.tensor_type.elem_type
        return Fact(ir.DataType(element) if element else None, is_tensor=False)
    tensor = proto.tensor_type
    dtype = ir.DataType(tensor.elem_type) if tensor.elem_type else None
    # onnx's inference is not exact for the operators of its other domains.
    if not tensor.HasField("shape") or site.node.domain:
        return Fact(dtype)
    shape = list(site.unknown_shape(len(tensor.shape.dim), output))
    for axis, dim in enumerate(tensor.shape.dim if named is not None else ()):
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            shape[axis] = dim.dim_value
        elif named and dim.dim_param in named:
            shape[axis] = named[dim.dim_param]
    return Fact(dtype, tuple(shape))
