"""Conversions between the wire types and their protobuf messages."""

from datetime import UTC
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import Message

from graphkiln.errors import Code, GraphkilnError, one_line
from graphkiln.protocol import wire
from graphkiln.protocol.stubs import compiler_pb2 as pb
from graphkiln.report import Summary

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
    message.options.update(request.options)
    return message


def decode_request(message: pb.CompileRequest) -> wire.CompileRequest:
    try:
        options = json_format.MessageToDict(message.options)
    except (ValueError, json_format.Error) as error:
        raise GraphkilnError(Code.INVALID_OPTIONS, f"options: {one_line(error)}") from None
    return wire.CompileRequest.parse(
        {
            "model": message.model,
            "files": dict(message.files),
            "samples": list(message.samples),
            "options": options,
            "no_cache": message.no_cache,
            "label": message.label,
        }
    )


def encode_compilation(compilation: wire.Compilation) -> pb.Compilation:
    message = pb.Compilation(
        id=compilation.id,
        state=pb.Compilation.State.Value(compilation.state.name),
        cache=pb.Compilation.Cache.Value(compilation.cache.name),
        stage=compilation.stage,
        files=compilation.files,
        model=compilation.model,
        label=compilation.label,
        bytes=compilation.bytes,
    )
    message.created_at.FromDatetime(compilation.created_at)
    if compilation.summary:
        message.summary.update(compilation.summary.model_dump(mode="json"))
    if compilation.error:
        message.error.code = compilation.error.code
        message.error.message = compilation.error.message
    return message


def decode_compilation(message: pb.Compilation) -> wire.Compilation:
    summary, error = None, None
    if message.HasField("summary"):
        summary = Summary.model_validate(json_format.MessageToDict(message.summary))
    if message.HasField("error"):
        error = wire.Failure(code=message.error.code, message=message.error.message)
    return wire.Compilation(
        id=message.id,
        state=wire.State(pb.Compilation.State.Name(message.state).lower()),
        cache=wire.Cache(pb.Compilation.Cache.Name(message.cache).lower()),
        stage=message.stage if message.HasField("stage") else None,
        files=dict(sorted(message.files.items())),
        summary=summary,
        error=error,
        created_at=message.created_at.ToDatetime(UTC),
        model=message.model or None,
        label=message.label,
        bytes=message.bytes if message.HasField("bytes") else None,
    )


def encode_named(named: wire.NamedModel) -> pb.NamedModel:
    message = pb.NamedModel(**named.model_dump(exclude={"summary", "bound_at"}))
    message.summary.update(named.summary.model_dump(mode="json"))
    message.bound_at.FromDatetime(named.bound_at)
    return message


def decode_named(message: pb.NamedModel) -> wire.NamedModel:
    fields = json_format.MessageToDict(message, preserving_proto_field_name=True)
    return wire.NamedModel.model_validate(fields)
