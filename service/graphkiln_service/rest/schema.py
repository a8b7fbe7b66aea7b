"""The parts of the OpenAPI document that FastAPI cannot infer, because the bodies are streamed."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from graphkiln.options import Options
from graphkiln.protocol.wire import BindRequest, CompileRequest, Problem, PruneRequest
from graphkiln_service.rest import problems
from graphkiln_workers.hosting.http_bodies import InferRequest

_REFERENCE = "#/components/schemas/{model}"
_MODELS: list[type[BaseModel]] = [
    BindRequest,
    CompileRequest,
    InferRequest,
    Options,
    Problem,
    PruneRequest,
]
_FILE = {"type": "string", "format": "binary"}


def _ref(model: type) -> dict[str, str]:
    return {"$ref": _REFERENCE.format(model=model.__name__)}


_FORM = {
    "type": "object",
    "required": ["model"],
    "additionalProperties": False,
    "properties": {
        "model": _FILE,
        "files": {
            "type": "array",
            "items": _FILE,
            "description": "External data. Each file name is a path relative to the model.",
        },
        "samples": {"type": "array", "items": _FILE, "description": ".npz files of inputs."},
        "options": _ref(Options),
        "patterns": _FILE | {"description": "JSON or YAML, in place of the option `patterns`."},
        "model_path": {
            "type": "string",
            "description": "To send a folder: the model's path in it.",
        },
        "no_cache": {"type": "boolean", "description": "Compile anew."},
        "label": {"type": "string", "description": "By default the model's file name."},
    },
}

COMPILE_BODY: dict[str, Any] = {
    "requestBody": {
        "required": True,
        "content": {
            "multipart/form-data": {
                "schema": _FORM,
                "encoding": {"options": {"contentType": "application/json"}},
            },
            "application/json": {"schema": _ref(CompileRequest)},
        },
    }
}

BLOB_BODY: dict[str, Any] = {
    "requestBody": {"required": True, "content": {"application/octet-stream": {"schema": _FILE}}}
}


def json_body(model: type) -> dict[str, Any]:
    content = {"application/json": {"schema": _ref(model)}}
    return {"requestBody": {"required": True, "content": content}}


# A default response also keeps FastAPI from describing a validation error that we never send.
PROBLEMS: dict[int | str, dict[str, Any]] = {
    "default": {
        "description": "The request was refused.",
        "content": {problems.MEDIA_TYPE: {"schema": _ref(Problem)}},
    }
}


def streams(media_type: str) -> dict[int | str, dict[str, Any]]:
    """Describe a response that is a stream of one media type."""
    return {200: {"content": {media_type: {"schema": _FILE}}}}


def complete(app: FastAPI) -> None:
    """Add the models that the fragments above refer to. FastAPI keeps the document it made."""
    _, found = models_json_schema(
        [(model, "validation") for model in _MODELS],
        ref_template=_REFERENCE,
    )
    found["$defs"][CompileRequest.__name__]["properties"]["options"] = _ref(Options)
    document = app.openapi()
    document["components"]["schemas"].update(found["$defs"])
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"key": []}, {}]
