"""Real Redis, API and worker processes on loopback, that can be killed and started again."""

import contextlib
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import httpx

from benchmarks.workspace import graphkiln_command


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Process:
    def __init__(self, command: list[str], log: Path) -> None:
        self._command, self._log = command, log
        self.start()

    def start(self) -> None:
        variables = {k: v for k, v in os.environ.items() if not k.startswith("GRAPHKILN_")}
        with self._log.open("a") as log:
            self.running = subprocess.Popen(self._command, stdout=log, stderr=log, env=variables)

    def kill(self) -> None:
        self.running.kill()
        self.running.wait()


class Cluster:
    def __init__(self, folder: Path, apis: int, workers: int) -> None:
        port, log = _free_port(), folder / "log"
        storing = ["--appendonly", "yes", "--save", "", "--dir", str(folder)]
        self.redis = Process(
            ["redis-server", "--bind", "127.0.0.1", "--port", str(port), *storing], log
        )
        time.sleep(0.3)
        shared = ["--redis-url", f"redis://127.0.0.1:{port}", "--data-dir", folder / "data"]
        ports = [(_free_port(), _free_port()) for _ in range(apis)]
        self.rest = [f"http://127.0.0.1:{rest}" for rest, _ in ports]
        self.grpc = [f"grpc://127.0.0.1:{grpc}" for _, grpc in ports]
        serve = ["serve", "--workers", 0, *shared]
        self.apis = [
            Process(graphkiln_command(*serve, "--port", rest, "--grpc-port", grpc), log)
            for rest, grpc in ports
        ]
        work = graphkiln_command("worker", "--target", "cpu", *shared)
        self.workers = [Process(work, log) for _ in range(workers)]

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
def cluster(folder: Path, apis: int = 1, workers: int = 1) -> Iterator[Cluster]:
    folder.mkdir()
    made = Cluster(folder, apis, workers)
    try:
        made.wait_until_ready()
        yield made
    finally:
        for process in (*made.workers, *made.apis, made.redis):
            process.kill()
