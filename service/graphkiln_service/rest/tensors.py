"""The Open Inference Protocol's REST bodies: JSON, which binary tensors may follow."""

import json
import zlib
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from graphkiln.errors import Code, GraphkilnError, explaining, invalid_request
from graphkiln.protocol.stubs import inference_pb2 as pb
from graphkiln.protocol.wire import malformed
from graphkiln_workers.hosting import tensors

JSON_LENGTH = "Inference-Header-Content-Length"
_SIZE = "binary_data_size"
_PIECE_ELEMENTS = 1 << 14


class InferOutput(BaseModel):
    """With the parameter `binary_data`, the output follows the JSON as bytes."""

    name: str
    parameters: dict[str, Any] | None = None


class InferInput(BaseModel):
    """With the parameter `binary_data_size`, that many bytes follow the JSON in place of `data`."""

    name: str
    datatype: str
    shape: list[Annotated[int, Field(ge=0, lt=2**63)]] = Field(max_length=64)
    data: Any = Field(default=None, description="The elements in row-major order, flat or nested.")
    parameters: dict[str, Any] | None = None


class InferRequest(BaseModel):
    """With the parameter `binary_data_output`, outputs are binary unless they say otherwise."""

    id: str | None = None
    inputs: list[InferInput]
    outputs: list[InferOutput] | None = Field(default=None, description="By default all.")
    parameters: dict[str, Any] | None = None

    def wants_binary(self, name: str) -> bool:
        own = next((o.parameters for o in self.outputs or () if o.name == name), None) or {}
        return bool(own.get("binary_data", (self.parameters or {}).get("binary_data_output")))


def decompressed(body: bytes, encoding: str, limit: int) -> bytes:
    """At most one byte over `limit` is made."""
    if encoding in ("", "identity"):
        return body
    if encoding not in ("gzip", "deflate"):
        message = f"the Content-Encoding is {encoding[:50]!r}: use gzip, deflate or none"
        raise GraphkilnError(Code.UNSUPPORTED_MEDIA_TYPE, message)
    with explaining(Code.INVALID_REQUEST, f"the body is not {encoding}", zlib.error):
        return zlib.decompressobj(32 + zlib.MAX_WBITS).decompress(body, limit + 1)


def decode(body: bytes, json_length: str | None) -> tuple[pb.ModelInferRequest, InferRequest]:
    if json_length is not None and not (
        json_length.isdecimal() and len(json_length) < 19 and int(json_length) <= len(body)
    ):
        raise invalid_request(f"{JSON_LENGTH} must be a number up to the body's {len(body)} bytes")
    at = len(body) if json_length is None else int(json_length)
    try:
        asked = InferRequest.model_validate_json(body[:at])
    except ValidationError as error:
        raise malformed(error.errors(include_input=False)) from None
    request = pb.ModelInferRequest(id=asked.id or "")
    for given in asked.inputs:
        name, size = given.name, (given.parameters or {}).get(_SIZE)
        tensor = request.inputs.add(name=name, datatype=given.datatype, shape=given.shape)
        for parameter in given.parameters or ():  # The session only looks for some, to refuse them.
            tensor.parameters.get_or_create(parameter)
        if size is None:
            request.raw_input_contents.append(_raw(given))
        elif type(size) is int and 0 <= size <= len(body) - at:
            request.raw_input_contents.append(body[at : (at := at + size)])
        else:
            raise tensors.refuse(
                name, f"has a {_SIZE} beyond the {len(body) - at} bytes that are left"
            )
    if at != len(body):
        raise invalid_request(f"{len(body) - at} bytes of the body belong to no input")
    for wanted in asked.outputs or ():
        output = request.outputs.add(name=wanted.name)
        for parameter in wanted.parameters or ():
            output.parameters.get_or_create(parameter)
    return request, asked


def json_pieces(response: pb.ModelInferResponse, asked: InferRequest) -> Iterator[bytes]:
    """In pieces, so that other requests get their turn. NaN is spelled as JavaScript does."""

    def unclosed(fields: dict[str, Any]) -> bytes:
        return json.dumps(fields, separators=(",", ":")).encode()[:-1]

    head = {"model_name": response.model_name, "model_version": response.model_version}
    yield unclosed(head | ({"id": asked.id} if asked.id else {})) + b',"outputs":['
    pairs = zip(response.outputs, response.raw_output_contents, strict=True)
    for index, (tensor, raw) in enumerate(pairs):
        name, datatype, shape = tensor.name, tensor.datatype, list(tensor.shape)
        fields = {"name": name, "datatype": datatype, "shape": shape}
        if asked.wants_binary(name):
            yield b"," * bool(index) + unclosed({**fields, "parameters": {_SIZE: len(raw)}}) + b"}"
            continue
        yield b"," * bool(index) + unclosed(fields) + b',"data":['
        flat = tensors.from_raw(name, datatype, shape, raw).ravel()
        for start in range(0, flat.size, _PIECE_ELEMENTS):
            piece = json.dumps(
                flat[start : start + _PIECE_ELEMENTS].tolist(), separators=(",", ":")
            )
            yield b"," * bool(start) + piece[1:-1].encode()
        yield b"]}"
    yield b"]}"


def binary_outputs(response: pb.ModelInferResponse, asked: InferRequest) -> list[bytes]:
    pairs = zip(response.outputs, response.raw_output_contents, strict=True)
    return [raw for tensor, raw in pairs if asked.wants_binary(tensor.name)]


def _raw(given: InferInput) -> bytes:
    if given.data is None:
        return b""
    array = tensors.from_values(given.name, given.datatype, given.shape, list(_flat(given.data)))
    return tensors.to_raw(given.datatype, array)


def _flat(data: Any) -> Iterator[Any]:
    if not isinstance(data, list):
        yield data
    elif data and isinstance(data[0], list):
        for each in data:
            yield from _flat(each)
    else:
        yield from data
