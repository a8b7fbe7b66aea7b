"""Tell a misspelt or misplaced standard operator from a custom one."""

import difflib
import functools
from collections.abc import Iterator

import onnx
import onnx_ir as ir

from graphkiln.ir import walk
from graphkiln.ir.operators import find_signature
from graphkiln.ort.session import OrtError, open_plain

STANDARD_DOMAINS = ("", "ai.onnx.ml")


def unknown_operators(model: ir.Model) -> Iterator[str]:
    """Describe each node that claims a standard operator which its opset does not have."""
    for root in walk.roots(model):
        imports = {**model.opset_imports, **root.opset_imports}
        for node in walk.nodes(root):
            if node.domain not in STANDARD_DOMAINS or node.op_identifier() in model.functions:
                continue
            version = imports.get(node.domain)
            if version is None:  # ONNX Runtime takes its newest.
                continue
            signature = find_signature(node.domain, node.op_type, version)
            is_current = signature is not None and not signature.schema.deprecated
            if is_current or is_plugin(node) or _is_registered(node.domain, node.op_type, version):
                continue
            opset = f"{node.domain} opset {version}".strip()
            yield f"{walk.describe(node)} is not an operator of {opset}; {_hint(node, version)}"


def is_plugin(node: ir.Node) -> bool:
    """TensorRT and PyTorch put their custom operators into the standard's domain."""
    is_marked = any(name.startswith("plugin_") for name in node.attributes)
    return is_marked or node.op_type == "ATen" or "TRT" in node.op_type


def _hint(node: ir.Node, version: int) -> str:
    schemas = onnx.defs.get_all_schemas_with_history()
    own = [each for each in schemas if each.name == node.op_type]
    if own and own[0].domain != node.domain:
        return f"it belongs to the domain {own[0].domain!r}"
    if later := [each.since_version for each in own if each.since_version > version]:
        return f"it needs opset {min(later)}"
    if own:
        return f"it was withdrawn in opset {max(each.since_version for each in own)}"
    names = sorted({each.name for each in schemas if each.domain == node.domain})
    custom = "a custom operator needs a domain of its own"
    by_case = {name.lower(): name for name in names}
    close = difflib.get_close_matches(node.op_type.lower(), by_case, n=1, cutoff=0.7)
    return f"did you mean {by_case[close[0]]!r}? Otherwise, {custom}" if close else custom


@functools.cache
def _is_registered(domain: str, op_type: str, version: int) -> bool:
    """ONNX Runtime adds operators of its own to the standard's domain, and keeps withdrawn ones."""
    node = onnx.helper.make_node(op_type, [], ["y"], domain=domain)
    graph = onnx.GraphProto(name="probe", node=[node], output=[onnx.ValueInfoProto(name="y")])
    imports = [onnx.helper.make_opsetid(*entry) for entry in {"": 13, domain: version}.items()]
    model = onnx.helper.make_model(graph, ir_version=8, opset_imports=imports)
    try:
        open_plain(model.SerializeToString(), threads=1)
    except OrtError as error:
        return not any(sign in str(error) for sign in ("No Op registered", "is deprecated"))
    return True
