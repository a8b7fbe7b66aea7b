"""The nodes that a region can hold besides kernels, as steps of `c/region_steps.c`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from graphkiln.analysis.shapes.fact import MAX_CONTENT
from graphkiln.ir import native
from graphkiln.ir.operators import COMPARISONS

MAX_RANK = 8
"""As in `c/region.h`."""

_T = onnx.TensorProto
_INTEGERS = frozenset({_T.BOOL, _T.INT32, _T.INT64})
_TYPES = _INTEGERS | {_T.FLOAT, _T.DOUBLE, _T.FLOAT16, _T.BFLOAT16, _T.INT8, _T.UINT8}
_TYPES |= {_T.INT16, _T.UINT16, _T.UINT32, _T.UINT64}
# Older ones broadcast, reshape and cast in other ways.
_OLDEST_OPSET = 7
_PAD_MODES = b"constant", b"reflect", b"edge"
_ARITHMETIC = COMPARISONS | {"Abs", "Add", "And", "Cast", "Div", "Max", "Min", "Mod", "Mul", "Neg"}
_ARITHMETIC |= {"Not", "Or", "Sub", "Where"}

Input = str | list[int]
"""A tensor's name, which is empty if it is left out, or a list that was an attribute."""


@dataclass
class Operation:
    """What one step does."""

    name: str
    inputs: list[Input]
    parameters: list[int] = field(default_factory=list)


@dataclass
class _Node:
    proto: onnx.NodeProto
    types: Mapping[str, onnx.TypeProto.Tensor]

    def get(self, name: str, default: Any = None) -> Any:
        given = (each for each in self.proto.attribute if each.name == name)
        return next(map(onnx.helper.get_attribute_value, given), default)

    def step(self, *parameters: int, lists: tuple[str, ...] = ()) -> Operation:
        """`lists` are the attributes that later opsets take as further inputs."""
        inputs: list[Input] = list(self.proto.input)
        if len(inputs) == 1:
            inputs += (self.get(name, "") for name in lists)
        return Operation(self.proto.op_type, inputs, list(parameters))

    @property
    def result(self) -> onnx.TypeProto.Tensor:
        return self.types[self.proto.output[0]]


def _constant_of_shape(node: _Node) -> Operation | None:
    value = node.get("value")
    data = b"" if value is None else onnx.numpy_helper.to_array(value).tobytes()
    bits = int(np.frombuffer(data.ljust(8, b"\0"), np.int64)[0])
    return node.step(node.result.elem_type, bits)


def _pad(node: _Node) -> Operation | None:
    mode, filling = node.get("mode", b"constant"), np.float32(node.get("value", 0))
    if mode not in _PAD_MODES or any(node.proto.input[3:]) or filling.view(np.int32):
        return None
    return node.step(_PAD_MODES.index(mode), lists=("pads",))


def _arithmetic(node: _Node) -> Operation | None:
    """The library does it an element at a time, which suits only what is as short as a shape."""
    proto, sizes = node.proto, node.result.shape.dim
    is_short = all(size.HasField("dim_value") for size in sizes)
    is_short = is_short and math.prod(size.dim_value for size in sizes) <= MAX_CONTENT
    are_integers = all(node.types[n].elem_type in _INTEGERS for n in (*proto.input, *proto.output))
    is_binary = proto.op_type not in ("Max", "Min") or len(proto.input) == 2
    if not (is_short and are_integers and is_binary) or node.get("fmod"):
        return None
    return node.step(node.result.elem_type, proto.op_type in ("Div", "Mod"))


_OPERATIONS: dict[str, Callable[[_Node], Operation | None]] = {
    **dict.fromkeys(_ARITHMETIC, _arithmetic),
    **dict.fromkeys(("Expand", "Identity", "Size"), _Node.step),
    **dict.fromkeys(("Squeeze", "Unsqueeze"), lambda n: n.step(lists=("axes",))),
    "Concat": lambda n: n.step(n.get("axis")),
    "ConstantOfShape": _constant_of_shape,
    "Flatten": lambda n: n.step(n.get("axis", 1)),
    "Gather": lambda n: n.step(n.get("axis", 0)),
    "Pad": _pad,
    "Range": lambda n: n.step() if n.result.elem_type in _INTEGERS else None,
    "Reshape": lambda n: n.step(n.get("allowzero", 0)),
    "Shape": lambda n: n.step(n.get("start", 0), n.get("end", MAX_RANK)),
    "Slice": lambda n: n.step(lists=("starts", "ends", "axes")),
    "Split": lambda n: n.step(n.get("axis", 0), n.get("num_outputs", 0), lists=("split",)),
    "Transpose": lambda n: n.step(*n.get("perm", ())),
}


def operation_of(
    node: onnx.NodeProto, types: Mapping[str, onnx.TypeProto.Tensor], opset: int
) -> Operation | None:
    """The step that does what `node` does, if there is one. `types` are those that are declared."""
    site = _Node(node, types)
    if node.domain == native.DOMAIN:
        return site.step(site.get(native.IS_ELEMENTWISE, 0) and len(node.output) == 1)
    if node.domain or node.op_type not in _OPERATIONS or opset < _OLDEST_OPSET:
        return None
    tensors = *filter(None, node.input), *node.output
    return _OPERATIONS[node.op_type](site) if all(fits(types.get(n)) for n in tensors) else None


def fits(tensor: onnx.TypeProto.Tensor | None) -> bool:
    """Whether a tensor that is declared so is sure to be one that the library can hold."""
    if tensor is None or tensor.elem_type not in _TYPES:
        return False
    return tensor.HasField("shape") and len(tensor.shape.dim) <= MAX_RANK
