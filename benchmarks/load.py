"""The service's speed and memory: hits, misses, identical requests, and a large upload."""

import asyncio
import hashlib
import http.client
import json
import statistics
import tempfile
import threading
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import uvloop

import graphkiln
from benchmarks.cluster import Cluster, cluster
from benchmarks.measure import print_table
from benchmarks.workspace import Workspace
from examples.digits import build
from graphkiln.protocol.wire import Blob
from graphkiln.report import Summary
from graphkiln.runtime.manifest import digest_of
from graphkiln_workers.backend import open_backend
from graphkiln_workers.settings import Settings
from graphkiln_workers.store import notes
from graphkiln_workers.store.cache import Result
from graphkiln_workers.store.names import DEFAULT_TENANT, hashed

_JSON = {"Content-Type": "application/json"}
_CLIENTS, _SECONDS, _LARGE_MEGABYTES = 50, 10, 3000
_ENTRIES = 100, 10_000


def _new_model() -> bytes:
    model = build()
    model.doc_string = uuid.uuid4().hex
    return model.SerializeToString()


def _hit_milliseconds(url: str, body: str) -> float:
    connection, times = http.client.HTTPConnection(url.removeprefix("http://")), []
    for _ in range(500):
        started = time.perf_counter()
        connection.request("POST", "/v1/compilations", body, _JSON)
        assert json.load(connection.getresponse())["cache"] == "hit"
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)


async def _hits_a_second(url: str, body: str) -> float:
    """On bare sockets, so that the clients take little of the two cores."""
    head = f"POST /v1/compilations HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
    request, end = (
        f"{head}Content-Type: application/json\r\n\r\n{body}".encode(),
        time.monotonic() + _SECONDS,
    )

    async def client() -> int:
        reader, writer = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))
        count = 0
        while time.monotonic() < end:
            writer.write(request)
            headers = await reader.readuntil(b"\r\n\r\n")
            length = int(headers.partition(b"content-length: ")[2].split()[0])
            assert b'"cache":"hit"' in await reader.readexactly(length)
            count += 1
        writer.close()
        return count

    return sum(await asyncio.gather(*(client() for _ in range(_CLIENTS)))) / _SECONDS


def _miss_seconds(client: httpx.Client) -> float:
    times = []
    for _ in range(21):
        files, started = {"model": ("m.onnx", _new_model())}, time.perf_counter()
        done = client.post("/v1/compilations?wait=60", files=files).json()
        client.get(f"/v1/compilations/{done['id']}/bundle.zip").raise_for_status()
        times.append(time.perf_counter() - started)
        assert (done["cache"], done["summary"]["verdict"]) == ("miss", "verified")
    return statistics.median(times)


def _identical(client: httpx.Client) -> str:
    def attempts() -> float:
        return float(
            client.get("/metrics").text.partition("\ngraphkiln_attempts_total ")[2].split()[0]
        )

    def send(_: int) -> str:
        together.wait()
        done = client.post("/v1/compilations?wait=60", files={"model": ("m.onnx", model)}).json()
        assert done["state"] == "succeeded"
        return done["cache"]

    model, before, together = _new_model(), attempts(), threading.Barrier(100)
    with ThreadPoolExecutor(100) as pool:
        kinds = Counter(pool.map(send, range(100)))
    return f"{attempts() - before:g} ({', '.join(f'{n} {kind}' for kind, n in kinds.items())})"


def _upload_megabytes(client: httpx.Client, running: Cluster) -> float:
    block, digest = bytes(10**6), hashlib.sha256()
    for _ in range(_LARGE_MEGABYTES):
        digest.update(block)
    api = psutil.Process(running.apis[0].running.pid)
    Path(f"/proc/{api.pid}/clear_refs").write_text("5")  # This resets the peak.
    before, blocks = api.memory_info().rss, (block for _ in range(_LARGE_MEGABYTES))
    client.put(f"/v1/blobs/sha256:{digest.hexdigest()}", content=blocks).raise_for_status()
    peak = int(Path(f"/proc/{api.pid}/status").read_text().partition("VmHWM:")[2].split()[0])
    return (1024 * peak - before) / 1e6


async def _fill(running: Cluster, numbers: range, summary: Summary) -> list[str]:
    """Entries as a worker publishes them, with tiny files. Returns their models."""

    async def put(text: str) -> Blob:
        async def chunks() -> AsyncIterator[bytes]:
            yield text.encode()

        return await backend.blobs.put(DEFAULT_TENANT, chunks())

    async def publish(number: int) -> str:
        model, file, key = await put(f"model {number}"), await put(f"file {number}"), hashed(number)
        await notes.note(backend.blobs, DEFAULT_TENANT, key, model.digest, [model.digest])
        await notes.touch(backend.redis, DEFAULT_TENANT, [key])
        result = Result(files={"f": file.digest}, sizes={file.digest: file.size}, summary=summary)
        await backend.cache.publish(DEFAULT_TENANT, key, result)
        return model.digest

    async with open_backend(Settings(data_dir=running.data_dir), running.redis_url) as backend:
        return [await publish(number) for number in numbers]


def _by_entries(running: Cluster, client: httpx.Client, body: str) -> Iterator[list[object]]:
    def milliseconds(method: str, path: str, bodies: Sequence[object]) -> float:
        answers = [client.request(method, path, json=each).raise_for_status() for each in bodies]
        return 1000 * statistics.median(each.elapsed.total_seconds() for each in answers)

    summary = Summary(
        **client.post("/v1/compilations", content=body, headers=_JSON).json()["summary"]
    )
    figures, numbers = [], range(0)
    for entries in _ENTRIES:
        lacking = entries - client.get("/v1/cache").json()["results"]
        numbers = range(numbers.stop, numbers.stop + lacking)
        purges = [{"model": model} for model in asyncio.run(_fill(running, numbers, summary))[:21]]
        figures.append(
            (
                milliseconds("GET", "/v1/cache", [None] * 51),
                _hit_milliseconds(running.rest[0], body),
                milliseconds("POST", "/v1/cache/prune", [{}] * 51),
                milliseconds("POST", "/v1/cache/prune", purges),
            )
        )
    names = "statistics", "hit", "prune that finds nothing", "purge"
    for name, (few, many) in zip(names, zip(*figures, strict=True), strict=True):
        title = f"Median {name}, with {_ENTRIES[0]} entries and with {_ENTRIES[1]:,}, ms"
        yield [title, f"{few:.2f}, {many:.2f}"]


def _rows(workspace: Workspace, folder: Path) -> Iterator[list[object]]:
    (small := folder / "digits.onnx").write_bytes(_new_model())
    with (
        cluster(folder / "cluster") as running,
        graphkiln.Client(url := running.rest[0]) as compiler,
    ):
        limits = httpx.Limits(max_connections=200)
        client = httpx.Client(base_url=url, timeout=300, limits=limits, trust_env=False)
        yield ["Memory that a 3 GB upload adds, MB", round(_upload_megabytes(client, running))]
        for model in (workspace.model("minilm"), small):
            compiler.compile(model, folder / model.stem)
            body, size = json.dumps({"model": digest_of(model)}), model.stat().st_size / 1e6
            yield [
                f"Median hit for a model of {size:.2g} MB, ms",
                f"{_hit_milliseconds(url, body):.2f}",
            ]
        yield [
            f"Hits a second from {_CLIENTS} clients",
            round(uvloop.run(_hits_a_second(url, body))),
        ]
        yield ["Median miss, from upload to downloaded bundle, s", f"{_miss_seconds(client):.2f}"]
        yield ["Compiles for 100 identical requests at once", _identical(client)]
        yield from _by_entries(running, client, body)


def run(workspace: Workspace) -> None:
    """Print the table."""
    with tempfile.TemporaryDirectory(dir=workspace.folder) as scratch:
        print_table("The service under load", ("", "Measured"), _rows(workspace, Path(scratch)))
