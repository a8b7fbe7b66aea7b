"""Whether a node that a rule asks for will run."""

import functools
from collections.abc import Sequence

import onnx
import onnx_ir as ir

from graphkiln.model import kernels
from graphkiln.model.operators import UNARY, Signature


def runs(signature: Signature, version: int, dtypes: Sequence[ir.DataType | None]) -> bool:
    """Whether the CPU runs an operator on inputs of these types in a graph of that opset."""
    if not any(dtypes) or not kernels.can_run(signature, dtypes):
        return False
    schema = signature.schema
    is_expanded = schema.name in UNARY and schema.has_function  # type: ignore[attr-defined]
    return not is_expanded or _opens(schema.name, version, dtypes[0])


@functools.cache
def _opens(op_type: str, version: int, dtype: ir.DataType) -> bool:
    """ONNX Runtime expands an activation that has no kernel, but not in every opset."""
    x, y = (onnx.helper.make_tensor_value_info(name, dtype, [1]) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node(op_type, ["x"], ["y"])], "p", [x], [y])
    imports = [onnx.helper.make_opsetid("", version)]
    model = onnx.helper.make_model(graph, ir_version=8, opset_imports=imports)
    try:
        kernels.open_plain(model.SerializeToString(), threads=1)
    except Exception:  # ONNX Runtime's errors share no base class.
        return False
    return True
