"""Portable graphs, kept apart from bundles so that a compile for another target starts from one."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel

from graphkiln.errors import GraphkilnError
from graphkiln.options import Options
from graphkiln.protocol.wire import CompileRequest, Digest
from graphkiln.runtime.manifest import DUMPS, PORTABLE, REPORT
from graphkiln_workers.store.blobs import BlobStore
from graphkiln_workers.store.names import hashed, store_path


class _Record(BaseModel):
    """The graph's files, and the report of a compile, which says how the graph was made."""

    files: dict[str, Digest]


def key(tenant: str, request: CompileRequest, options: Options, compiler_version: str) -> str:
    """Name all that decides the portable graph and its part of the report."""
    # Fusion groups count their bytes on the first sample.
    samples = request.samples[:1] if options.fuse_groups else []
    spelled = options.for_graph().canonical()
    return hashed(tenant, request.model, request.contents, samples, spelled, compiler_version)


async def fetch(blobs: BlobStore, tenant: str, key: str, folder: Path) -> Path | None:
    """Copy the graph into the new `folder` and return that, if all of it is still stored."""
    if (record := await blobs.load(path(tenant, key), _Record)) is None:
        return None
    try:
        for place, digest in record.files.items():
            await blobs.get_file(tenant, digest, folder / place)
    except GraphkilnError:
        shutil.rmtree(folder, ignore_errors=True)
        return None
    return folder


async def remember(blobs: BlobStore, tenant: str, key: str, result: Mapping[str, str]) -> None:
    """Note which of a result's files, which are stored, make the graph."""
    own = {p: d for p, d in result.items() if p.startswith((PORTABLE, REPORT, f"{DUMPS}/"))}
    await blobs.save(path(tenant, key), _Record(files=own))


def path(tenant: str, key: str) -> str:
    return store_path(tenant, "graphs", key[:2], f"{key}.json")
