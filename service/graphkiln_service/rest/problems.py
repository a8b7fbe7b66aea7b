"""Every failure of a REST request as an RFC 9457 problem document."""

from collections.abc import Iterator, Mapping
from http import HTTPMethod, HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from obstore.exceptions import BaseError as StoreError
from redis.exceptions import RedisError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Match

from graphkiln.errors import Code, GraphkilnError, invalid_request
from graphkiln.protocol.wire import Problem, malformed
from graphkiln_service.core.operations import Core
from graphkiln_service.status import RETRY_SECONDS, status_of

MEDIA_TYPE = "application/problem+json"

# Starlette handles `Exception` apart, and logs it as a crash, so what is foreseen is named too.
_HANDLED = (
    GraphkilnError,
    HTTPException,
    RequestValidationError,
    ClientDisconnect,
    RedisError,
    StoreError,
    OSError,
    Exception,
)


def install(app: FastAPI, core: Core) -> None:
    async def handle(request: Request, error: Exception) -> Response:
        refusal = core.refuse(_translate(request, error))
        is_unknown_method = refusal.code == Code.METHOD_NOT_ALLOWED
        headers = {"Allow": ", ".join(_methods(app, request))} if is_unknown_method else {}
        return respond(refusal, request.scope["path"], headers)

    for kind in _HANDLED:
        app.add_exception_handler(kind, handle)


def _methods(app: FastAPI, request: Request) -> Iterator[str]:
    """Those of every route for the path. The framework names only the first route's."""
    for method in sorted(HTTPMethod):
        scope = {**request.scope, "method": method.value}
        if any(route.matches(scope)[0] == Match.FULL for route in app.routes):
            yield method.value


def problem(error: GraphkilnError) -> Problem:
    status = HTTPStatus(status_of(error.code).http)
    return Problem(title=status.phrase, status=status, detail=error.message, code=error.code)


def _translate(request: Request, error: Exception) -> Exception:
    """Give the framework's own errors our codes."""
    if isinstance(error, RuntimeError) and isinstance(error.__cause__, Exception):
        return error.__cause__  # Starlette wraps what is raised once an answer has begun.
    if isinstance(error, RequestValidationError):
        return malformed(error.errors())
    if isinstance(error, ClientDisconnect):
        return invalid_request("the request ended before its body did")
    if not isinstance(error, HTTPException):
        return error
    path = request.scope["path"][:200]
    if error.status_code == HTTPStatus.NOT_FOUND:
        return GraphkilnError(Code.NOT_FOUND, f"no route {path!r}: they are listed at /docs")
    if error.status_code == HTTPStatus.METHOD_NOT_ALLOWED:
        return GraphkilnError(Code.METHOD_NOT_ALLOWED, f"{path!r} does not take {request.method}")
    return invalid_request(error.detail)


def respond(error: GraphkilnError, path: str, headers: Mapping[str, str] = {}) -> Response:
    document = problem(error)
    if error.code in RETRY_SECONDS:
        headers = {**headers, "Retry-After": str(RETRY_SECONDS[error.code])}
    if error.code == Code.UNAUTHENTICATED:
        headers = {**headers, "WWW-Authenticate": "Bearer"}
    if path.startswith("/v2"):  # The Open Inference Protocol's clients read `error`.
        return JSONResponse({"error": error.message, **dict(document)}, document.status, headers)
    return Response(document.model_dump_json(), document.status, headers, MEDIA_TYPE)
