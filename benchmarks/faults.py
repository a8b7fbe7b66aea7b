"""The service while its parts fail, behind a busy tenant, and on malformed requests and models."""

import random
import re
import shutil
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import httpx
import onnx

from benchmarks import outages
from benchmarks.cluster import Cluster, cluster
from benchmarks.measure import print_table, spell
from benchmarks.workspace import Workspace
from examples.digits import build

_MUTANTS = 300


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
    return spell(ends)


def _schemathesis(url: str, folder: Path) -> str:
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{url}/openapi.json"]
    command += ["--checks", "not_a_server_error", "--max-examples", "50", "--seed", "0"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder, timeout=900)
    if done.returncode:
        print(done.stdout, file=sys.stderr)
    return re.findall(r"\d+ generated.*", done.stdout)[-1]


def _rows(folder: Path) -> Iterator[list[object]]:
    yield from outages.under_faults(folder)
    yield outages.behind_a_backlog(folder)
    with cluster(folder / "one") as running:
        client = httpx.Client(base_url=running.rest[0], timeout=100, trust_env=False)
        yield ["From a worker's death until its job runs again", _restart_seconds(running, client)]
        yield [f"{_MUTANTS} models with up to four bytes changed", _mutants(client)]
        yield ["Requests by schemathesis, checked for 5xx", _schemathesis(running.rest[0], folder)]


def run(workspace: Workspace) -> None:
    """Print the table. The logs stay in `faults` until the next run, to explain a lost job."""
    shutil.rmtree(folder := workspace.folder / "faults", ignore_errors=True)
    folder.mkdir()
    print_table("The service under faults", ("", "Measured"), _rows(folder))
