"""Conversions between the wire types and their protobuf messages."""

from typing import Any

from google.protobuf import json_format
from google.protobuf.message import Message

from graphkiln.errors import Code, explaining
from graphkiln.protocol import wire
from graphkiln.protocol.stubs import compiler_pb2 as pb

KEEPALIVE = [
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 30_000),
    ("grpc.http2.ping_timeout_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
]
"""With these options, either end notices within a minute that the other has vanished."""

# The trailing metadata in which a failed call names its `Code`.
CODE_KEY = "graphkiln-code"


def fields_of(message: Message) -> dict[str, Any]:
    """The fields of a flat message, without the optional ones that are unset."""
    fields = message.DESCRIPTOR.fields
    return {
        f.name: getattr(message, f.name)
        for f in fields
        if not f.has_presence or message.HasField(f.name)
    }


def encode_request(request: wire.CompileRequest) -> pb.CompileRequest:
    message = pb.CompileRequest(model=request.model, files=request.files, samples=request.samples)
    message.no_cache, message.label = request.no_cache, request.label
    message.model_path = request.model_path
    message.options.update(request.options)
    return message


def decode_request(message: pb.CompileRequest) -> wire.CompileRequest:
    with explaining(Code.INVALID_OPTIONS, "options", ValueError, json_format.Error):
        options = json_format.MessageToDict(message.options)
    return wire.CompileRequest.parse(
        {
            "model": message.model,
            "model_path": message.model_path,
            "files": dict(message.files),
            "samples": list(message.samples),
            "options": options,
            "no_cache": message.no_cache,
            "label": message.label,
        }
    )


def encode_compilation(compilation: wire.Compilation) -> pb.Compilation:
    fields = compilation.model_dump()
    fields.update(state=compilation.state.name, cache=compilation.cache.name)
    return pb.Compilation(**fields)


def decode_compilation(message: pb.Compilation) -> wire.Compilation:
    fields = json_format.MessageToDict(message, preserving_proto_field_name=True)
    fields |= {name: str(fields.get(name)).lower() for name in ("state", "cache")}
    return wire.Compilation.model_validate(fields | {"files": dict(sorted(message.files.items()))})


def encode_named(named: wire.NamedModel) -> pb.NamedModel:
    return pb.NamedModel(**named.model_dump())


def decode_named(message: pb.NamedModel) -> wire.NamedModel:
    fields = json_format.MessageToDict(message, preserving_proto_field_name=True)
    return wire.NamedModel.model_validate(fields)
