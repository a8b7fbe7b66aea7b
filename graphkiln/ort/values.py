"""Pass tensors of the types that numpy lacks, such as bfloat16 and int4, to and from a session."""

import ctypes
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from graphkiln.ir.tensors import Array
from graphkiln.ort.session import calling_ort


def to_input(array: Array) -> Any:
    """`array` as a session takes it."""
    if array.dtype.isbuiltin != 2:  # Numpy's mark for a type that a library has registered.
        return array
    tensor = ir.Tensor(array)
    data = tensor.tobytes()
    with calling_ort():
        value = ort.OrtValue.ortvalue_from_shape_and_type(list(array.shape), int(tensor.dtype))
        if data:
            ctypes.memmove(value.data_ptr(), data, min(len(data), value.tensor_size_in_bytes()))
    return value


def from_output(value: Any) -> Any:
    """What a session gave, with an array in place of a tensor of ONNX Runtime's own."""
    if not isinstance(value, ort.OrtValue):
        return value
    with calling_ort():
        dtype, size = ir.DataType(value.element_type()), value.tensor_size_in_bytes()
        data = np.frombuffer(ctypes.string_at(value.data_ptr(), size) if size else b"", np.uint8)
    if dtype.bitwidth < 8:
        return ir.PackedTensor(data, dtype, shape=value.shape()).numpy()
    return data.view(dtype.numpy()).reshape(value.shape())
