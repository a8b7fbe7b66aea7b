"""The REST routes for blobs, uploads in parts, and the cache."""

import re
from typing import Annotated

from fastapi import APIRouter, Header, Request, Response
from fastapi.responses import StreamingResponse

from graphkiln.errors import Code, GraphkilnError
from graphkiln.protocol.wire import Blob, CacheUsage, Pruned, PruneRequest, Upload
from graphkiln_service.core.operations import Core
from graphkiln_service.rest import bodies, problems, schema
from graphkiln_service.rest.callers import Tenant, TheCore
from graphkiln_service.rest.streaming import Transfer

BYTES = "application/octet-stream"

Range = Annotated[str | None, Header(description="`bytes=START-` resumes a download.")]

router = APIRouter(responses=schema.PROBLEMS)


@router.head("/v1/blobs/{digest}", tags=["blobs"], response_class=Response)
async def find_blob(core: TheCore, tenant: Tenant, digest: str) -> Response:
    """Ask whether a blob is stored."""
    if (size := await core.storage.size(tenant, digest)) is None:
        raise GraphkilnError(Code.NOT_FOUND, f"no blob {digest} is stored")
    return Response(headers=_blob_headers(digest, size), media_type=BYTES)


@router.put("/v1/blobs/{digest}", tags=["blobs"], status_code=201, openapi_extra=schema.BLOB_BODY)
async def upload_blob(core: TheCore, tenant: Tenant, digest: str, request: Request) -> Blob:
    """Store a file under its digest, `sha256:` and 64 hexadecimal digits."""
    return await core.storage.put(tenant, bodies.upload(core, request), digest)


@router.get(
    "/v1/blobs/{digest}",
    tags=["blobs"],
    response_class=StreamingResponse,
    responses=schema.streams(BYTES),
)
async def download_blob(
    core: TheCore, tenant: Tenant, digest: str, range: Range = None
) -> Response:
    """Download a blob."""
    return await send(core, tenant, digest, range)


@router.get("/v1/uploads/{digest}", tags=["blobs"])
async def get_upload(core: TheCore, tenant: Tenant, digest: str) -> Upload:
    """List the parts of a blob that have arrived."""
    return await core.storage.upload(tenant, digest)


@router.put(
    "/v1/uploads/{digest}/{part}", tags=["blobs"], status_code=204, openapi_extra=schema.BLOB_BODY
)
async def upload_part(
    core: TheCore, tenant: Tenant, digest: str, part: int, request: Request
) -> None:
    """Store one part of a blob, whole or not at all. Parts are numbered from 0."""
    await core.storage.put_part(tenant, digest, part, bodies.upload(core, request))


@router.post("/v1/uploads/{digest}", tags=["blobs"], status_code=201)
async def finish_upload(core: TheCore, tenant: Tenant, digest: str, parts: int) -> Blob:
    """Join this many parts into the blob."""
    return await core.storage.finish_upload(tenant, digest, parts)


@router.get("/v1/cache", tags=["cache"])
async def get_cache(core: TheCore, tenant: Tenant) -> CacheUsage:
    """How much the caller's tenant has stored."""
    return await core.storage.usage(tenant)


@router.post("/v1/cache/prune", tags=["cache"], openapi_extra=schema.json_body(PruneRequest))
async def prune_cache(core: TheCore, tenant: Tenant, request: Request) -> Pruned:
    """Remove the tenant's least recently used entries, or all of one model."""
    return await core.storage.prune(tenant, PruneRequest.parse(await bodies.json_body(request)))


async def send(core: Core, tenant: str, digest: str, wanted: str | None) -> Response:
    """Any other range than one to the end gets the whole blob, as HTTP allows."""
    match = re.fullmatch(r"bytes=([0-9]{1,18})-", wanted or "")
    try:
        download = await core.storage.open(tenant, digest, offset := int(match[1]) if match else 0)
    except GraphkilnError as error:
        if error.code != Code.INVALID_RANGE:
            raise
        size = await core.storage.size(tenant, digest)
        return problems.respond(core.refuse(error), "", {"Content-Range": f"bytes */{size or 0}"})
    headers = _blob_headers(digest, download.size - offset)
    if offset:
        headers["Content-Range"] = f"bytes {offset}-{download.size - 1}/{download.size}"
    return Transfer(download.chunks, 206 if offset else 200, headers, BYTES)


def _blob_headers(digest: str, size: int) -> dict[str, str]:
    # A blob is whatever someone uploaded, so a browser must not take it for a page.
    return {"Content-Length": str(size), "ETag": f'"{digest}"', "X-Content-Type-Options": "nosniff"}
