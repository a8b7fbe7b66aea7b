"""`graphkiln serve` as a program: starting, refusing to start, restarting and stopping."""

import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from graphkiln import GraphkilnError
from tests.needs import missing
from tests.service import models
from tests.service.callers import WAIT, GrpcCaller, RestCaller
from tests.service.harness import GRAPHKILN, STORES, Service, all_exit, environment, eventually

ROOT = Path(__file__).parents[3]


def refused(*arguments, **variables):
    """Run a command that must fail, and return the one line that it prints."""
    command = [*GRAPHKILN, *map(str, arguments)]
    done = subprocess.run(
        command, env=environment(**variables), capture_output=True, text=True, timeout=120
    )
    assert done.returncode in (1, 2)
    (line,) = done.stderr.splitlines()
    return line


@pytest.mark.parametrize("store", STORES)
def test_the_printed_curl_line_works_and_is_a_hit_after_a_restart(tmp_path, store):
    shutil.which("curl") or missing("curl is not on PATH")
    (tmp_path / "digits.onnx").write_bytes(models.small())
    # Too long for the path of a Unix socket, and awkward to quote.
    data_dir = tmp_path / ('l\'été "100%" ' * 10)

    for cache, how in (("miss", signal.SIGINT), ("hit", signal.SIGTERM)):
        with Service(data_dir, store=store, cwd=tmp_path) as service:
            assert ("embedded store" in service.output) == (store == "embedded")
            line = [*shlex.split(re.search("curl .*", service.output)[0]), "--noproxy", "*"]
            answer = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True).stdout
            assert f'"state":"succeeded","cache":"{cache}"' in answer
            assert service.stop(how) == 0
            assert "Traceback" not in service.output


def test_a_shutdown_answers_waiters_and_jobs_outlive_it_with_redis(tmp_path):
    with Service(tmp_path) as service, GrpcCaller(service) as api:
        running = api.start_endless()
        queued = api.submit(api.request(models.small()))
        events = api.watch(queued.id)
        assert next(events).state == "queued"
        assert service.stop() == 0
        assert "Traceback" not in service.output
        with pytest.raises(GraphkilnError, match="shutting down"):
            next(events)

    with Service(tmp_path) as service, RestCaller(service) as api:
        assert not api.get(running.id).state.finished
        api.cancel(running.id)
        assert api.get(queued.id, WAIT).state == "succeeded"


@pytest.mark.parametrize("store", STORES)
def test_nothing_outlives_a_killed_service(tmp_path, store):
    with Service(tmp_path, store=store) as service, RestCaller(service) as api:
        api.start_endless()
        assert len(service.compile_processes()) == 1
        assert service.stop(signal.SIGKILL) == -signal.SIGKILL


def test_a_killed_redis_or_worker_is_started_again(tmp_path):
    with Service(tmp_path) as service, RestCaller(service) as api:
        (redis,) = service.find("-server")
        redis.kill()
        all_exit([redis])
        eventually(lambda: service.http.get("/readyz").is_success, "Redis is back")

        (worker,) = service.find("graphkiln_workers.standalone")
        worker.kill()
        assert api.compile(models.small()).state == "succeeded"


def test_a_job_outlives_its_forkserver(services):
    service = services("embedded")
    with RestCaller(service) as api, api.busy() as running:
        attempts = service.metric("graphkiln_attempts_total")
        (child,) = service.compile_processes()
        child.parent().kill()
        all_exit([child])
        eventually(lambda: service.metric("graphkiln_attempts_total") > attempts, "it runs again")
        assert api.get(running.id).state == "running"


def test_records_expire_and_results_do_not(tmp_path):
    with Service(tmp_path, store="embedded") as service, RestCaller(service) as api:
        request = api.request(models.small())
        api.submit(request, WAIT)
    with (
        Service(tmp_path, store="embedded", GRAPHKILN_RECORD_TTL=1) as service,
        RestCaller(service) as api,
    ):
        id = api.submit(request).id
        eventually(lambda: service.http.get(f"/v1/compilations/{id}").is_error, "it has expired")
        assert api.page().compilations == []
        assert api.submit(request).cache == "hit"


def test_the_data_folder_is_locked(services):
    folder = services("embedded").data_dir
    line = refused("serve", "--port", 0, "--grpc-port", 0, "--data-dir", folder)
    assert "another service is using the data folder" in line


@pytest.mark.parametrize(("flag", "other"), [("--port", "--grpc-port"), ("--grpc-port", "--port")])
def test_a_taken_port_is_named(tmp_path, flag, other):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = refused("serve", flag, port, other, 0, "--data-dir", tmp_path)
    assert re.search(f"127.0.0.1:{port}.*taken.* {flag}$", line)


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"WORKERS": "many"}, "GRAPHKILN_WORKERS"),
        ({"REDIS_URL": "secret@nowhere"}, "redis://HOST:PORT"),
        ({"REDIS_URL": "unix://{folder}/absent.sock"}, "cannot use Redis"),
        ({"REDIS_URL": "memory://", "WORKERS": "0"}, "needs Redis"),
        ({"DATA_DIR": "{folder}/file"}, "as the data folder"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, variables, cause):
    (tmp_path / "file").touch()
    variables = {"PORT": "0", "GRPC_PORT": "0", "DATA_DIR": "{folder}", **variables}
    variables = {f"GRAPHKILN_{k}": v.format(folder=tmp_path) for k, v in variables.items()}
    line = refused("serve", **variables)
    assert cause in line
    assert "secret" not in line


def test_a_worker_needs_a_redis(tmp_path):
    assert "--redis-url" in refused("worker", "--data-dir", tmp_path)


def test_the_demo():
    demo = [sys.executable, ROOT / "examples/demo.py"]
    done = subprocess.run(demo, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search("miss.*hit.*verified", done.stdout, re.DOTALL)
