"""The Open Inference Protocol's REST bodies: JSON, which binary tensors may follow."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, ValidationError
from pydantic_core import to_json

from graphkiln.errors import invalid_request
from graphkiln.protocol.wire import malformed
from graphkiln_workers.hosting import tensors
from graphkiln_workers.hosting.json_arrays import LongArrays
from graphkiln_workers.hosting.protocol import JSON_LENGTH, HttpHead
from graphkiln_workers.hosting.tensors import Tensor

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


def decode(body: bytes, json_length: str | None) -> tuple[list[Tensor], InferRequest]:
    if json_length is not None and not (
        json_length.isdecimal() and len(json_length) < 19 and int(json_length) <= len(body)
    ):
        raise invalid_request(f"{JSON_LENGTH} must be a number up to the body's {len(body)} bytes")
    at = len(body) if json_length is None else int(json_length)
    arrays = LongArrays(body[:at])
    try:
        asked = InferRequest.model_validate_json(arrays.rest)
    except ValidationError as error:
        raise malformed(error.errors(include_input=False)) from None
    inputs = []
    for given in asked.inputs:
        name, size = given.name, (given.parameters or {}).get(_SIZE)
        content: Any
        if size is None and given.data is None:
            content = b""
        elif size is None:
            lists = arrays.flat_lists(given.data)
            content = np.concatenate([tensors.from_values(name, given.datatype, v) for v in lists])
        elif type(size) is int and 0 <= size <= len(body) - at:
            content = body[at : (at := at + size)]
        else:
            raise tensors.refuse(
                name, f"has a {_SIZE} beyond the {len(body) - at} bytes that are left"
            )
        given.data = None
        inputs.append(Tensor(name, given.datatype, given.shape, content))
        tensors.check_parameters(given.parameters or ())
    if at != len(body):
        raise invalid_request(f"{len(body) - at} bytes of the body belong to no input")
    tensors.check_parameters(key for each in asked.outputs or () for key in each.parameters or ())
    return inputs, asked


def encode(outputs: list[Tensor], asked: InferRequest, head: HttpHead) -> list[bytes]:
    """The reply's head, and then its body."""
    raws = {
        index: tensors.to_raw(each.datatype, each.content)
        for index, each in enumerate(outputs)
        if asked.wants_binary(each.name)
    }
    about = {"model_name": head.model, "model_version": head.version}
    text = [_unclosed(about | ({"id": asked.id} if asked.id else {})), b',"outputs":[']
    for index, (name, datatype, shape, array) in enumerate(outputs):
        fields = {"name": name, "datatype": datatype, "shape": shape}
        text.append(b"," * bool(index) + _unclosed(fields))
        if index in raws:
            text += [b',"parameters":', to_json({_SIZE: len(raws[index])}), b"}"]
        else:
            text += [b',"data":[', *_elements(array.ravel()), b"]}"]
    text.append(b"]}")
    json_length = str(sum(map(len, text))) if raws else None
    return [head._replace(json_length=json_length).line(), *text, *raws.values()]


def _unclosed(fields: dict[str, Any]) -> bytes:
    return to_json(fields)[:-1]


def _elements(flat: Any) -> Iterator[bytes]:
    """In pieces, so that other requests get their turn."""
    for start in range(0, flat.size, _PIECE_ELEMENTS):
        piece = to_json(flat[start : start + _PIECE_ELEMENTS].tolist(), inf_nan_mode="strings")
        yield b"," * bool(start) + piece[1:-1]
