"""What a model is: its interface, operators and weights. It need not be one that compiles."""

import math
from collections import Counter
from pathlib import Path

import onnx
from pydantic import BaseModel

from graphkiln.errors import GraphkilnError
from graphkiln.ir import external, protos
from graphkiln.ir.read import OWN_FILE, read_proto


class Overview(BaseModel):
    """Nodes include those in subgraphs and functions, and leave out Constant."""

    name: str
    bytes: int
    producer: str
    ir_version: int
    opsets: dict[str, int]
    inputs: dict[str, str]
    outputs: dict[str, str]
    nodes: int
    operators: dict[str, int]
    functions: int
    parameters: dict[str, int]
    data_files: list[str]
    metadata: dict[str, str]
    warnings: list[str]


def overview(path: Path) -> Overview:
    """Read the model at `path`, but none of its weights."""
    model, warnings = read_proto(path), []
    try:
        files = {path, *external.locate(model, path).values()}
    except GraphkilnError as error:
        files, warnings = {path}, [error.message]
    operators = Counter(
        _text(node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}")
        for node in protos.nodes(model)
    )
    del operators["Constant"]
    parameters, places = Counter[str](), set()
    for tensor in protos.tensors(model):
        parameters[_element(tensor.data_type)] += math.prod(tensor.dims)
        places.add(protos.external_entries(tensor).get("location", OWN_FILE))
    stored = {tensor.name for tensor in model.graph.initializer}
    return Overview(
        name=_text(path.name),
        bytes=sum(file.stat().st_size for file in files),
        producer=f"{model.producer_name} {model.producer_version}".strip(),
        ir_version=model.ir_version,
        opsets={_text(each.domain or "ai.onnx"): each.version for each in model.opset_import},
        inputs={_text(v.name): _type(v.type) for v in model.graph.input if v.name not in stored},
        outputs={_text(v.name): _type(v.type) for v in model.graph.output},
        nodes=operators.total(),
        operators=dict(operators.most_common()),
        functions=len(model.functions),
        parameters=dict(parameters.most_common()),
        data_files=sorted(map(_text, places - {OWN_FILE})),
        metadata={_text(each.key): _text(each.value) for each in model.metadata_props},
        warnings=list(map(_text, warnings)),
    )


def _text(text: str | bytes) -> str:
    """Protobuf hands over bytes for what is not UTF-8, and a file's name may not be either."""
    raw = text if isinstance(text, bytes) else text.encode(errors="backslashreplace")
    return raw.decode(errors="backslashreplace")


def _element(number: int) -> str:
    known = number in onnx.TensorProto.DataType.values()
    return onnx.TensorProto.DataType.Name(number).lower() if known else f"type {number}"


def _type(declared: onnx.TypeProto) -> str:
    match declared.WhichOneof("value"):
        case "tensor_type":
            tensor = declared.tensor_type
            sizes = (
                str(dim.dim_value) if dim.HasField("dim_value") else _text(dim.dim_param) or "?"
                for dim in tensor.shape.dim
            )
            return _element(tensor.elem_type) + f"[{', '.join(sizes)}]" * tensor.HasField("shape")
        case "sequence_type":
            return f"sequence of {_type(declared.sequence_type.elem_type)}"
        case "optional_type":
            return f"optional {_type(declared.optional_type.elem_type)}"
        case "map_type":
            key, value = declared.map_type.key_type, declared.map_type.value_type
            return f"map from {_element(key)} to {_type(value)}"
        case other:
            return (other or "unknown").removesuffix("_type")
