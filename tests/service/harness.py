"""Real `graphkiln serve`, `graphkiln worker` and Redis processes for tests, on loopback."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
import redis
from prometheus_client.parser import text_string_to_metric_families

from graphkiln_service.launch.private_redis import find_program
from tests.devices import SOFTWARE_ADAPTER
from tests.needs import missing

GRAPHKILN = [sys.executable, "-m", "graphkiln_cli"]
STORES = ["redis", "embedded"]


def eventually(condition, what, seconds=90):
    """Return the first true value of `condition`. The deadline only stops a hang."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.02)
    return value


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def all_exit(processes):
    return eventually(lambda: not any(map(is_running, processes)), "every process has exited")


def redis_program():
    return find_program() or missing("redis-server or valkey-server is not on PATH")


def environment(**variables):
    """This environment without the developer's own settings, and without a GPU in software."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("GRAPHKILN_")}
    inherited.pop(SOFTWARE_ADAPTER, None)
    inherited["GRAPHKILN_DRAIN_SECONDS"] = "0"
    return {**inherited, **{name: str(value) for name, value in variables.items()}}


def interruptible(command, **details):
    """Start a command that Ctrl-C reaches, even if these tests run as a background job."""

    def heed():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    return subprocess.Popen(command, env=environment(), preexec_fn=heed, **details)


class Program:
    """A `graphkiln` command that runs until it is stopped."""

    def __init__(self, *arguments, cwd=None, python=sys.executable, **variables):
        descriptor, name = tempfile.mkstemp(prefix="graphkiln-test-")
        self._log = Path(name)
        self.process = subprocess.Popen(
            [python, *GRAPHKILN[1:], *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=descriptor,
            stderr=subprocess.STDOUT,
            env=environment(**variables),
            cwd=cwd,
        )
        os.close(descriptor)

    @property
    def output(self):
        return self._log.read_text()

    def wait_for(self, pattern):
        def printed():
            assert self.process.poll() is None, self.output
            return re.search(pattern, self.output)

        return eventually(printed, f"it prints {pattern!r}")

    def descendants(self):
        try:
            return psutil.Process(self.process.pid).children(recursive=True)
        except psutil.NoSuchProcess:
            return []

    def find(self, word):
        """The descendants that run `word`. The shells that tether them do not count."""
        found = []
        for process in self.descendants():
            with contextlib.suppress(psutil.Error):
                command = process.cmdline()
                if word in " ".join(command) and command[0] != "/bin/sh":
                    found.append(process)
        return found

    def compile_processes(self):
        forked = self.find("graphkiln_workers.compile.forkserver")
        with contextlib.suppress(psutil.Error):
            return [process for process in forked if process.parent() in forked]
        return []

    def stop(self, how=signal.SIGTERM):
        """End the program, check that it leaves no process behind, and return its exit status."""
        if self.process.poll() is None:
            family = self.descendants()
            self.process.send_signal(how)
            self.process.wait(60)
            all_exit(family)
        return self.process.returncode

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        try:
            self.stop()
        finally:
            self.process.kill()
            print(self.output)
            self._log.unlink()


class Service(Program):
    """`graphkiln serve` on free ports, ready when the constructor returns."""

    def __init__(self, data_dir, *arguments, store="redis", **variables):
        if store == "embedded":
            # As on a host without Redis.
            variables["PATH"] = data_dir / "no-programs"
        else:
            redis_program()
        ports = ["--port", 0, "--grpc-port", 0]
        super().__init__("serve", *ports, "--data-dir", data_dir, *arguments, **variables)
        try:
            self.wait_for("curl .*\n")
        except BaseException:
            self.__exit__()
            raise
        self.data_dir = data_dir
        self.rest_url = re.search(r"https?://\S+", self.output)[0]
        self.grpc_url = re.search(r"grpcs?://\S+", self.output)[0]
        self.http = httpx.Client(base_url=self.rest_url, timeout=120, trust_env=False)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(s.value for s in samples if s.name == name and s.labels == labels)

    def stored(self, kind):
        """The files of the blob store in the folder `blobs`, `results` or `incoming`."""
        return {p for p in (self.data_dir / "store/v1/default" / kind).rglob("*") if p.is_file()}

    def blob_path(self, digest):
        return next(path for path in self.stored("blobs") if digest.endswith(path.name))

    def stop(self, how=signal.SIGTERM):
        status = super().stop(how)
        if hasattr(self, "http"):
            self.http.close()
        return status


@contextlib.contextmanager
def outside_redis(*flags):
    """Run a Redis that belongs to no service, and yield its URL and a client."""
    program = redis_program()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        socket = Path(folder, "redis.sock")
        command = [program, "--port", "0", "--unixsocket", socket, "--save", "", "--dir", folder]
        with subprocess.Popen([*command, *flags], stdout=subprocess.DEVNULL) as server:
            try:
                eventually(socket.exists, "Redis listens")
                with redis.Redis(unix_socket_path=str(socket)) as client:
                    yield f"unix://{socket}", client
            finally:
                server.terminate()
