"""One attempt at a job: fetch its files, compile them in a child, publish the result."""

import asyncio
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from graphkiln import paths
from graphkiln.driver.resources import Limits
from graphkiln.errors import GraphkilnError, invalid_request
from graphkiln.options import Options
from graphkiln.report import Report, Summary
from graphkiln.runtime.manifest import MANIFEST, REPORT, Manifest, digest_of, files_in, listed_files
from graphkiln_workers.backend import Backend
from graphkiln_workers.compile import messages
from graphkiln_workers.compile.isolation import Compiler, OnPhase
from graphkiln_workers.jobs.records import Spec
from graphkiln_workers.jobs.registry import Offer
from graphkiln_workers.store import graphs, notes, provenance, tunings
from graphkiln_workers.store.cache import Result
from graphkiln_workers.store.names import hashed

# Every model is compiled under this name, so that what its sender called it cannot matter.
MODEL_NAME = "model.onnx"
_FOLDER_NAME = "folder"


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

    # The API has checked these, but they came by way of Redis.
    if fault := paths.find_fault([*request.files, request.model_path or MODEL_NAME]):
        raise invalid_request(f"files: {fault}")

    root = Path(tempfile.mkdtemp(dir=resources.scratch))
    home, folder = root / _FOLDER_NAME, root / "output"
    model = home / (request.model_path or MODEL_NAME)
    data = {home / place: digest for place, digest in request.files.items()}
    samples = {root / f"sample-{n}.npz": digest for n, digest in enumerate(request.samples, 1)}
    try:
        await on_phase("fetch")
        for path, digest in {model: request.model, **data, **samples}.items():
            await backend.blobs.get_file(tenant, digest, path)

        folder.mkdir()
        options, key, earlier = Options.parse(request.options), None, None
        submission = messages.Submission(
            model=home if request.model_path else model,
            options=request.options,
            samples=list(samples),
            limits=resources.model_limits,
        )
        place, limits = await compiler.workplace(tenant, root), resources.limits
        if options.tune and (found := await compiler.tuning_key(place, submission, limits)):
            key = hashed(found, job.offer.fingerprint)
        if key is not None and may_reuse:
            earlier = await tunings.recall(backend.blobs, tenant, key, options.tune_seconds)
        graph_key = graphs.key(tenant, request, options, job.offer.compiler_version)
        cached = None
        if may_reuse:
            cached = await graphs.fetch(backend.blobs, tenant, graph_key, root / "cached")
        asked = messages.Compile(
            workplace=place,
            submission=submission,
            folder=folder,
            earlier_tuning=earlier,
            cached_graph=cached,
        )
        summary = await compiler.compile(asked, limits, on_phase)

        await on_phase("store")
        digests = await asyncio.to_thread(_digests, folder)
        made = _Made(folder, digests, summary, graph_key, key, options.tune_seconds)
        # The compile is not done again for an outage.
        return await backend.outlasting(lambda: _publish(backend, job, made))
    except GraphkilnError as error:
        raise GraphkilnError(error.code, _without(error.message, home, root)) from None
    finally:
        await asyncio.to_thread(shutil.rmtree, root, ignore_errors=True)


@dataclass(frozen=True)
class _Made:
    folder: Path
    digests: dict[str, str]
    summary: Summary
    graph_key: str
    tuning_key: str | None
    tune_seconds: float


async def _publish(backend: Backend, job: Job, made: _Made) -> Result:
    """Each step can be done again."""
    tenant, request, blobs, digests = job.tenant, job.spec.request, backend.blobs, made.digests
    hints = [graphs.path(tenant, made.graph_key)]
    if key := made.tuning_key:
        hints.append(tunings.path(tenant, key))
    if MANIFEST in digests:
        hints.append(provenance.path(tenant, digests[MANIFEST]))
        await provenance.vouch(blobs, tenant, digests[MANIFEST])
    own = [*request.blobs(), *digests.values()]
    await notes.note(blobs, tenant, job.spec.key, request.model, own, hints, request.other_graphs)
    report = Report.model_validate_json((made.folder / REPORT).read_bytes())
    if key and report.tuning and not (report.tuning.reused or report.is_provisional):
        await tunings.remember(blobs, tenant, key, made.tune_seconds, report.tuning)
    stored = [await blobs.put_file(tenant, made.folder / path, d) for path, d in digests.items()]
    if not report.models:
        await graphs.remember(blobs, tenant, made.graph_key, digests)
    result = Result(
        files=digests,
        sizes={blob.digest: blob.size for blob in stored},
        summary=made.summary,
        is_provisional=report.is_provisional,
    )
    return await backend.cache.publish(tenant, job.spec.key, result, replace=request.no_cache)


def _digests(folder: Path) -> dict[str, str]:
    known = listed_files(Manifest.read_all(folder)) if (folder / MANIFEST).exists() else {}
    return {place: known.get(place) or digest_of(folder / place) for place in files_in(folder)}


def _without(message: str, *folders: Path) -> str:
    """A library's text may quote our folders, which are no business of the caller's."""
    for folder in folders:
        message = message.replace(f"{folder}/", "")
    return message
