"""Open a model file as an onnx-ir model in the one form that passes work on.

In that form nodes are sorted, names are unique, constants are initializers (also in functions and
under IR version 3, where `save` spells them differently), and large tensors are `MappedTensor`s.
"""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from graphkiln.errors import one_line
from graphkiln.ir import annotations, external, maps, names, omitted, protos, sparse, walk
from graphkiln.ir.inline import inline
from graphkiln.ir.operators import Opset, is_random
from graphkiln.ir.read import OWN_FILE, invalid, read_proto
from graphkiln.ir.save import to_proto
from graphkiln.ir.tensors import MappedTensor, Scratch, belongs_on_disk, chunks
from graphkiln.ir.validate import GraphError, validate
from graphkiln.ir.wire import Span

_TYPED_DATA = ("float_data", "int32_data", "int64_data", "double_data", "uint64_data")
_CONSTANT_SPELLINGS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
    "value_string": object,
    "value_strings": object,
}


@dataclass(frozen=True)
class Loaded:
    """A model, and what its passes and its writer need to know about where it came from."""

    model: ir.Model
    path: Path
    data_files: tuple[Path, ...]
    scratch: Scratch
    is_trainable: bool = False
    """Whether the file has `training_info`, which `model` does not hold."""

    @property
    def size(self) -> int:
        """The bytes of the model file and its external data."""
        return sum(file.stat().st_size for file in (self.path, *self.data_files))


def load(path: Path, work: Path, *, as_written: bool = False) -> Loaded:
    """Read and check the model at `path`. The folder `work` must outlive the result.

    `as_written` keeps Constant nodes and declared shapes, which is no form for passes.
    """
    proto = read_proto(path)
    files = external.locate(proto, path)
    external.check_checksums(proto, path, files)
    scratch, is_trainable = Scratch(work), any(each.ByteSize() for each in proto.training_info)
    del proto.training_info[:]
    try:
        if not proto.opset_import:
            raise GraphError("the model imports no opset; the file may be truncated")
        _place_tensors(proto, files | {OWN_FILE: path.resolve()}, scratch)
        model = from_proto(proto, scratch, as_written=as_written)
        if not as_written and omitted.is_bias_left_to_calls(proto):
            inline(model)
            model = from_proto(to_proto(model), scratch)
    except GraphError as error:
        raise invalid(path, str(error)) from None
    return Loaded(model, path, tuple(dict.fromkeys(files.values())), scratch, is_trainable)


def from_proto(proto: onnx.ModelProto, scratch: Scratch, *, as_written: bool = False) -> ir.Model:
    """Convert a model whose external tensors are already checked and at absolute paths."""
    _tidy(proto)
    if not as_written:
        omitted.drop_unnamed_biases(proto)
    model = _deserialize(proto)
    validate(model)
    for root in walk.roots(model):
        _normalise(root, model, scratch, as_written)
    return model


def _place_tensors(proto: onnx.ModelProto, files: dict[str, Path], scratch: Scratch) -> None:
    """Check each tensor's size; leave small ones inline and large ones at an absolute path."""
    sizes = {location: file.stat().st_size for location, file in files.items()}
    for tensor in protos.tensors(proto):
        dtype, nbytes = _declared_size(tensor)
        on_disk = belongs_on_disk(dtype, len(tensor.dims), nbytes)
        if protos.is_external(tensor):
            span = _checked_span(tensor, nbytes, files, sizes)
            if on_disk:
                protos.point_at(tensor, span)
            else:
                protos.drop_reference(tensor)
                tensor.raw_data = b"".join(chunks(span))
        elif dtype == ir.DataType.STRING:
            if len(tensor.string_data) != math.prod(tensor.dims):
                raise GraphError(f"the strings of tensor {tensor.name!r} do not fill its shape")
        else:
            data = _inline_data(tensor, nbytes)
            if on_disk:
                for field in (*_TYPED_DATA, "raw_data"):
                    tensor.ClearField(field)
                protos.point_at(tensor, scratch.write(data))


def _declared_size(tensor: onnx.TensorProto) -> tuple[ir.DataType, int]:
    try:
        dtype = ir.DataType(tensor.data_type)
        bits = 0 if dtype == ir.DataType.STRING else dtype.bitwidth
    except (ValueError, TypeError):
        raise GraphError(f"tensor {tensor.name!r} has an unknown element type") from None
    if any(size < 0 for size in tensor.dims):
        raise GraphError(f"tensor {tensor.name!r} has a negative dimension")
    return dtype, (math.prod(tensor.dims) * bits + 7) // 8


def _inline_data(tensor: onnx.TensorProto, nbytes: int) -> bytes:
    try:
        data = tensor.raw_data or ir.serde.TensorProtoTensor(tensor).tobytes()
    except (ValueError, AssertionError):
        data = b""
    if len(data) != nbytes:
        raise GraphError(f"the data of tensor {tensor.name!r} does not fit its type and shape")
    return data


def _checked_span(
    tensor: onnx.TensorProto, nbytes: int, files: dict[str, Path], sizes: dict[str, int]
) -> Span:
    entries = protos.external_entries(tensor)
    location = entries["location"]
    try:
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", 0)) or nbytes
    except ValueError:
        offset = length = -1
    if offset < 0 or length != nbytes or tensor.data_type == onnx.TensorProto.STRING:
        raise GraphError(f"the data of tensor {tensor.name!r} does not fit its type and shape")
    if offset + length > sizes[location]:
        raise GraphError(
            f"the external data file {location!r} is truncated: tensor {tensor.name!r} ends at "
            f"byte {offset + length:,}, but the file has {sizes[location]:,}"
        )
    return Span(files[location], offset, length)


def _tidy(proto: onnx.ModelProto) -> None:
    """Respell what onnx-ir would misread."""
    for imports in (proto.opset_import, *(f.opset_import for f in proto.functions)):
        for entry in imports:
            if entry.domain == "ai.onnx":
                entry.domain = ""
    for body in protos.bodies(proto):
        if isinstance(body, onnx.GraphProto) and body is not proto.graph:
            # A subgraph may return an outer value as it is.
            local = {name for node in body.node for name in node.output}
            local.update(value.name for value in body.input)
            local.update(tensor.name for tensor in body.initializer)
            local.update(tensor.values.name for tensor in body.sparse_initializer)
            for index, output in enumerate(body.output):
                if output.name not in local:
                    inner = f"{output.name}/returned_{index}"
                    body.node.add(op_type="Identity", input=[output.name], output=[inner])
                    output.name = inner
    sparse.hide(proto)
    maps.hide(proto)


def _deserialize(proto: onnx.ModelProto) -> ir.Model:
    try:
        return ir.serde.deserialize_model(proto)
    except Exception as error:  # Its errors have no common type, and wrap the one that matters.
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        if twice := re.match(r"Output ('.*?') is redeclared", str(cause)):
            raise GraphError(f"tensor {twice[1]} is produced twice") from None
        raise GraphError(f"the graph is malformed: {one_line(cause)}") from None


def _mapped(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor
    span = Span(Path(tensor.location), tensor.offset or 0, tensor.length or 0)
    return MappedTensor(span, tensor.dtype, tensor.shape, tensor.name or "")


def _normalise(root: ir.Graph, model: ir.Model, scratch: Scratch, as_written: bool) -> None:
    names.make_unique(root)
    opset = Opset({**model.opset_imports, **root.opset_imports})
    _settle_last_outputs(root, model, opset)
    for graph in walk.graphs(root):
        if model.ir_version < 4:  # Every initializer is listed as an input, but none is one.
            for value in [value for value in graph.inputs if value.is_initializer()]:
                graph.inputs.remove(value)
        for value in graph.initializers.values():
            assert value.const_value is not None
            value.const_value = _mapped(value.const_value)
            if not value.is_graph_input() and not value.is_graph_output():
                value.type = value.shape = None
        for node in list(graph):
            _normalise_node(node, graph, opset, scratch, as_written)


def _settle_last_outputs(root: ir.Graph, model: ir.Model, opset: Opset) -> None:
    """onnx-ir does not write omitted outputs at the end. Where their number counts, name them."""
    nodes = [
        node for node in walk.nodes(root) if len(node.outputs) > 1 and not node.outputs[-1].name
    ]
    if not nodes:
        return
    spare = names.Names(root)
    for node in nodes:
        count = max((i for i, value in enumerate(node.outputs, 1) if value.name), default=1)
        signature = opset.signature(node)
        is_short = signature is not None and count < signature.schema.min_output
        if is_short or node.op_type == "Split" or node.op_identifier() in model.functions:
            node.outputs[-1].name = spare.fresh("unused")
        else:
            node.resize_outputs(count)


def _normalise_node(
    node: ir.Node, graph: ir.Graph, opset: Opset, scratch: Scratch, as_written: bool
) -> None:
    for name, attribute in list(node.attributes.items()):
        if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
            node.attributes[name] = ir.AttrTensor(name, _mapped(attribute.value))
    if opset.signature(node) is None:
        return
    for value in node.outputs:
        if not value.is_graph_output() and not as_written:
            annotations.forget_shape(value)  # Declared ones go stale; only inferred ones are used.
    if not node.name and is_random(node) and not as_written:
        node.name = f"draw/{node.outputs[0].name}"  # Verification pairs random nodes by name.
    if node.op_type == "Constant" and opset.is_plain(node) and len(node.attributes) == 1:
        ((name, attribute),) = node.attributes.items()
        (value,) = node.outputs
        tensor = attribute.value
        if name != "value":
            tensor = scratch.tensor(np.array(tensor, _CONSTANT_SPELLINGS[name]))
        if value.is_graph_output() or as_written:
            value.const_value = tensor
        else:
            lifted = ir.Value(name=value.name, const_value=tensor)
            annotations.take_over(lifted, value)
            value.replace_all_uses_with(lifted)
            walk.unlink(node)
            if lifted.name:
                graph.register_initializer(lifted)
