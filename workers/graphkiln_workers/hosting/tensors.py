"""The Open Inference Protocol's tensors, to and from arrays."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphkiln.errors import GraphkilnError, invalid_request

BYTES = "BYTES"
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_UNSUPPORTED_PARAMETERS = ("classification", "shared_memory_region")


class Tensor(NamedTuple):
    name: str
    datatype: str
    shape: list[int]
    content: Any
    """An array. In a request it may be flat, or still raw bytes or a list of values."""


class Kind(NamedTuple):
    onnx: str
    numpy: str
    field: str | None
    """Of a gRPC tensor's `contents`."""


KINDS = {
    "BOOL": Kind("bool", "?", "bool_contents"),
    "UINT8": Kind("uint8", "<u1", "uint_contents"),
    "UINT16": Kind("uint16", "<u2", "uint_contents"),
    "UINT32": Kind("uint32", "<u4", "uint_contents"),
    "UINT64": Kind("uint64", "<u8", "uint64_contents"),
    "INT8": Kind("int8", "<i1", "int_contents"),
    "INT16": Kind("int16", "<i2", "int_contents"),
    "INT32": Kind("int32", "<i4", "int_contents"),
    "INT64": Kind("int64", "<i8", "int64_contents"),
    "FP16": Kind("float16", "<f2", None),
    "FP32": Kind("float", "<f4", "fp32_contents"),
    "FP64": Kind("double", "<f8", "fp64_contents"),
    BYTES: Kind("string", "O", "bytes_contents"),
}


def datatype_of(declared: str) -> str:
    """The protocol's name for a type of ONNX Runtime's; empty if it has none."""
    declared = declared.removeprefix("optional(").rstrip(")")
    return next((name for name, kind in KINDS.items() if declared == f"tensor({kind.onnx}"), "")


def refuse(name: str, fault: str) -> GraphkilnError:
    return invalid_request(f"input {name[:200]!r} {fault}")


def check_parameters(names: Iterable[str]) -> None:
    """Others are ignored, but a caller who sends one of these counts on its effect."""
    if asked := set(names).intersection(_UNSUPPORTED_PARAMETERS):
        raise invalid_request(f"the parameter {min(asked)!r} is not supported")


def array_of(given: Tensor) -> Any:
    name, datatype, shape, content = given
    if isinstance(content, bytes):
        return _from_raw(name, datatype, shape, content)
    if isinstance(content, list):
        if KINDS[datatype].field:
            return _shaped(name, from_values(name, datatype, content), shape)
        raise refuse(name, f"is {datatype}, which needs raw_input_contents")
    return _shaped(name, content, shape)


def _from_raw(name: str, datatype: str, shape: Sequence[int], raw: bytes) -> Any:
    if datatype == BYTES:
        return _shaped(name, _texts(name, _split(name, raw)), shape)
    dtype = np.dtype(KINDS[datatype].numpy)
    if len(raw) != (size := math.prod(shape) * dtype.itemsize):
        raise refuse(name, f"has {len(raw):,} bytes; {datatype} {list(shape)} takes {size:,}")
    flat = np.frombuffer(raw, np.uint8) != 0 if datatype == "BOOL" else np.frombuffer(raw, dtype)
    return _shaped(name, flat, shape)


def from_values(name: str, datatype: str, values: list[Any]) -> Any:
    """From a flat list. No value is rounded to an integer, or wrapped, to make it fit."""
    if datatype not in KINDS:
        raise refuse(name, f"has the datatype {datatype[:20]!r}; those are {', '.join(KINDS)}")
    dtype = np.dtype(KINDS[datatype].numpy)
    allowed = {"O": (str, bytes), "b": (bool, int), "f": (float, int)}.get(dtype.kind, (int, bool))
    wrong = set(map(type, values)).difference(allowed)
    if str in wrong and dtype.kind == "f":
        values = [_NOT_FINITE.get(each, each) if type(each) is str else each for each in values]
        wrong = set(map(type, values)).difference(allowed)
    if wrong:
        value = next(value for value in values if type(value) in wrong)
        raise refuse(name, f"holds {repr(value)[:50]}, which is no {datatype}")
    try:
        with np.errstate(over="raise"):
            return _texts(name, values) if datatype == BYTES else np.array(values, dtype)
    except (OverflowError, FloatingPointError):
        raise refuse(name, f"holds a number that is out of the range of {datatype}") from None


def to_raw(datatype: str, array: Any) -> bytes:
    if datatype == BYTES:
        texts = (text.encode() for text in array.flat)
        return b"".join(len(text).to_bytes(4, "little") + text for text in texts)
    return np.asarray(array, KINDS[datatype].numpy).tobytes()


def _shaped(name: str, flat: Any, shape: Sequence[int]) -> Any:
    if flat.size != (count := math.prod(shape)):
        raise refuse(name, f"has {flat.size:,} elements; the shape {list(shape)} takes {count:,}")
    try:
        if min(shape, default=0) >= 0:
            return flat.reshape(list(shape))
    except ValueError:
        pass
    raise refuse(name, f"has the shape {list(shape)}, which no tensor can have")


def _split(name: str, raw: bytes) -> list[bytes]:
    texts, at = [], 0
    while at < len(raw):
        start = at + 4
        at = start + int.from_bytes(raw[at:start], "little")
        if at > len(raw):
            raise refuse(name, "is cut short: each element is a length of 4 bytes, then its bytes")
        texts.append(raw[start:at])
    return texts


def _texts(name: str, values: list[Any]) -> Any:
    try:
        return np.array([v.decode() if isinstance(v, bytes) else v for v in values], object)
    except UnicodeError:
        raise refuse(name, "holds bytes that are not UTF-8, which ONNX's strings are") from None
