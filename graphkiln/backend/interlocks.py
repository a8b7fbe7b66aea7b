"""Make a session graph fail on a CPU on which it would give wrong values.

`load_session` checks the manifest, but the file can be opened by itself, or be exported. So it gets
a pair of nodes for each thing that it needs. They work on a few constants, and nothing reads them.
"""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from graphkiln.ir import protos
from graphkiln.ir.tensors import Array
from graphkiln.ort.session import open_plain
from graphkiln.runtime.host import VNNI
from graphkiln.runtime.manifest import INTERLOCK, UNSIGNED_WEIGHTS, SessionSpec

_BLOCKED = "com.microsoft.nchwc"
_FOUR_CHANNELS = np.zeros((1, 4, 1, 1), np.float32)


def add(folder: Path, spec: SessionSpec) -> None:
    """Add the interlocks to the graph of `spec`, which is finished."""
    model = protos.read_graph(path := folder / spec.model)
    count = len(model.graph.node)
    if is_blocked(model):
        _need_block_size(model.graph)
    # ONNX Runtime makes the interlock's weights unsigned along with the model's, if it is told to.
    may_saturate = VNNI in spec.needs or UNSIGNED_WEIGHTS in spec.config
    if may_saturate and any(not each.domain and each.version >= 10 for each in model.opset_import):
        _need_vnni(model.graph)
    if len(model.graph.node) > count:
        path.write_bytes(model.SerializeToString())


def is_blocked(model: onnx.ModelProto) -> bool:
    """Whether it has tensors in blocks of channels, which are as wide as this CPU's vectors."""
    return any(node.domain == _BLOCKED for node in protos.nodes(model))


def _need_block_size(graph: onnx.GraphProto) -> None:
    """Four channels are padded to one block. With another size, shape inference refuses the Add."""
    size = _block_size()
    narrow = _constant(graph, "channels", _FOUR_CHANNELS)
    block = _constant(graph, "block", np.zeros((1, size, 1, 1), np.float32))
    padded = _node(graph, "padded", "ReorderInput", [narrow], domain=_BLOCKED)
    _node(graph, f"needs a CPU whose vectors hold {size} floats", "Add", [padded, block])


def _need_vnni(graph: onnx.GraphProto) -> None:
    """The products cancel with the zero point, unless they saturate: then no index is in range."""
    left = _constant(graph, "left", np.full((2, 2), 255, np.uint8))
    right = _constant(graph, "right", np.full((2, 1), 127, np.int8))
    zero = _constant(graph, "zero", np.array(255, np.uint8))
    sums = _node(graph, "sums", "MatMulInteger", [left, right, zero])
    table = _constant(graph, "table", np.zeros(1, np.float32))
    _node(graph, "needs a CPU with VNNI", "Gather", [table, sums])


def _constant(graph: onnx.GraphProto, name: str, array: Array) -> str:
    """As a node, which needs no entry among the inputs under any IR version."""
    return _node(graph, name, "Constant", [], value=numpy_helper.from_array(array))


def _node(graph: onnx.GraphProto, name: str, operator: str, inputs: list[str], **more: Any) -> str:
    name = INTERLOCK + name
    graph.node.append(helper.make_node(operator, inputs, [name], name, **more))
    return name


@functools.cache
def _block_size() -> int:
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["" : 13, "{_BLOCKED}" : 1]>
        g (float[1,4,1,1] x) => (float[1,?,1,1] y) {{ y = {_BLOCKED}.ReorderInput(x) }}"""
    )
    (padded,) = open_plain(model.SerializeToString(), 1).run_directly(None, {"x": _FOUR_CHANNELS})
    return int(padded.shape[1])
