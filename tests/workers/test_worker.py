"""A worker and the records it shares, in this process on the embedded store."""

import asyncio

import pytest

from graphkiln import GraphkilnError
from graphkiln.protocol.wire import CompileRequest
from graphkiln.report import Summary, Tuning
from graphkiln_workers.backend import open_backend
from graphkiln_workers.jobs.records import Spec
from graphkiln_workers.process.tasks import in_background
from graphkiln_workers.settings import EMBEDDED_URL, Settings
from graphkiln_workers.store import tunings
from graphkiln_workers.store.cache import Result
from graphkiln_workers.worker import MAX_ATTEMPTS, work
from tests.service import models

KEY = "0123456789abcdef" * 4


@pytest.fixture
def run(tmp_path):
    """Run a scenario with a backend of its own."""
    settings = Settings(data_dir=tmp_path)

    async def opened(scenario):
        async with open_backend(settings, EMBEDDED_URL) as backend:
            await scenario(backend, settings)

    return lambda scenario: asyncio.run(opened(scenario))


async def put(backend, data, tenant="a"):
    async def chunks():
        yield data

    return await backend.blobs.put(tenant, chunks())


async def result(backend, data):
    blob = await put(backend, data)
    sizes = dict.fromkeys(["nodes_before", "nodes_after", "bytes_before", "bytes_after"], 1)
    summary = Summary(verdict="verified", target=None, seconds=1, **sizes)
    return Result(files={"f": blob.digest}, sizes={blob.digest: blob.size}, summary=summary)


async def until(read):
    async with asyncio.timeout(90):
        while not (value := await read()):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    return value


@pytest.mark.parametrize(
    ("lost", "state"), [(MAX_ATTEMPTS - 1, "succeeded"), (MAX_ATTEMPTS, "failed")]
)
def test_attempts_are_bounded(run, lost, state):
    async def scenario(backend, settings):
        async with in_background([work(backend, settings, "w", ["cpu:generic"])]):
            (member,) = await until(backend.registry.members)
            queue = member.announcement.offers[0].queue
            request = CompileRequest(model=(await put(backend, models.small())).digest)
            record = await backend.jobs.admit(
                "a", Spec(key=KEY, queue=queue, request=request), None
            )
            for number in range(lost):
                await backend.jobs.start("a", record.job, f"dead-{number}")
            # An attempt that a stopping worker gives back does not count.
            await backend.jobs.start("a", record.job, "stopping")
            await backend.jobs.give_back("a", record.job)

            async def finished():
                compilation = (await backend.jobs.read("a", record.compilation.id)).compilation
                return compilation.state.finished and compilation

            await backend.turns.advance("a", queue)
            assert (await until(finished)).state == state

    run(scenario)


def test_the_first_result_published_wins(run):
    async def scenario(backend, settings):
        first, second = await result(backend, b"1"), await result(backend, b"2")
        assert await backend.cache.publish("a", KEY, first) == first
        assert await backend.cache.publish("a", KEY, second) == first
        assert await backend.cache.find("a", KEY) == first

    run(scenario)


def test_a_request_that_just_missed_a_result_does_not_start_a_job(run):
    async def scenario(backend, settings):
        published = await backend.cache.publish("a", KEY, await result(backend, b"1"))
        spec = Spec(key=KEY, queue="q", request=CompileRequest(model=published.files["f"]))
        assert await backend.jobs.admit("a", spec, None) is None
        assert await backend.jobs.newest("a", 10) == []

    run(scenario)


def test_what_was_read_before_a_deletion_is_not_put_back_after_it(run):
    async def scenario(backend, settings):
        jobs, model = backend.jobs, (await put(backend, b"1")).digest
        spec = Spec(key=KEY, queue="q", request=CompileRequest(model=model))
        record = await jobs.admit("a", spec, None)
        id = record.compilation.id
        await jobs.leave("a", id, delete=False)
        cancelled = (await jobs.read("a", id)).compilation
        await jobs.leave("a", id, delete=True)

        await jobs.restore("a", cancelled, is_written=True)
        await jobs.readmit("a", id, "miss", record.job, spec, None)
        assert (await jobs.read("a", id), await jobs.newest("a", 10)) == (None, [])

    run(scenario)


def test_tenants_share_nothing(run):
    async def scenario(backend, settings):
        published = await backend.cache.publish("a", KEY, await result(backend, b"1"))
        digest = published.files["f"]
        spec = Spec(key=KEY[::-1], queue="q", request=CompileRequest(model=digest))
        record = await backend.jobs.admit("a", spec, None)

        assert await backend.cache.find("b", KEY) is None
        assert await backend.jobs.read("b", record.compilation.id) is None
        assert (await backend.jobs.admit("b", spec, None)).compilation.cache == "miss"
        tuning = Tuning(winner="w", candidates=[], untried=[], time_by_operator={})
        await tunings.remember(backend.blobs, "a", KEY, 1, tuning)
        assert [await tunings.recall(backend.blobs, t, KEY, 1) for t in "ab"] == [tuning, None]
        with pytest.raises(GraphkilnError, match="no blob"):
            await backend.blobs.open("b", digest)

    run(scenario)
