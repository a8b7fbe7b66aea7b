"""The oldest ONNX Runtime that opens a saved session.

One that has only our kernels and standard operators needs no more than graphkiln itself does. ONNX
Runtime's own operators gain attributes and lose faults from version to version, so a session that
has any needs the version that saved it.
"""

from pathlib import Path

import onnx

from graphkiln.ir import native, protos
from graphkiln.ort.session import VERSION
from graphkiln.runtime.host import version_of

FLOOR = "1.24"
"""As in `pyproject.toml`."""

_FLOOR_IR_VERSION = 11
_FLOOR_OPSETS = {"": 23, "ai.onnx.ml": 5, native.DOMAIN: 1}
# Before 1.32 its kernel gives NaN on an even row, and a compile may have made this node.
_FAULTY = frozenset({"LayerNormalization"})


def settle_oldest(graph: Path) -> str:
    """Drop the imports that ONNX Runtime has added to a saved graph, and say what it then needs."""
    with protos.editing(graph) as model:
        nodes = list(protos.nodes(model))
        used = {"", *(node.domain for node in nodes)}
        opsets = {each.domain: each.version for each in model.opset_import if each.domain in used}
        del model.opset_import[:]
        model.opset_import.extend(onnx.helper.make_opsetid(*each) for each in opsets.items())
    is_old = model.ir_version <= _FLOOR_IR_VERSION and all(
        version <= _FLOOR_OPSETS.get(domain, 0) for domain, version in opsets.items()
    )
    others = {(n.op_type, n.domain) for n in nodes if n.domain != native.DOMAIN}
    is_standard = all(
        operator not in _FAULTY and onnx.defs.has(operator, opsets.get(domain, 0), domain)
        for operator, domain in others
    )
    return FLOOR if is_old and is_standard else "{}.{}".format(*version_of(VERSION))
