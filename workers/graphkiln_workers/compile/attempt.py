"""One attempt at a job: fetch its files, compile them in a child, publish the result."""

import asyncio
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from graphkiln.errors import GraphkilnError
from graphkiln.options import Options
from graphkiln.report import Report
from graphkiln.runtime.manifest import MANIFEST, REPORT, Manifest, digest_of, files_in
from graphkiln_workers.backend import Backend
from graphkiln_workers.compile import messages
from graphkiln_workers.compile.isolation import Compiler, Limits, OnPhase
from graphkiln_workers.jobs.records import Spec
from graphkiln_workers.jobs.registry import Offer
from graphkiln_workers.store import graphs, inventory, tunings
from graphkiln_workers.store.cache import Result
from graphkiln_workers.store.names import hashed

# Every model is compiled under this name, so that what its sender called it cannot matter.
MODEL_NAME = "model.onnx"


@dataclass(frozen=True, kw_only=True)
class Resources:
    """What a worker gives to each attempt."""

    backend: Backend
    compiler: Compiler
    limits: Limits
    model_limits: messages.ModelLimits
    scratch: Path


@dataclass(frozen=True, kw_only=True)
class Job:
    """A job that a worker has taken, for one of its offers."""

    tenant: str
    id: str
    spec: Spec
    offer: Offer


async def attempt(job: Job, resources: Resources, on_phase: OnPhase) -> Result:
    """Compile the job's model and publish the result, unless that is published already."""
    tenant, spec, backend, compiler = job.tenant, job.spec, resources.backend, resources.compiler
    # A job is delivered again if its worker died between publishing and saying so.
    request, may_reuse = spec.request, not spec.request.no_cache
    if may_reuse and (published := await backend.cache.find(tenant, spec.key)):
        return published

    root = Path(tempfile.mkdtemp(dir=resources.scratch))
    model, folder = root / "input" / MODEL_NAME, root / "output"
    data = {model.parent / place: digest for place, digest in request.files.items()}
    samples = {root / f"sample-{n}.npz": digest for n, digest in enumerate(request.samples, 1)}
    try:
        await on_phase("fetch")
        for path, digest in {model: request.model, **data, **samples}.items():
            await backend.blobs.get_file(tenant, digest, path)

        folder.mkdir()
        options, key, earlier = Options.parse(request.options), None, None
        submission = messages.Submission(
            model=model,
            options=request.options,
            samples=list(samples),
            limits=resources.model_limits,
        )
        if options.tune and (found := await compiler.tuning_key(submission, resources.limits)):
            key = hashed(found, job.offer.fingerprint)
        if key is not None and may_reuse:
            earlier = await tunings.recall(backend.blobs, tenant, key, options.tune_seconds)
        graph_key = graphs.key(tenant, request, options, job.offer.compiler_version)
        cached = None
        if may_reuse:
            cached = await graphs.fetch(backend.blobs, tenant, graph_key, root / "cached")
        asked = messages.Compile(
            submission=submission, folder=folder, earlier_tuning=earlier, cached_graph=cached
        )
        summary = await compiler.compile(asked, resources.limits, on_phase)

        await on_phase("store")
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
    """A library's text may quote our folders, which are no business of the caller's."""
    for folder in folders:
        message = message.replace(f"{folder}/", "")
    return message
