"""The service while workers are killed and Redis restarts, and on malformed requests and models."""

import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import onnx

import graphkiln
from benchmarks.cluster import Cluster, cluster
from benchmarks.measure import print_table
from benchmarks.workspace import Workspace
from examples.digits import build

_JOBS, _CLIENTS, _MUTANTS, _JOB_SECONDS = 200, 8, 300, 240
_OPTIONS = ({}, {"segments": 2}, {"threads": 1}, {"memory_budget": "1MB"})


def _job(number: int, running: Cluster, folder: Path) -> str:
    """One in five repeats a model, and one in ten sends a broken one."""
    factor, is_broken = number - (number % 5 == 4), number % 10 == 7
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 18]> g (float[4] x) => (float[4] y) '
        f"<float k = {{{factor}}}> {{ a = Sin(x) b = Identity(a) y = Mul(b, k) }}"
    ).SerializeToString()
    (path := folder / f"{number}.onnx").write_bytes(model[: -20 if is_broken else None])
    url, x = [*running.rest, *running.grpc][number % 4], np.arange(4, dtype=np.float32)
    try:
        with graphkiln.Client(url, timeout=_JOB_SECONDS) as client:
            client.compile(path, out := folder / str(number), **_OPTIONS[factor // 5 % 4])
    except graphkiln.GraphkilnError as error:
        return "rightly refused" if is_broken and error.code == "invalid_model" else error.message
    (y,) = graphkiln.load_session(out, threads=1).run(None, {"x": x})
    return "right" if np.allclose(y, factor * np.sin(x), 1e-5) else "wrong"


def _under_faults(running: Cluster, folder: Path) -> list[object]:
    done, rng, faults = threading.Event(), random.Random(0), Counter[str]()

    def disturb() -> None:
        while not done.wait(rng.uniform(1, 3)):
            is_redis = faults.total() % 3 == 1
            victim = running.redis if is_redis else rng.choice(running.workers)
            victim.kill()
            time.sleep(0.5)
            victim.start()
            faults["kills of Redis" if is_redis else "kills of a worker"] += 1

    with ThreadPoolExecutor(_CLIENTS + 1) as pool:
        disturbing = pool.submit(disturb)
        try:
            ends = Counter(pool.map(lambda number: _job(number, running, folder), range(_JOBS)))
        finally:
            done.set()
            disturbing.result()
    return [f"{_JOBS} jobs, with {_spell(faults)}", _spell(ends)]


def _restart_seconds(running: Cluster, client: httpx.Client) -> str:
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 18]> g (float[4] x) => (float[4] y) '
        "<int64 n = {4000000000000}, bool go = {1}> { y = Loop(n, go, x) <body = s (int64 i, "
        "bool on, float[4] v) => (bool c, float[4] w) { c = Identity(on) w = Neg(v) }> }"
    )

    def attempts() -> str:
        return client.get("/metrics").text.partition("\ngraphkiln_attempts_total ")[2].split()[0]

    id = client.post("/v1/compilations", files={"model": ("m", model.SerializeToString())}).json()[
        "id"
    ]
    time.sleep(2)
    before, killed = attempts(), time.monotonic()
    running.workers[0].kill()
    running.workers[0].start()
    while attempts() == before and time.monotonic() - killed < 60:
        time.sleep(0.05)
    seconds = time.monotonic() - killed
    client.post(f"/v1/compilations/{id}/cancel")
    return f"{seconds:.1f} s"


def _mutants(client: httpx.Client) -> str:
    original, rng, ends = build().SerializeToString(), random.Random(0), Counter[str]()
    for _ in range(_MUTANTS):
        data = bytearray(original)
        for _ in range(rng.randint(1, 4)):  # The graph's structure is at both ends of the file.
            at = rng.randrange(1200) if rng.random() < 0.8 else len(data) - 1 - rng.randrange(150)
            data[at] = rng.choice([rng.randrange(256), data[at] ^ 1, (data[at] + 1) % 256])
        done = client.post("/v1/compilations?wait=60", files={"model": ("m", bytes(data))}).json()
        error = done.get("error") or {}
        if error.get("code") in ("internal", "compile_failed"):
            print(error["message"], file=sys.stderr)
        ends[error.get("code") or done["state"]] += 1
    return _spell(ends)


def _schemathesis(url: str, folder: Path) -> str:
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{url}/openapi.json"]
    command += ["--checks", "not_a_server_error", "--max-examples", "50", "--seed", "0"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder, timeout=900)
    if done.returncode:
        print(done.stdout, file=sys.stderr)
    return re.findall(r"\d+ generated.*", done.stdout)[-1]


def _spell(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common())


def _rows(folder: Path) -> Iterator[list[object]]:
    with cluster(folder / "two", apis=2, workers=2) as running:
        yield _under_faults(running, folder)
    with cluster(folder / "one") as running:
        client = httpx.Client(base_url=running.rest[0], timeout=100, trust_env=False)
        yield ["From a worker's death until its job runs again", _restart_seconds(running, client)]
        yield [f"{_MUTANTS} models with up to four bytes changed", _mutants(client)]
        yield ["Requests by schemathesis, checked for 5xx", _schemathesis(running.rest[0], folder)]


def run(workspace: Workspace) -> None:
    """Print the table."""
    with tempfile.TemporaryDirectory(dir=workspace.folder) as scratch:
        print_table("The service under faults", ("", "Measured"), _rows(Path(scratch)))
