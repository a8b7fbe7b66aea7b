"""What one tenant's compile can leave behind for another's: nothing."""

import asyncio
import os

import pytest

from graphkiln import GraphkilnError
from graphkiln_workers.compile import kernel_caches
from graphkiln_workers.compile.isolation import start_compiler
from tests.workers.compile.test_isolation import compile
from tests.workers.process.test_confinement import need_confinement

# In the place of a compile that a model has taken over: the "model" is run as Python.
RUNS_THE_MODEL = """
import os, sys

def replace_the_compile():
    sys.modules["__main__"]._answer = lambda request, _: exec(request.submission.model.read_text())

os.register_at_fork(after_in_child=replace_the_compile)
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run each script as a compile of the tenant `a`, and return the error that it ends in."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(RUNS_THE_MODEL)
    (tmp_path / "cache/graphkiln").mkdir(parents=True)
    (tmp_path / "cache/graphkiln/rows-1.o").write_text("shared")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    async def errors(scripts):
        async with start_compiler(tmp_path / "cache") as compiler:
            for number, script in enumerate(scripts):
                with pytest.raises(GraphkilnError) as caught:
                    await compile(compiler, tmp_path / str(number), script.encode())
                yield caught.value.message

    async def listed(scripts):
        return [message async for message in errors(scripts)]

    return lambda *scripts: asyncio.run(listed(scripts))


def test_a_compile_writes_to_its_own_tenants_cache_alone(run, tmp_path):
    need_confinement(tmp_path)
    theirs = kernel_caches.home_for("b", tmp_path / "cache") / "graphkiln/rows-1.o"
    shared = tmp_path / "cache/graphkiln/rows-1.o"
    own = "os.environ['XDG_CACHE_HOME'] + '/graphkiln/rows-1.o'"
    *refused, _, kept = run(
        f"open('{shared}', 'w')",
        f"open('{theirs}', 'w')",
        f"open('{theirs}')",
        f"print(' and changed', file=open({own}, 'a'), flush=True); raise ValueError",
        f"raise ValueError(open({own}).read())",
    )
    assert all("PermissionError" in message for message in refused)
    assert "shared and changed" in kept
    assert shared.read_text() == theirs.read_text() == "shared"


def test_a_compile_cannot_answer_for_the_next(run):
    forges = """
import sys
replies = sys._getframe(2).f_locals["replies"]
os.write(replies, b'{"kind": "exited", "status": 0}\\nnonsense\\n')
os._exit(0)
"""
    first, second = run(forges, "raise ValueError('its own')")
    assert ("makes no sense" in first, "its own" in second) == (True, True)


def test_a_read_only_cache_still_serves_a_worker_that_writes_elsewhere(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "image"))
    (shared := tmp_path / "image/graphkiln/zig/o").mkdir(parents=True)
    (shared / "stub").touch()
    own = kernel_caches.home_for("a", tmp_path / "data") / "graphkiln"
    assert (own / "zig/o/stub").exists()
    (tmp_path / "image/graphkiln/later-1.o").touch()
    kernel_caches.home_for("a", tmp_path / "data")
    assert sorted(path.name for path in own.iterdir()) == ["later-1.o", "zig"]
