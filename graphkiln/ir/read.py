"""Parse a model file, leaving its large tensors where they are."""

import json
import mmap
import re
import secrets
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from graphkiln.errors import Code, GraphkilnError, explaining_os, invalid_options, one_line
from graphkiln.ir import foreign, protos, wire

LARGE_BYTES = 1024
"""Tensors of at least this size stay on disk."""

OWN_FILE = f"own-file-{secrets.token_hex(16)}"
"""The location given to data inside the model file. It is random so that no model can claim it."""

TEXT_SUFFIXES = (".onnxtxt", ".onnxtext", ".textproto", ".txtpb", ".pbtxt", ".prototxt")
# How ONNX's own syntax, and protobuf's text and JSON, begin.
_TEXT_STARTS = {
    "onnxtxt": r"<\s*(ir_version|opset_import|producer_name)\s*:",
    "textproto": r"ir_version\s*:",
    "json": r'\{\s*"ir_?[vV]ersion"',
}
LFS_POINTER = b"version https://git-lfs"
_RAW_DATA = 9
# Packed floats and doubles have the same bytes as raw data.
_PACKED_DATA = {4: onnx.TensorProto.FLOAT, 10: onnx.TensorProto.DOUBLE}


def invalid(path: Path, reason: str) -> GraphkilnError:
    """The error for a model file that cannot be used."""
    return GraphkilnError(Code.INVALID_MODEL, f"{path.name}: {reason}")


def sole_input(path: Path, option: str) -> str:
    """The input that a shape without a name is for. Raises unless the model has just one."""
    graph = read_proto(path).graph
    stored = {tensor.name for tensor in graph.initializer}
    if len(names := [value.name for value in graph.input if value.name not in stored]) != 1:
        listed = f"the inputs are {', '.join(map(repr, names)) or 'none'}"
        raise invalid_options(f"{option}: a shape needs a name; {listed}")
    return str(names[0])


def read_proto(path: Path) -> onnx.ModelProto:
    """Read `path`. Large tensors inside it come back as external data located at `OWN_FILE`."""
    with explaining_os(Code.INVALID_MODEL, f"cannot read {str(path)!r}"), path.open("rb") as file:
        head = file.read(64)
        if not head:
            raise invalid(path, "the file is empty")
        if head.startswith(LFS_POINTER):
            raise invalid(path, "this is a Git LFS pointer, not the model; run `git lfs pull`")
        if syntax := text_syntax(path):
            return _parse_text(path, syntax)
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as buffer:
            try:
                return _parse_binary(path, buffer)
            except GraphkilnError:
                if hint := foreign.explain(path):
                    raise invalid(path, hint) from None
                raise


def text_syntax(path: Path) -> str | None:
    """Which text a model is written in, if any. Its content decides, as a service has no name."""
    with path.open("rb") as file:
        head = file.read(1 << 14)
    text = head.decode(json.detect_encoding(head), "replace")
    for syntax, start in _TEXT_STARTS.items():
        if re.match(rf"(\s|#.*\n)*{start}", text):
            return syntax
    return "onnxtxt" if path.suffix in TEXT_SUFFIXES[:2] else None


def _parse_text(path: Path, syntax: str) -> onnx.ModelProto:
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
        if syntax == "onnxtxt":
            return onnx.parser.parse_model(text)
        return onnx.load_model_from_string(text, syntax)
    except Exception as error:  # Each parser has its own.
        if error.args and isinstance(error.args[0], bytes):
            error = ValueError(error.args[0].decode(errors="replace"))
        raise invalid(path, f"not valid ONNX text: {one_line(error)}") from None


def _parse_binary(path: Path, buffer: mmap.mmap) -> onnx.ModelProto:
    def without_data(start: int, end: int) -> list[wire.Piece]:
        data = [
            field
            for field in wire.fields(buffer, start, end)
            if field.number == _RAW_DATA or field.number in _PACKED_DATA
        ]
        if len(data) == 1 and data[0].end - data[0].body >= LARGE_BYTES:
            (field,) = data
            rest = buffer[start : field.start] + buffer[field.end : end]
            tensor = onnx.TensorProto.FromString(rest)
            is_raw = field.number == _RAW_DATA or _PACKED_DATA[field.number] == tensor.data_type
            if is_raw and not protos.is_external(tensor):
                span = wire.Span(Path(OWN_FILE), field.body, field.end - field.body)
                protos.point_at(tensor, span)
                return [tensor.SerializeToString()]
        return [buffer[start:end]]

    try:
        pieces = wire.replace_tensors(buffer, lambda a, b: b - a >= LARGE_BYTES, without_data)
        model = onnx.ModelProto.FromString(b"".join(p for p in pieces if isinstance(p, bytes)))
    except (wire.FramingError, DecodeError) as error:
        # Every writer starts with the IR version, which tells a damaged model from a foreign file.
        if buffer[0] != 0x08:
            raise invalid(path, "not an ONNX model") from None
        fault = "truncated" if isinstance(error, wire.TruncatedError) else "damaged"
        other = ", or it nests subgraphs deeper than the 32 levels that protobuf reads"
        reason = f"the file is {fault}: {one_line(error)}{other * (fault == 'damaged')}"
        raise invalid(path, reason) from None
    if not model.ir_version:
        raise invalid(path, "not an ONNX model: it has no IR version")
    if not model.HasField("graph"):
        raise invalid(path, "the file is truncated or not an ONNX model: it has no graph")
    return model
