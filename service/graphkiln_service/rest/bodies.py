"""Reading a compile request from either of its bodies: JSON, or a form with the files in it."""

import asyncio
import codecs
from collections.abc import AsyncIterator
from typing import Any

import pydantic_core
from fastapi import Request

from graphkiln.errors import (
    Code,
    GraphkilnError,
    explaining,
    invalid_options,
    invalid_request,
)
from graphkiln.options import Options
from graphkiln.pattern_format import files
from graphkiln.protocol.wire import (
    MAX_FILES,
    MAX_LABEL,
    MAX_REQUEST_BYTES,
    MAX_SAMPLES,
    CompileRequest,
)
from graphkiln_service.core.operations import Core
from graphkiln_service.core.requests import check_data_paths
from graphkiln_service.rest import multipart

# The fields of the form, and how often each may come.
_FIELDS = {
    "model": 1,
    "model_path": 1,
    "files": MAX_FILES,
    "samples": MAX_SAMPLES,
    "options": 1,
    "patterns": 1,
    "no_cache": 1,
    "label": 1,
}


def upload(core: Core, request: Request) -> AsyncIterator[bytes]:
    """The body, unless its declared length is already too much."""
    if (length := request.headers.get("content-length", "")).isdecimal():
        core.storage.check_size(int(length))
    return request.stream()


async def json_body(request: Request) -> Any:
    return await _read_json(request.stream(), "the body", Code.INVALID_REQUEST)


async def read_request(core: Core, tenant: str, request: Request) -> CompileRequest:
    # Ignored, `?target=...` would quietly give a result for another target.
    if unknown := request.query_params.keys() - {"wait"}:
        hint = "the only one is wait, and options go in the body's field 'options'"
        raise invalid_request(f"unknown query parameter {min(unknown)[:100]!r}: {hint}")
    content_type = request.headers.get("content-type", "")
    media_type = content_type.partition(";")[0].strip().lower()
    if media_type == "application/json":
        return CompileRequest.parse(await json_body(request))
    if media_type == "multipart/form-data":
        return await _read_form(core, tenant, multipart.parts(content_type, request.stream()))
    message = (
        f"the Content-Type is {media_type[:100]!r}: send multipart/form-data "
        "(curl -F model=@FILE) or application/json"
    )
    raise GraphkilnError(Code.UNSUPPORTED_MEDIA_TYPE, message)


async def _read_form(
    core: Core, tenant: str, parts: AsyncIterator[multipart.Part]
) -> CompileRequest:
    found: dict[str, list[Any]] = {name: [] for name in _FIELDS}
    places: list[str] = []
    label = ""
    async for part in parts:
        if part.name not in _FIELDS:
            known = ", ".join(_FIELDS)
            raise invalid_request(f"unknown form field {part.name[:100]!r}: the fields are {known}")
        if len(found[part.name]) == (limit := _FIELDS[part.name]):
            raise invalid_request(f"the form has more than {limit} of the field {part.name!r}")
        if part.name == "options":
            found["options"].append(await _read_options(part))
        elif part.name == "no_cache":
            found["no_cache"].append(await _read_json(part.chunks, part.name, Code.INVALID_REQUEST))
        elif part.name in ("label", "model_path"):
            found[part.name].append((await _read(part.chunks, part.name)).decode(errors="replace"))
        elif part.name == "patterns":
            if (content := await _read(part.chunks, part.name)) or part.filename:
                name = (part.filename or "").encode(errors="replace").decode()[-MAX_LABEL:]
                found["patterns"].append(await asyncio.to_thread(_read_patterns, content, name))
        elif not part.filename:
            # Browsers send an empty part for a file input that was left blank.
            if (await _read(part.chunks, part.name)).strip():
                raise invalid_request(
                    f"{part.name!r} must be a file: with curl, -F {part.name}=@FILE"
                )
        else:
            if part.name == "model":
                label = part.filename.encode(errors="replace").decode()[-MAX_LABEL:]
            if part.name == "files":
                check_data_paths([part.filename], "".join(found["model_path"]))
                places.append(part.filename)
            found[part.name].append((await core.storage.put(tenant, part.chunks)).digest)

    if not found["model"]:
        raise invalid_request("the form has no model: with curl, -F model=@FILE")
    if beside := [*found["files"], *found["samples"]]:
        await core.storage.note_uploads(tenant, found["model"][0], beside)
    check_data_paths(places, model_path := "".join(found["model_path"]))
    options = found["options"][0] if found["options"] else {}
    if found["patterns"]:
        if "patterns" in options:
            raise invalid_request("patterns are given twice: as a field, and in the options")
        options["patterns"] = found["patterns"][0]
    data = dict(zip(places, found["files"], strict=True))
    request = {"model": found["model"][0], "files": data, "samples": found["samples"]}
    request["model_path"] = model_path
    request["label"] = next(iter(found["label"]), label)
    return CompileRequest.parse(
        request | {"options": options, "no_cache": next(iter(found["no_cache"]), False)}
    )


def _read_patterns(content: bytes, name: str) -> list[dict[str, Any]]:
    read = files.from_bytes(
        content, f"the file of patterns {name!r}" if name else "the file of patterns"
    )
    return [each.model_dump(mode="json", exclude_defaults=True) for each in read]


async def _read_options(part: multipart.Part) -> dict[str, Any]:
    options = await _read_json(part.chunks, "options", Code.INVALID_OPTIONS)
    if not isinstance(options, dict):
        raise invalid_options("options must be a JSON object")
    # Checked now as well, so that a mistake does not cost the upload that follows it.
    Options.parse(options)
    return options


async def _read_json(chunks: AsyncIterator[bytes], what: str, code: Code) -> Any:
    text = await _read(chunks, what)
    with explaining(code, f"cannot read {what} as JSON", ValueError):
        return pydantic_core.from_json(text.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)


async def _read(chunks: AsyncIterator[bytes], what: str) -> bytes:
    content = bytearray()
    async for chunk in chunks:
        content += chunk
        if len(content) > MAX_REQUEST_BYTES:
            limit = f"{MAX_REQUEST_BYTES >> 20} MiB"
            message = f"{what} is over {limit}, the limit for all but a part with a file name"
            raise GraphkilnError(Code.TOO_LARGE, message)
    return bytes(content)
