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
from collections.abc import Iterator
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
from graphkiln.runtime.manifest import digest_of

_JSON = {"Content-Type": "application/json"}
_CLIENTS, _SECONDS, _LARGE_MEGABYTES = 50, 10, 3000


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


def run(workspace: Workspace) -> None:
    """Print the table."""
    with tempfile.TemporaryDirectory(dir=workspace.folder) as scratch:
        print_table("The service under load", ("", "Measured"), _rows(workspace, Path(scratch)))
