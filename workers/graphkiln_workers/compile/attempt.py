"""One attempt at a job: fetch its files, compile them in a child, publish the result."""

import asyncio
import shutil
import tempfile
from pathlib import Path

from graphkiln.errors import GraphkilnError
from graphkiln.options import Options
from graphkiln.report import Report
from graphkiln.runtime.manifest import MANIFEST, REPORT, Manifest, digest_of, files_in
from graphkiln_workers.backend import Backend
from graphkiln_workers.compile.isolation import Compiler, Limits, OnStage
from graphkiln_workers.jobs.records import Spec
from graphkiln_workers.store import graphs, inventory, tunings
from graphkiln_workers.store.cache import Result

# Every model is compiled under this name, so that what its sender called it cannot matter.
MODEL_NAME = "model.onnx"


async def attempt(
    backend: Backend,
    compiler: Compiler,
    limits: Limits,
    scratch: Path,
    tenant: str,
    spec: Spec,
    compiler_version: str,
    on_stage: OnStage,
) -> Result:
    # A job is delivered again if its worker died between publishing and saying so.
    request, may_reuse = spec.request, not spec.request.no_cache
    if may_reuse and (published := await backend.cache.find(tenant, spec.key)):
        return published

    root = Path(tempfile.mkdtemp(dir=scratch))
    model, folder = root / "input" / MODEL_NAME, root / "output"
    data = {model.parent / place: digest for place, digest in request.files.items()}
    samples = {root / f"sample-{n}.npz": digest for n, digest in enumerate(request.samples, 1)}
    try:
        await on_stage("fetch")
        for path, digest in {model: request.model, **data, **samples}.items():
            await backend.blobs.get_file(tenant, digest, path)

        folder.mkdir()
        options, key, earlier = Options.parse(request.options), None, None
        if options.tune:
            key = await compiler.tuning_key(model, request.options, list(samples), limits)
        if key is not None and may_reuse:
            earlier = await tunings.recall(backend.blobs, tenant, key, options.tune_seconds)
        graph_key = graphs.key(tenant, request, options, compiler_version)
        cached = (
            await graphs.fetch(backend.blobs, tenant, graph_key, root / "cached")
            if may_reuse
            else None
        )
        summary = await compiler.compile(
            model, folder, request.options, list(samples), limits, on_stage, earlier, cached
        )

        await on_stage("store")
        digests = await asyncio.to_thread(_digests, folder)
        hints = [graphs.path(tenant, graph_key), *([tunings.path(tenant, key)] if key else [])]
        belongings = [*request.blobs(), *digests.values()]
        await inventory.note(backend.blobs, tenant, spec.key, request.model, belongings, hints)
        if key is not None:
            tuning = Report.model_validate_json((folder / REPORT).read_bytes()).tuning
            if tuning is not None and not tuning.reused:
                await tunings.remember(backend.blobs, tenant, key, options.tune_seconds, tuning)
        stored = [await backend.blobs.put_file(tenant, folder / p, d) for p, d in digests.items()]
        await graphs.remember(backend.blobs, tenant, graph_key, digests)
    except GraphkilnError as error:
        raise GraphkilnError(error.code, _without(error.message, model.parent, root)) from None
    finally:
        await asyncio.to_thread(shutil.rmtree, root, ignore_errors=True)

    result = Result(
        files=digests,
        sizes={blob.digest: blob.size for blob in stored},
        summary=summary,
    )
    return await backend.cache.publish(tenant, spec.key, result, replace=request.no_cache)


def _digests(folder: Path) -> dict[str, str]:
    known = Manifest.read(folder).files if (folder / MANIFEST).exists() else {}
    return {place: known.get(place) or digest_of(folder / place) for place in files_in(folder)}


def _without(message: str, *folders: Path) -> str:
    """Make a message fit to send: a library's text may quote our folders, or not be Unicode."""
    for folder in folders:
        message = message.replace(f"{folder}/", "")
    return message.encode(errors="backslashreplace").decode()
