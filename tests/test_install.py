"""The package as users get it, outside the checkout; and the Compose file."""

import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln_workers.compile.isolation import start_compiler
from tests.conformance.judge import assert_same_values
from tests.graphs import run
from tests.needs import program
from tests.service.harness import Service, environment
from tests.transformer import sentences, transformer
from tests.workers.compile.test_isolation import compile as compile_on

ROOT = Path(__file__).parents[1]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
NATIVE = """
import json, shutil, numpy, graphkiln
assert not any(map(shutil.which, ["cc", "gcc", "clang", "ld", "as"]))
report = graphkiln.compile("bert.onnx", "bert", samples=["sample.npz"], require_verified=True)
assert report.native.kernels and not report.blamed, report.native
session = graphkiln.load_session("bert", fallback=False)
assert "/bert/session/kernels-" in open("/proc/self/maps").read()
print(json.dumps(session.run(None, dict(numpy.load("sample.npz")))[0].tolist()))
"""


@pytest.fixture(autouse=True)
def _away_from_the_checkout(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


def check_native_session(python, folder, variables):
    onnx.save(transformer(), folder / "bert.onnx")
    np.savez(folder / "sample.npz", **(feed := sentences(2, 9)))
    command = [python, "-c", NATIVE]
    printed = subprocess.check_output(command, cwd=folder, env=variables)
    assert_same_values(run(transformer(), feed), [np.float32(json.loads(printed))])
    assert list(folder.parent.glob("cache/graphkiln/*.o"))


def check_service(python, folder):
    folder.mkdir()
    where = "import graphkiln, graphkiln_service as s; print(graphkiln.__file__, s.__file__)"
    assert str(ROOT) not in subprocess.check_output([python, "-c", where], cwd=folder, text=True)
    # No compiler of the system can be found, and at first nothing is in the kernel cache.
    bare = {"PATH": python.parent, "XDG_CACHE_HOME": folder.parent / "cache"}
    check_native_session(python, folder, environment(**bare))
    with Service(folder / "data", store="embedded", python=python, cwd=folder, **bare) as service:
        assets = re.findall(r'(?:src|href)="assets/([^"]+)"', service.http.get("/").text)
        for path in (assets := [*assets, "vendor/dagre.LICENSE"]):
            answer = service.http.get(f"/assets/{path}")
            assert answer.is_success, path
            assets += set(re.findall(r'from "\./([^"]+)"', answer.text)) - set(assets)
        assert len(assets) > 10
        (folder / "m.onnx").write_bytes(service.http.get("/example.onnx").content)
        command = [python.with_name("graphkiln"), "compile", "m.onnx", "-o", "out", "--name", "m"]
        done = subprocess.check_output([*command, "--server", service.rest_url], cwd=folder)
        assert re.match(rb"verdict +verified\n", done)
        assert list(folder.glob("out/session/kernels-*.so"))
        assert service.http.get("/v2/models/m/ready").is_success
    subprocess.run([command[0], "inspect", "out", "--html", "out.html"], cwd=folder, check=True)


def run_module(folder, *command):
    subprocess.run([sys.executable, "-m", *map(str, command)], check=True, cwd=folder)


def install(package, folder):
    """Install into a new environment, and return its Python."""
    run_module(folder, "venv", "--without-pip", "env")
    python = folder / "env/bin/python"
    pip = "pip", "--python", python, "--quiet", "--disable-pip-version-check", "install"
    run_module(folder, *pip, "--no-compile", "--constraint", ROOT / "constraints.txt", package)
    return python


@pytest.mark.timeout(600)
def test_from_a_wheel(tmp_path):
    run_module(tmp_path, "build", "--outdir", "dist", ROOT)  # By way of the source archive.
    (wheel,) = tmp_path.glob("dist/*.whl")
    check_service(install(wheel, tmp_path), tmp_path / "wheel")


@pytest.mark.exhaustive
@pytest.mark.timeout(600)
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is no git checkout")
def test_from_a_git_url(tmp_path):
    python = install(f"git+{ROOT.as_uri()}", tmp_path)
    (folder := tmp_path / "git").mkdir()
    bare = environment(PATH=python.parent, XDG_CACHE_HOME=tmp_path / "cache")
    check_native_session(python, folder, bare)
    page = "import importlib.resources as r; print(r.files('graphkiln.tools') / 'assets/report.js')"
    assert Path(
        subprocess.check_output([python, "-c", page], cwd=folder, text=True).strip()
    ).exists()


@pytest.mark.exhaustive
def test_the_image_fills_the_kernel_cache(digits, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (module,) = re.findall(r"^RUN python -m (graphkiln\S+)$", DOCKERFILE, re.MULTILINE)
    subprocess.run([sys.executable, "-m", module], check=True, cwd=ROOT)
    objects = set(tmp_path.glob("graphkiln/*.o"))
    assert graphkiln.compile(digits, tmp_path / "out", measure=False).native.kernels
    assert set(tmp_path.glob("graphkiln/*.o")) == objects != set()

    # A worker's compile finds the objects, and the stubs of the C library, in its tenant's cache.
    async def on_a_worker():
        async with start_compiler(tmp_path) as compiler:
            home = (await compiler.workplace("a", tmp_path)).cache_home
            before = built(home)
            await compile_on(compiler, tmp_path / "job", digits.read_bytes())
            assert built(home) == before == built(tmp_path)

    def built(home):
        return {
            p.relative_to(home) for n in ("*.o", "zig/o/*") for p in home.glob(f"graphkiln/{n}")
        }

    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{ROOT / 'workers'}")
    asyncio.run(on_a_worker())
    assert list(tmp_path.glob("job/out/session/kernels-*.so"))


def test_the_compose_file_is_valid():
    command = [program("docker-compose"), "--profile", "gpu", "config", "--format", "json"]
    services = json.loads(
        subprocess.check_output(command, cwd=ROOT, env=environment(REDIS_PASSWORD="x"))
    )["services"]
    assert services.keys() == {"api", "worker", "gpu-worker", "redis"}
    assert f"AS {services['gpu-worker']['build']['target']}\n" in DOCKERFILE
    assert all(int(services[name]["mem_limit"]) == 8 << 30 for name in ("worker", "gpu-worker"))
    assert {port["host_ip"] for port in services["api"]["ports"]} == {"127.0.0.1"}
