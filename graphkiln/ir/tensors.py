"""Tensors that live on disk: the model's own weights, and large ones that rules compute."""

import hashlib
import tempfile
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from graphkiln.ir.read import LARGE_BYTES
from graphkiln.ir.wire import Span

Array = npt.NDArray[Any]

_CHUNK_BYTES = 1 << 22


def chunks(span: Span) -> Iterator[bytes]:
    """Read `span` a few megabytes at a time."""
    with span.path.open("rb") as file:
        file.seek(span.offset)
        left = span.length
        while left:
            chunk = file.read(min(left, _CHUNK_BYTES))
            if not chunk:
                raise OSError(f"{span.path.name} became shorter while it was in use")
            left -= len(chunk)
            yield chunk


class MappedTensor(ir.ExternalTensor):
    """A tensor whose bytes are a checked span of a file.

    Unlike its base class it keeps nothing open: each array has its own mapping, which goes with
    it, so neither descriptors nor resident memory grow with the number of tensors touched.
    """

    __slots__ = ("span",)

    def __init__(self, span: Span, dtype: ir.DataType, shape: ir.Shape, name: str = "") -> None:
        super().__init__(span.path, span.offset, span.length, dtype, shape=shape, name=name)
        self.span = span

    def numpy(self) -> Array:
        raw = np.memmap(self.span.path, np.uint8, "r", self.span.offset, (self.span.length,))
        if self.dtype.bitwidth < 8:
            return ir.PackedTensor(np.asarray(raw), self.dtype, shape=self.shape).numpy()
        array: Array = np.asarray(raw).view(self.dtype.numpy()).reshape(self.shape.numpy())
        return array if array.flags.aligned else array.copy()

    def __array__(self, dtype: Any = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def tobytes(self) -> bytes:
        return b"".join(chunks(self.span))


def belongs_on_disk(dtype: ir.DataType, rank: int, nbytes: int) -> bool:
    """Whether a tensor is a weight. Shape inference cannot read lists of sizes from a data file."""
    if dtype == ir.DataType.INT64 and rank <= 1:
        return nbytes >= 64 * LARGE_BYTES
    return dtype != ir.DataType.STRING and nbytes >= LARGE_BYTES


class Scratch:
    """Holds new weights in one growing file under `folder`, which must outlive them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path: Path | None = None

    def tensor(self, array: Array) -> ir.TensorProtocol:
        """Make a tensor of `array`, on disk if it is large."""
        if array.dtype.kind in "OSU":
            texts = [s if isinstance(s, bytes) else str(s).encode() for s in array.flat]
            return ir.StringTensor(texts, shape=ir.Shape(array.shape))
        dtype = ir.DataType.from_numpy(array.dtype)
        if dtype.bitwidth < 8 or not belongs_on_disk(dtype, array.ndim, array.nbytes):
            return ir.Tensor(array.copy(), dtype)
        span = self.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return MappedTensor(span, dtype, ir.Shape(array.shape))

    def write(self, data: bytes | memoryview) -> Span:
        """Append `data`, aligned for any element type."""
        if self._path is None:
            with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as new:
                self._path = Path(new.name).absolute()
        with self._path.open("ab") as file:
            file.write(bytes(-file.tell() % 16))
            span = Span(self._path, file.tell(), len(data))
            file.write(data)
        return span


def outline(tensor: ir.TensorProtocol) -> Hashable:
    """A cheap key that equal tensors share. For one in memory it is the whole content."""
    head: Hashable
    if isinstance(tensor, MappedTensor):
        span = tensor.span
        head = next(chunks(Span(span.path, span.offset, min(span.length, 256))))
    elif tensor.dtype == ir.DataType.STRING:
        head = tuple(tensor.numpy().flat)
    else:
        head = tensor.tobytes()
    return tensor.dtype, tensor.shape.numpy(), head


def identity(tensor: ir.TensorProtocol) -> Hashable:
    """A key that tensors share only if their bits are the same: zero is not minus zero."""
    if not isinstance(tensor, MappedTensor):
        return outline(tensor)
    digest = hashlib.sha256()
    for chunk in chunks(tensor.span):
        digest.update(chunk)
    return tensor.dtype, tensor.shape.numpy(), digest.digest()
