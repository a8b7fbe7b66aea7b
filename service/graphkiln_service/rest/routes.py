"""The REST routes. Each is a thin call to the core; the docstrings are the OpenAPI descriptions."""

import asyncio
import contextlib
import functools
import urllib.parse
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST

from graphkiln.errors import Code, GraphkilnError, invalid_options
from graphkiln.options import Options
from graphkiln.protocol.wire import (
    MAX_LABEL,
    Compilation,
    CompilationPage,
    OptionCheck,
    OptionRefusal,
    TargetList,
)
from graphkiln_service.core.operations import DEFAULT_PAGE_SIZE, MAX_WAIT_SECONDS
from graphkiln_service.rest import archive, bodies, problems, schema, storage
from graphkiln_service.rest.callers import Tenant, TheCore, core_of, tenant_of
from graphkiln_service.rest.streaming import Transfer

Wait = Annotated[
    float,
    Query(description=f"Seconds to wait for the compile to finish, up to {MAX_WAIT_SECONDS}."),
]
FileName = Annotated[
    str | None, Query(max_length=MAX_LABEL, description="What a browser is to call the file.")
]

router = APIRouter(responses=schema.PROBLEMS)


@router.post(
    "/v1/compilations",
    tags=["compilations"],
    openapi_extra=schema.COMPILE_BODY,
    response_model=Compilation,
    response_description="The compile has finished: `state` says whether it succeeded.",
    responses={202: {"model": Compilation, "description": "The compile is queued or running."}},
)
async def compile(
    request: Request,
    wait: Wait = 0,
    idempotency_key: Annotated[
        str | None, Header(description="A repeat with the same key gets the same compilation.")
    ] = None,
) -> Response:
    """Compile a model, sent as a form or named by the digests of blobs."""
    # As dependencies, these two would take much of a hit's time.
    core, tenant = await core_of(request), await tenant_of(request)
    asked = await bodies.read_request(core, tenant, request)
    compilation = await core.submit(tenant, asked, wait, idempotency_key)
    status = 200 if compilation.state.finished else 202
    headers = {"Location": f"/v1/compilations/{compilation.id}"}
    return Response(compilation.model_dump_json(), status, headers, "application/json")


@router.get("/v1/compilations", tags=["compilations"])
async def list_compilations(
    core: TheCore, tenant: Tenant, page_size: int = DEFAULT_PAGE_SIZE, page_token: str | None = None
) -> CompilationPage:
    """List compilations, newest first."""
    return await core.page(tenant, page_size, page_token)


@router.get("/v1/compilations/{id}", tags=["compilations"])
async def get_compilation(core: TheCore, tenant: Tenant, id: str, wait: Wait = 0) -> Compilation:
    """Read a compilation, whatever its state."""
    return await core.get(tenant, id, wait)


@router.delete("/v1/compilations/{id}", tags=["compilations"], status_code=204)
async def delete_compilation(core: TheCore, tenant: Tenant, id: str) -> None:
    """Forget a compilation, cancelling it if it is unfinished. Its result stays in the cache."""
    await core.delete(tenant, id)


@router.post("/v1/compilations/{id}/cancel", tags=["compilations"])
async def cancel_compilation(core: TheCore, tenant: Tenant, id: str) -> Compilation:
    """Cancel a compilation. The compile stops unless another request shares it."""
    return await core.cancel(tenant, id)


@router.get(
    "/v1/compilations/{id}/events",
    tags=["compilations"],
    response_class=StreamingResponse,
    responses=schema.streams("text/event-stream"),
)
async def watch_compilation(core: TheCore, tenant: Tenant, id: str) -> Response:
    """Follow a compilation as server-sent events, each holding the whole of it, until it ends."""
    # Once the stream has begun, an unknown id could no longer be a 404.
    await core.get(tenant, id)

    async def events() -> AsyncIterator[str]:
        last = None
        try:
            async with contextlib.aclosing(core.watch(tenant, id)) as readings:
                async for now in readings:
                    yield ":\n\n" if now == last else f"data: {now.model_dump_json()}\n\n"
                    last = now
        except Exception as error:
            document = problems.problem(core.refuse(error))
            yield f"event: problem\ndata: {document.model_dump_json()}\n\n"

    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    return StreamingResponse(events(), headers=headers, media_type="text/event-stream")


@router.get(
    "/v1/compilations/{id}/files/{path:path}",
    tags=["results"],
    response_class=StreamingResponse,
    responses=schema.streams(storage.BYTES),
)
async def download_file(
    core: TheCore, tenant: Tenant, id: str, path: str, range: storage.Range = None
) -> Response:
    """Download one file of the result."""
    files = await core.result_files(tenant, id)
    if path not in files:
        message = f"the result has no file {path[:200]!r}: it has {', '.join(files)}"
        raise GraphkilnError(Code.NOT_FOUND, message)
    return await storage.send(core, tenant, files[path].digest, range)


@router.get(
    "/v1/compilations/{id}/bundle.zip",
    tags=["results"],
    response_class=StreamingResponse,
    responses=schema.streams("application/zip"),
)
async def download_bundle(
    core: TheCore, tenant: Tenant, id: str, name: FileName = None
) -> Response:
    """Download every file of the result."""
    files = await core.result_files(tenant, id)
    called = (
        f"filename*=UTF-8''{urllib.parse.quote(name, safe='')}" if name else 'filename="bundle.zip"'
    )
    return Transfer(
        archive.zipped(files, functools.partial(core.storage.open, tenant)),
        headers={"Content-Disposition": f"attachment; {called}"},
        media_type="application/zip",
    )


@router.head("/v1/compilations/{id}/bundle.zip", tags=["results"], response_class=Response)
async def has_bundle(core: TheCore, tenant: Tenant, id: str) -> None:
    """Answer 200 if the result is still stored, and 404 if it has left the cache."""
    await core.result_files(tenant, id)


@router.post("/v1/options/check", tags=["compilations"], openapi_extra=schema.json_body(Options))
async def check_options(tenant: Tenant, request: Request) -> OptionCheck:
    """Say what is wrong with each option, before any file is uploaded."""
    if not isinstance(values := await bodies.json_body(request), dict):
        raise invalid_options("options must be a JSON object")
    found = await asyncio.to_thread(Options.refusals, values)
    return OptionCheck(refusals=[OptionRefusal(option=name, reason=why) for name, why in found])


@router.get("/v1/targets", tags=["service"])
async def list_targets(core: TheCore, tenant: Tenant) -> TargetList:
    """List the targets that running workers offer."""
    return TargetList(targets=await core.targets())


@router.get("/healthz", tags=["service"])
async def health() -> dict[str, str]:
    """Answer for as long as the process runs."""
    return {"status": "ok"}


@router.get("/readyz", tags=["service"])
async def readiness(core: TheCore) -> dict[str, str]:
    """Answer 200 if Redis, the blob store and a worker are there, else 503 with the cause."""
    await core.check_ready()
    return {"status": "ok"}


@router.get(
    "/metrics", tags=["service"], response_class=Response, responses=schema.streams("text/plain")
)
async def metrics(core: TheCore) -> Response:
    """Metrics for Prometheus."""
    return Response(await core.metrics(), media_type=CONTENT_TYPE_LATEST)
