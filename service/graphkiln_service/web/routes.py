"""The web page's files. They hold nothing of a tenant's, so they need no key."""

import functools
import hashlib
import json
from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

import graphkiln.tools
from graphkiln.errors import Code, GraphkilnError
from graphkiln_service.web.form import controls

_FOLDERS = Path(graphkiln.tools.__file__).with_name("assets"), Path(__file__).with_name("assets")
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}

router = APIRouter(include_in_schema=False)


@functools.cache
def _files() -> dict[str, bytes]:
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for folder in _FOLDERS
        for path in folder.rglob("*")
        if path.is_file()
    } | {"controls.js": f"export const CONTROLS = {json.dumps(controls())};\n".encode()}


@router.api_route("/", methods=["GET", "HEAD"])
async def index(request: Request) -> Response:
    return await asset(request, "index.html")


@router.get("/assets/{path:path}")
async def asset(request: Request, path: str) -> Response:
    if (content := _files().get(path)) is None:
        raise GraphkilnError(Code.NOT_FOUND, f"the page has no file {path[:200]!r}")
    headers = {**_HEADERS, "ETag": f'"{hashlib.sha256(content).hexdigest()[:16]}"'}
    if request.headers.get("if-none-match") == headers["ETag"]:
        return Response(status_code=304, headers=headers)
    return Response(content, 200, headers, _TYPES.get(Path(path).suffix, "text/plain"))


@router.get("/docs")
async def docs() -> Response:
    return RedirectResponse("./#/api")


@router.get("/example.onnx")
def example() -> Response:
    from graphkiln_service.web.example import build

    return Response(build(), media_type="application/octet-stream")
