"""Real Redis, API and worker processes on loopback, that can be killed and started again."""

import contextlib
import functools
import os
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import httpx

from benchmarks.workspace import graphkiln_command


def free_ports(count: int) -> list[int]:
    """All are held at once, or the system could give the same one twice."""
    with contextlib.ExitStack() as held:
        probes = (held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count))
        return [probe.getsockname()[1] for probe in probes]


class Process:
    def __init__(self, command: list[str], log: Path, variables: Mapping[str, str]) -> None:
        self._command, self._log, self._variables = command, log, variables
        self.start()

    def start(self) -> None:
        with self._log.open("a") as log:
            self.running = subprocess.Popen(
                self._command, stdout=log, stderr=log, env=self._variables
            )

    def restart(self) -> None:
        self.kill()
        time.sleep(0.5)
        self.start()

    def kill(self) -> None:
        self.running.kill()
        self.running.wait()


class Cluster:
    def __init__(self, folder: Path, apis: int, workers: int, given: Mapping[str, str]) -> None:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("GRAPHKILN_")}
        self._variables = {**inherited, **given, "GRAPHKILN_DATA_DIR": str(folder / "data")}
        start = functools.partial(Process, log=folder / "log", variables=self._variables)
        port, *others = free_ports(1 + 2 * apis)
        self.redis_url, self.data_dir = f"redis://127.0.0.1:{port}", folder / "data"
        storing = ["--appendonly", "yes", "--save", "", "--dir", str(folder)]
        self.redis = start(["redis-server", "--bind", "127.0.0.1", "--port", str(port), *storing])
        time.sleep(0.3)
        shared = ["--redis-url", self.redis_url]
        ports = list(zip(others[::2], others[1::2], strict=True))
        self.rest = [f"http://127.0.0.1:{rest}" for rest, _ in ports]
        self.grpc = [f"grpc://127.0.0.1:{grpc}" for _, grpc in ports]
        serve = ["serve", "--workers", 0, *shared]
        self.apis = [
            start(graphkiln_command(*serve, "--port", rest, "--grpc-port", grpc))
            for rest, grpc in ports
        ]
        work = graphkiln_command("worker", "--target", "cpu", *shared)
        self.workers = [start(work) for _ in range(workers)]

    def new_key(self, tenant: str) -> str:
        command = graphkiln_command("keys", "add", tenant)
        done = subprocess.run(command, env=self._variables, capture_output=True, check=True)
        return done.stdout.decode().strip()

    def wait_until_ready(self) -> None:
        for url in self.rest:
            for _ in range(600):
                with contextlib.suppress(httpx.HTTPError):
                    if httpx.get(f"{url}/readyz", trust_env=False).is_success:
                        break
                time.sleep(0.1)
            else:
                raise TimeoutError(f"{url} is not ready")


@contextlib.contextmanager
def cluster(
    folder: Path, apis: int = 1, workers: int = 1, variables: Mapping[str, str] = {}
) -> Iterator[Cluster]:
    folder.mkdir()
    made = Cluster(folder, apis, workers, variables)
    try:
        made.wait_until_ready()
        yield made
    finally:
        for process in (*made.workers, *made.apis, made.redis):
            process.kill()
