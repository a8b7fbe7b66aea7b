"""Fit a graph to what Triton's ONNX Runtime backend can load, and try it as that opens it."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import onnx

from graphkiln.backend.optimisers.axes import without_shared_names
from graphkiln.errors import Code, GraphkilnError
from graphkiln.ir import protos
from graphkiln.ir.read import read_proto
from graphkiln.ort.session import OrtError, open_session
from graphkiln.runtime.answers import Answers
from graphkiln.runtime.manifest import PORTABLE, SessionSpec
from graphkiln.verification.running import plain_words

_INTEGERS = (f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64))
_TYPES = {name: name for name in ("BOOL", "STRING", *_INTEGERS)}
_TYPES |= {"FLOAT": "FP32", "DOUBLE": "FP64", "FLOAT16": "FP16", "BFLOAT16": "BF16"}
_RANKLESS = "has no known rank"


class End(NamedTuple):
    """An input or an output, in Triton's terms."""

    name: str
    data_type: str
    sizes: list[int]
    """-1 is any size."""


@dataclass(frozen=True)
class Served:
    """The graph that Triton gets. Its data files are those of the bundle's graph."""

    file: Path
    inputs: list[End]
    outputs: list[End]
    notes: list[str]


def served(bundle: Path, spec: SessionSpec, answers: Answers | None, work: Path) -> Served:
    """The graph of `spec`, or a copy in `work`. Raises unless it gives the `answers`, if any."""
    original, copy = bundle / spec.model, work / PORTABLE
    graph = read_proto(original).graph
    inputs = _inputs(graph)
    if not spec.enable_mem_reuse:
        # The backend has no such switch. Without the names, no buffer is reused on their word.
        shutil.copyfile(original, copy)
        with without_shared_names(copy) as apart:
            if apart is not None:
                apart.replace(copy)
    inferred, notes = _tried(bundle, spec, copy.read_bytes() if copy.exists() else None, answers)
    outputs, faults = _outputs(graph, inferred)
    if not outputs:
        raise GraphkilnError(Code.UNSUPPORTED_MODEL, "; ".join(faults.values()))
    if faults:
        # The backend refuses a graph with such an output even if the configuration lacks it.
        if not copy.exists():
            shutil.copyfile(original, copy)
        with protos.editing(copy) as model:
            kept = onnx.GraphProto(output=[v for v in model.graph.output if v.name not in faults])
            del model.graph.output[:]
            model.graph.output.extend(kept.output)
        notes += (f"{fault}, so it is left out" for fault in faults.values())
    if name := next((end.name for end in (*inputs, *outputs) if end.data_type == "BF16"), None):
        notes.append(f"{name!r} needs a backend with bfloat16, which that of Triton 25.02 lacks")
    return Served(copy if copy.exists() else original, inputs, outputs, notes)


def _tried(
    bundle: Path, spec: SessionSpec, graph: bytes | None, answers: Answers | None
) -> tuple[dict[str, list[int]], list[str]]:
    """The sizes of the outputs, which Triton wants exactly as ONNX Runtime has them; and notes."""
    plain = SessionSpec(spec.model, library=spec.library)
    if answers:
        plain = replace(plain, providers=spec.providers, provider_options=spec.provider_options)
    try:
        session = open_session(bundle, plain, graph)
    except OrtError as error:  # It has a custom operator, or one for other hardware.
        if answers and answers.tests:
            raise _wrong(spec, plain_words(error)) from None
        return {}, [f"it was not tried, as it does not open on this host: {plain_words(error)}"]
    if answers and (fault := answers.difference(session, is_portable=spec.model == PORTABLE)):
        raise _wrong(spec, fault)
    sizes = {
        output.name: [size if isinstance(size, int) else -1 for size in output.shape]
        for output in session.outputs
    }
    return sizes, []


def _wrong(spec: SessionSpec, fault: str) -> GraphkilnError:
    message = f"{spec.model} cannot be exported, as it goes wrong with Triton's settings: {fault}"
    return GraphkilnError(Code.VERIFICATION_FAILED, message)


def _inputs(graph: onnx.GraphProto) -> list[End]:
    stored = {t.name for t in (*graph.initializer, *(s.values for s in graph.sparse_initializer))}
    ends = []
    for value in (value for value in graph.input if value.name not in stored):
        if isinstance(end := _end(value, []), str):
            is_rankless = end == _RANKLESS
            advice = "; give it a shape with --input-shape, and compile again" * is_rankless
            message = f"Triton cannot take input {value.name!r}, which {end}{advice}"
            raise GraphkilnError(Code.UNSUPPORTED_MODEL, message)
        ends.append(end)
    return ends


def _outputs(
    graph: onnx.GraphProto, inferred: Mapping[str, list[int]]
) -> tuple[list[End], dict[str, str]]:
    """Those that Triton can give, and by name why it cannot give the others."""
    ends = {value.name: _end(value, inferred.get(value.name, [])) for value in graph.output}
    faults = {
        name: f"Triton cannot give output {name!r}, which {end}"
        for name, end in ends.items()
        if isinstance(end, str)
    }
    return [end for end in ends.values() if isinstance(end, End)], faults


def _end(value: onnx.ValueInfoProto, inferred: list[int]) -> End | str:
    """Or what is wrong with it."""
    if (kind := value.type.WhichOneof("value")) != "tensor_type":
        return f"is no tensor ({(kind or 'unknown').removesuffix('_type')})"
    tensor = value.type.tensor_type
    if (element := onnx.TensorProto.DataType.Name(tensor.elem_type)) not in _TYPES:
        return f"has the type {element.lower()}"
    declared = [max(d.dim_value, -1) if d.HasField("dim_value") else -1 for d in tensor.shape.dim]
    # The backend takes an unknown rank for that of a scalar.
    if not (sizes := inferred or declared) and not tensor.HasField("shape"):
        return _RANKLESS
    # The server refuses a size of 0 in the configuration, and the backend any other in its place.
    if 0 in sizes:
        return "has an axis of size 0"
    return End(value.name, _TYPES[element], sizes)
