"""Background duties go on after a failure, and end when they are told to."""

import asyncio

from graphkiln_workers.jobs import queue
from graphkiln_workers.process import tasks
from tests.service.harness import outside_redis


def test_a_duty_that_calls_redis_ends_whenever_it_is_cancelled(monkeypatch):
    monkeypatch.setattr(tasks, "_CANCEL_SECONDS", 0.01)

    async def scenario(url):
        async with queue.connect(url) as redis:

            async def duty():
                while True:
                    await redis.set("a", "b")

            for steps in range(60):
                task = asyncio.create_task(tasks.persistently(duty))
                for _ in range(steps):
                    await asyncio.sleep(0)
                task.cancel()
                await asyncio.wait([task], timeout=10)
                assert task.cancelled()

    with outside_redis() as (url, _):
        asyncio.run(scenario(url))


def test_a_duty_that_fails_starts_again(monkeypatch, caplog):
    monkeypatch.setattr(tasks, "_AGAIN_SECONDS", 0)
    divisors = [1, 0]

    async def duty():
        divmod(1, divisors.pop())

    asyncio.run(tasks.persistently(duty))
    assert (divisors, "ZeroDivisionError" in caplog.text) == ([], True)
