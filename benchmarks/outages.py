"""Jobs of several tenants while everything but the API fails, and behind another's backlog."""

import contextlib
import itertools
import random
import signal
import statistics
import subprocess
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

import numpy as np
import onnx
import psutil
import redis

import graphkiln
from benchmarks import seaweed
from benchmarks.cluster import Cluster, cluster
from benchmarks.measure import spell
from benchmarks.workspace import ROOT
from examples.digits import build
from graphkiln.client.rest import RestTransport
from graphkiln.client.rpc import GrpcTransport
from graphkiln.client.transport import Link, Transport
from graphkiln.protocol.digests import Hasher
from graphkiln.protocol.wire import Compilation, CompileRequest

_JOBS, _WARMING, _CLIENTS, _BACKLOG = 600, 120, 12, 200
_TENANTS = "red", "green", "blue"
# For a job to end, and for a call to be answered.
_JOB_SECONDS, _CALL_SECONDS = 600, 120
# Most jobs leave out the race and the C compiler, which would take the time of many others.
_BRIEF = {"measure": False, "native": False}
_OPTIONS = ({}, _BRIEF | {"segments": 2}, _BRIEF | {"memory_budget": "1MB"}, *[_BRIEF] * 17)

T = TypeVar("T")


def _connect(url: str, key: str) -> Transport:
    address, link = urlsplit(url), Link(api_key=key)
    if address.scheme == "grpc":
        return GrpcTransport(address.hostname, address.port, link)
    return RestTransport(url, link)


def _again(call: Callable[[], T]) -> T:
    """As a pipeline would, on being told to try again."""
    deadline = time.monotonic() + _CALL_SECONDS
    while True:
        try:
            return call()
        except graphkiln.GraphkilnError as error:
            if error.code != "unavailable" or time.monotonic() > deadline:
                raise
        time.sleep(0.5)


def _submit(api: Transport, model: bytes, options: dict[str, object]) -> Compilation:
    (hasher := Hasher()).update(model)
    _again(lambda: api.upload(hasher.digest, iter([model])))
    return _again(lambda: api.submit(CompileRequest(model=hasher.digest, options=options)))


def _outcome(api: Transport, found: Compilation) -> Compilation:
    """Nothing is submitted again, as `Client` would do, so a job that is lost shows."""
    deadline, id = time.monotonic() + _JOB_SECONDS, found.id
    while not found.state.finished and time.monotonic() < deadline:
        found = _again(lambda: api.get(id, 20))
    return found


def _job(number: int, api: Transport, folder: Path) -> str:
    """One in five repeats a model of its tenant, and one in fifty sends a broken one."""
    factor, is_broken = number - len(_TENANTS) * (number % 5 == 4), number % 50 == 7
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 18]> g (float[4] x) => (float[4] y) '
        f"<float k = {{{factor}}}> {{ a = Sin(x) b = Identity(a) y = Mul(b, k) }}"
    ).SerializeToString()
    options, x = _OPTIONS[factor // 7 % len(_OPTIONS)], np.arange(4, dtype=np.float32)
    try:
        id = _outcome(api, _submit(api, model[: -20 if is_broken else None], options)).id
        done = _again(lambda: api.get(id, 0))
        for place, digest in done.files.items():
            (path := folder / str(number) / place).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(_again(lambda digest=digest: b"".join(api.download(digest))))
    except graphkiln.GraphkilnError as error:
        return f"lost ({error.code}: {error.message})"
    if done.error:
        is_right = is_broken and done.error.code == "invalid_model"
        return "rightly refused" if is_right else f"lost ({done.error.message})"
    if not done.files:
        return f"lost ({done.state})"
    (y,) = graphkiln.load_session(folder / str(number), threads=1).run(None, {"x": x})
    return "right" if np.allclose(y, factor * np.sin(x), 1e-5) else "wrong"


def _freeze(process: subprocess.Popen[bytes], seconds: float) -> None:
    process.send_signal(signal.SIGSTOP)
    time.sleep(seconds)
    process.send_signal(signal.SIGCONT)


def _disturb(running: Cluster, store: seaweed.Seaweed, done: threading.Event) -> Counter[str]:
    rng, counts = random.Random(0), Counter[str]()

    def flush() -> None:
        with redis.Redis.from_url(running.redis_url) as client:
            client.flushall()

    faults: dict[str, Callable[[], None]] = {
        "kills of a worker": lambda: rng.choice(running.workers).restart(),
        "flushes of Redis": flush,
        "frozen workers": lambda: _freeze(rng.choice(running.workers).running, 12),
        "kills of Redis": running.redis.restart,
        "stalls of the store": lambda: _freeze(store.process, rng.choice((3, 12, 36))),
    }
    for name in itertools.cycle(faults):
        if done.wait(rng.uniform(4, 12)):
            return counts
        faults[name]()
        counts[name] += 1
    raise AssertionError


def _holdings(running: Cluster) -> list[tuple[float, int]]:
    """Each API's megabytes and descriptors, once its callers and its idle connections have gone."""
    time.sleep(35)
    apis = [psutil.Process(api.running.pid) for api in running.apis]
    return [(api.memory_info().rss / 1e6, api.num_fds()) for api in apis]


def under_faults(folder: Path) -> Iterator[list[object]]:
    """Two API processes and two workers, with SeaweedFS as the store."""
    subprocess.run(["make", "--silent", "tools"], cwd=ROOT, check=True)
    (folder / "s3").mkdir()
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(
            seaweed.Seaweed(ROOT / ".devices/tools/bin/weed", folder / "s3")
        )
        seaweed.with_bucket(store.endpoint)
        variables = seaweed.variables_for(store.endpoint)
        running = stack.enter_context(cluster(folder / "two", 2, 2, variables))
        keys, urls = list(map(running.new_key, _TENANTS)), [*running.rest, *running.grpc]
        pool = stack.enter_context(ThreadPoolExecutor(_CLIENTS + 1))

        def job(number: int) -> str:
            api = _connect(urls[number % len(urls)], keys[number % len(keys)])
            with contextlib.closing(api):
                return _job(number, api, folder)

        time.sleep(3)  # Until every API asks for a key.
        for end in pool.map(job, range(_JOBS, _JOBS + _WARMING)):
            assert end in ("right", "rightly refused"), f"before any fault, a job was {end}"
        before, done = _holdings(running), threading.Event()
        disturbing = pool.submit(_disturb, running, store, done)
        try:
            ends = Counter(pool.map(job, range(_JOBS)))
        finally:
            done.set()
        yield [f"{_JOBS:,} jobs of three tenants", spell(ends)]
        yield ["Faults meanwhile", ", ".join(f"{k}: {n}" for k, n in disturbing.result().items())]
        pairs = list(zip(before, _holdings(running), strict=True))
    for index, what in enumerate(("memory, MB", "descriptors")):
        changes = (f"{warm[index]:.0f} to {last[index]:.0f}" for warm, last in pairs)
        yield [f"Each API's {what}, once warm and afterwards", "; ".join(changes)]


def behind_a_backlog(folder: Path) -> list[object]:
    """One worker, and the digit classifier with default options."""

    def submitted(api: Transport) -> Compilation:
        model = build()
        model.doc_string = uuid.uuid4().hex
        return _submit(api, model.SerializeToString(), {})

    def seconds() -> list[float]:
        times = []
        for _ in range(9):
            time.sleep(rng.random())
            started = time.perf_counter()
            assert _outcome(own, submitted(own)).state == "succeeded"
            times.append(time.perf_counter() - started)
        return times

    with cluster(folder / "turns") as running:
        own, other = (_connect(running.rest[0], running.new_key(name)) for name in _TENANTS[:2])
        time.sleep(3)
        rng = random.Random(0)
        idle = statistics.median(seconds())
        last = [submitted(other) for _ in range(_BACKLOG + 50)][-_BACKLOG]
        behind = seconds()
        assert other.get(last.id, 0).state == "queued"
    ratios = f"{statistics.median(behind) / idle:.1f}x, at worst {max(behind) / idle:.1f}x"
    return [f"A job behind another tenant's {_BACKLOG}, over its {idle:.2f} s when idle", ratios]
