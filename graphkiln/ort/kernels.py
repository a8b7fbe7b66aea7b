"""What the installed ONNX Runtime can read and run."""

import functools
import re
from pathlib import Path

import onnx
import onnx_ir as ir
import onnxruntime as ort

from graphkiln.errors import Code, GraphkilnError, one_line
from graphkiln.ir.read import invalid
from graphkiln.ort.operator_names import unknown_operators
from graphkiln.ort.session import VERSION, OrtError, open_plain

OLDEST_OPSET = 7
"""From this one on, ONNX Runtime has kernels for all the usual operators."""

DOMAINS = frozenset({"", "ai.onnx.ml", "com.microsoft"})
"""Those whose operators ONNX Runtime brings along."""

# Where in its own code it was thrown: a path, a line and a C++ signature.
_SOURCE_LINE = re.compile(
    r"\S+\.(cc|h):\d+ [^(]*\([^()]*\)( const)?( \[with [^\]]*\])?(::<lambda\(\)>)? "
)
_LACKS_OPERATOR = "NOT_IMPLEMENTED", "is not a registered function/op", "No Op registered for"
# A kernel's refusal of what the standard allows, or of this host.
_LACKS_FEATURE = re.compile(
    r"Failed to construct locale|is not currently registered or supported|bad_alloc|"
    r"Exception during initialization.*(not (yet |currently )?(supported|implemented)|"
    r"does ?n[o']t support)",
    re.S | re.I,
)


def missing_operator(model: Path, name: str) -> str | None:
    """None if the model opens unoptimised; otherwise as `explain_refusal`."""
    try:
        open_plain(model)
    except OrtError as error:
        return explain_refusal(error, name)
    return None


def explain_refusal(error: OrtError, name: str) -> str:
    """Say what ONNX Runtime or the host lacks, or else raise `invalid_model`."""
    detail = re.sub(r"^.*?(Load model from .*? failed:|\d+ : [A-Z_]+ : (?!Load))", "", str(error))
    detail = one_line(Exception(_SOURCE_LINE.sub("", detail)))
    if any(sign in str(error) for sign in _LACKS_OPERATOR):
        return f"ONNX Runtime lacks an operator that the model uses: {detail}"
    if _LACKS_FEATURE.search(str(error)):
        return f"ONNX Runtime cannot run the model on this host: {detail}"
    raise GraphkilnError(Code.INVALID_MODEL, f"{name}: ONNX Runtime refuses it: {detail}") from None


def check_readable(model: ir.Model, name: str) -> None:
    """Raise `unsupported_model` if the model's IR version or an opset is too new.

    An operator that its opset does not have is an `invalid_model`.
    """

    def refuse(what: str, newest: int) -> GraphkilnError:
        limit = f"ONNX Runtime {VERSION} reads up to {newest}"
        message = f"{name}: {what}, but {limit}; export the model for an older one"
        return GraphkilnError(Code.UNSUPPORTED_MODEL, message)

    for imports in (model.opset_imports, *(f.opset_imports for f in model.functions.values())):
        for domain in ("", "ai.onnx.ml"):
            version = imports.get(domain, 0)
            if version > (newest := newest_opset(domain)):
                raise refuse(f"it uses {domain} opset {version}".replace("  ", " "), newest)
    versions = range(min(model.ir_version, onnx.IR_VERSION), 0, -1)
    newest = next((version for version in versions if _reads(version, "", OLDEST_OPSET)), 0)
    if model.ir_version > newest:
        raise refuse(f"it has IR version {model.ir_version}", newest)
    if fault := next(unknown_operators(model), None):
        raise invalid(Path(name), fault)


@functools.cache
def newest_opset(domain: str = "") -> int:
    """The newest version of a standard domain that both onnx and ONNX Runtime know."""
    known = onnx.defs.onnx_ml_opset_version() if domain else onnx.defs.onnx_opset_version()
    return next(version for version in range(known, 0, -1) if _reads(8, domain, version))


@functools.cache
def _reads(ir_version: int, domain: str, opset: int) -> bool:
    x, y = (onnx.helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, [1]) for n in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Neg", ["x"], ["y"])], "probe", [x], [y])
    imports = [onnx.helper.make_opsetid(*entry) for entry in {"": 13, domain: opset}.items()]
    model = onnx.helper.make_model(graph, ir_version=ir_version, opset_imports=imports)
    try:
        open_plain(model.SerializeToString(), threads=1)
    except OrtError:
        return False
    return True


def openvino_devices() -> list[str]:
    """What OpenVINO finds, such as `CPU` and `GPU.0`. Only onnxruntime-openvino can say."""
    return list(ort.capi._pybind_state.get_available_openvino_device_ids())


def is_numpy_type(dtype: ir.DataType) -> bool:
    """Whether a session takes and returns numbers of this type as numpy arrays."""
    return dtype != ir.DataType.STRING and dtype.numpy().isbuiltin == 1


def type_name(dtype: ir.DataType) -> str:
    """An element type as schemas spell it."""
    return f"tensor({dtype.name.lower()})"
