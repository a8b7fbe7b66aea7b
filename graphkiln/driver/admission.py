"""Refuse a malformed model before any rule runs, whether or not the compile verifies.

ONNX Runtime is the judge. Where it stops early, at a custom operator, or where opening the model
would cost too much memory, the nodes are held against their schemas instead.
"""

from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from graphkiln.analysis.shapes import Facts
from graphkiln.errors import Code, GraphkilnError, suggest
from graphkiln.ir import walk
from graphkiln.ir.external import is_plain
from graphkiln.ir.load import Loaded
from graphkiln.ir.operators import Signature
from graphkiln.ir.read import invalid
from graphkiln.ir.save import save
from graphkiln.ort import kernels
from graphkiln.ort.operator_names import is_plugin

_OPENED_BYTES = 32 << 20
# Their schemas take any attribute.
_UNCHECKED = frozenset({"LayerNormalization", "RMSNormalization"})


def check_nothing_is_lost(original: Loaded) -> None:
    """Training graphs update weights and read tensors by name, which rules fold away."""
    if original.is_trainable:
        raise GraphkilnError(
            Code.UNSUPPORTED_MODEL,
            f"{original.path.name}: its training_info would not survive; if the model is only for "
            "inference, remove that with `del model.training_info[:]`",
        )


def check_well_formed(original: Loaded, work: Path, *, is_run_later: bool) -> None:
    """Raise `invalid_model`. If the original `is_run_later`, ONNX Runtime sees it then."""
    model, path = original.model, original.path
    is_standard = all(
        node.op_identifier() in model.functions or node.domain in kernels.DOMAINS
        for node in walk.model_nodes(model)
    ) and not any(map(is_plugin, walk.model_nodes(model)))
    if is_standard and is_run_later:
        return
    if is_standard and original.size <= _OPENED_BYTES:
        if not is_plain(path, original.data_files):
            save(model, path := work / "well-formed.onnx")
        kernels.missing_operator(path, original.path.name)
    elif fault := next(_faults(Facts.inferred(model)), None):
        raise invalid(path, fault)


def _faults(facts: Facts) -> Iterator[str]:
    for node in walk.nodes(facts.root):
        if (signature := facts.opset.signature(node)) is not None:
            yield from _unknown_attributes(node, signature)
            yield from _wrong_types(node, signature, facts)
        elif node.domain not in (*facts.opset.imports, *kernels.DOMAINS):
            yield f"{walk.describe(node)} is of the domain {node.domain!r}, which is not imported"
    for value in facts.root.outputs:
        made = facts.of(value)
        if isinstance(value.type, ir.TensorType) and made.is_tensor and made.dtype and value.dtype:  # noqa: SIM102
            if made.dtype != value.dtype and facts.root is facts.model.graph:
                declared, actual = map(kernels.type_name, (value.dtype, made.dtype))
                yield f"output {value.name!r} is declared as {declared}, but is {actual}"
    for inner in facts.calls.values():
        yield from _faults(inner)


def _unknown_attributes(node: ir.Node, signature: Signature) -> Iterator[str]:
    known = signature.attribute_types
    for name in node.attributes:
        if name not in known and not name.startswith("__") and node.op_type not in _UNCHECKED:
            hint = suggest(name, known, f"it has {', '.join(known) or 'none'} in this opset")
            yield f"{walk.describe(node)} has the unknown attribute {name!r}; {hint}"


def _wrong_types(node: ir.Node, signature: Signature, facts: Facts) -> Iterator[str]:
    formals, bound = signature.schema.inputs, dict[str, str]()
    for index, value in enumerate(node.inputs):
        fact, formal = facts.of(value), formals[min(index, len(formals) - 1)]
        if value is None or not fact.dtype or not fact.is_tensor:
            continue
        given = kernels.type_name(fact.dtype)
        what = f"{walk.describe(node)} reads {value.name!r}, a {given}"
        if given not in formal.types:
            yield f"{what}, which it does not take"
        elif formal.is_homogeneous and bound.setdefault(formal.type_str, given) != given:
            yield f"{what}, together with a {bound[formal.type_str]}"
