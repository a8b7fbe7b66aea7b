"""Refuse a model that is larger than a worker takes, or names a file, before any work on it."""

from pathlib import Path

from pydantic import ByteSize

from graphkiln.errors import Code, GraphkilnError
from graphkiln.ir import protos
from graphkiln.ir.limits import Limits
from graphkiln.ir.read import read_proto
from graphkiln.options import Options
from graphkiln_workers.compile.messages import ModelLimits


def check(path: Path, options: Options, limits: ModelLimits) -> None:
    """What is wrong with the model in other ways is left to the compile."""
    try:
        model = read_proto(path)
    except GraphkilnError:
        return
    if any(node.op_type == "EPContext" for node in protos.nodes(model)):
        reason = "an EPContext node makes a provider load compiled code; send the original model"
        raise GraphkilnError(Code.UNSUPPORTED_MODEL, reason)
    size = ByteSize(limits.tensor_bytes)
    Limits(nodes=limits.nodes, nesting=limits.nesting, tensor_size=size).check(
        model, path.name, (options.input_shapes, options.test_shapes)
    )
