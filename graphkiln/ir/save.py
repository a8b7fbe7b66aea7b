"""Write a loaded model, streaming its weights from where they lie."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from graphkiln.ir import annotations, maps, protos, sparse, wire
from graphkiln.ir.tensors import chunks

# Protobuf cannot parse a message of 2 GiB.
_MAX_INLINE_BYTES = 2**31 - 2**24
_CACHE_LINE = 64
_RAW_DATA = 9
# `data_location: EXTERNAL`, as it is serialised.
_EXTERNAL_MARK = b"\x70\x01"


def data_path(model: Path) -> Path:
    """Where the weights of `model` go when they are external."""
    return model.with_name(model.name + ".data")


def save(model: ir.Model, path: Path, *, external: bool = False) -> None:
    """Write `model` to `path`, with its weights beside it if asked or if one file cannot hold them.

    The model is not changed, and equal models give equal bytes.
    """
    save_proto(to_proto(model), path, external=external)


def save_proto(proto: onnx.ModelProto, path: Path, *, external: bool = False) -> None:
    """Write, and use up, a model whose large tensors are as `to_proto` leaves them."""
    weights = [tensor for tensor in protos.tensors(proto) if protos.is_external(tensor)]
    total = proto.ByteSize() + sum(protos.span_of(tensor).length for tensor in weights)
    if weights and (external or total > _MAX_INLINE_BYTES):
        _write_data_file(weights, data_path(path))
        path.write_bytes(proto.SerializeToString())
    else:
        _write_inline(proto.SerializeToString(), path)


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """Serialise `model`. Its large tensors are external data at absolute paths."""
    proto = ir.serde.serialize_model(model)
    for function, body in zip(model.functions.values(), proto.functions, strict=True):
        for index, value in enumerate(function.graph.initializers.values()):
            assert value.const_value is not None
            tensor = ir.serde.serialize_tensor(value.const_value)
            tensor.ClearField("name")
            node = onnx.helper.make_node("Constant", [], [value.name or ""], value=tensor)
            body.node.insert(index, node)
    if model.ir_version < 4:
        _list_initializers_as_inputs(proto)
    proto.graph.name = proto.graph.name or "main"
    sparse.restore(proto)
    maps.restore(proto)
    annotations.drop_dangling(proto)
    return proto


def to_text(model: ir.Model) -> str:
    """The model in ONNX's text syntax. Large tensors show their type and shape, not their data."""
    proto = to_proto(model)
    for tensor in filter(protos.is_external, protos.tensors(proto)):
        del tensor.external_data[:]
        tensor.external_data.add(key="location", value="omitted")
    return onnx.printer.to_text(proto) + "\n"


def point_at_data_file(path: Path, location: str) -> None:
    """Make the saved model at `path` look for its one data file under the name `location`."""
    with protos.editing(path) as proto:
        for tensor in filter(protos.is_external, protos.tensors(proto)):
            span = protos.span_of(tensor)
            protos.point_at(tensor, wire.Span(Path(location), span.offset, span.length))


def align_data_file(path: Path) -> None:
    """Have each weight of the saved model at `path` start on a cache line, and be stored once."""
    model, data = protos.read_graph(path), data_path(path)
    weights = list(filter(protos.is_external, protos.tensors(model)))
    spans = [replace(protos.span_of(tensor), path=data) for tensor in weights]
    firsts = _first_equals(spans)
    if any(span.offset % _CACHE_LINE or span != firsts[span] for span in spans):
        unaligned, places = data.rename(data.with_suffix(".unaligned")), dict[wire.Span, int]()
        with data.open("wb") as file:
            for tensor, span in zip(weights, spans, strict=True):
                if (first := firsts[span]) not in places:
                    places[first] = append_weight(file, replace(first, path=unaligned))
                protos.point_at(tensor, wire.Span(Path(data.name), places[first], span.length))
        path.write_bytes(model.SerializeToString())
        unaligned.unlink()


def _first_equals(spans: Sequence[wire.Span]) -> dict[wire.Span, wire.Span]:
    """For each span, the first with its bytes. Only those that start alike are read whole."""
    alike = defaultdict[tuple[int, bytes], list[wire.Span]](list)
    for span in spans:
        start = b"".join(chunks(replace(span, length=min(span.length, _CACHE_LINE))))
        alike[span.length, start].append(span)
    firsts = {}
    for group in alike.values():
        seen: dict[bytes, wire.Span] = {}
        for span in group:
            firsts[span] = seen.setdefault(digest_of_span(span) if group[1:] else b"", span)
    return firsts


def digest_of_span(span: wire.Span) -> bytes:
    """Of its bytes."""
    digest = hashlib.sha256()
    for chunk in chunks(span):
        digest.update(chunk)
    return digest.digest()


def _list_initializers_as_inputs(proto: onnx.ModelProto) -> None:
    """IR version 3 asks for that. Subgraphs cannot gain inputs, so theirs move to the top."""
    main, *inner = protos.bodies(proto)
    assert isinstance(main, onnx.GraphProto)
    for body in inner:
        if isinstance(body, onnx.GraphProto):
            main.initializer.extend(body.initializer)
            del body.initializer[:]
    for tensor in main.initializer:
        listed = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        main.input.append(listed)


def append_weight(file: BinaryIO, span: wire.Span) -> int:
    """Add a tensor to a data file, and return its offset there."""
    # Runtimes map large tensors, which must then start on a page.
    alignment = 65536 if span.length >= 1 << 20 else _CACHE_LINE
    file.write(bytes(-file.tell() % alignment))
    offset = file.tell()
    file.writelines(chunks(span))
    return offset


def _write_data_file(weights: list[onnx.TensorProto], path: Path) -> None:
    with path.open("wb") as file:
        for tensor in weights:
            span = protos.span_of(tensor)
            protos.point_at(
                tensor, wire.Span(Path(path.name), append_weight(file, span), span.length)
            )


def _write_inline(slim: bytes, path: Path) -> None:
    def with_data(start: int, end: int) -> list[wire.Piece]:
        tensor = onnx.TensorProto.FromString(slim[start:end])
        if not protos.is_external(tensor):
            return [slim[start:end]]
        span = protos.span_of(tensor)
        protos.drop_reference(tensor)
        return [tensor.SerializeToString(), wire.prefix(_RAW_DATA, span.length), span]

    pieces = wire.replace_tensors(
        slim, lambda a, b: slim.find(_EXTERNAL_MARK, a, b) >= 0, with_data
    )
    with path.open("wb") as file:
        for piece in pieces:
            file.writelines([piece] if isinstance(piece, bytes) else chunks(piece))
