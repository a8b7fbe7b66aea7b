"""Where a worker's compiles cache their objects."""

import asyncio

import pytest

from graphkiln_workers.compile.isolation import start_compiler
from graphkiln_workers.process.children import cache_home
from graphkiln_workers.settings import Settings
from tests.workers.compile.test_isolation import forkservers


@pytest.mark.parametrize(
    ("variable", "found"), [("xdg", "xdg"), (None, "home/.cache"), ("file/below", "data/cache")]
)
def test_compiles_get_a_cache_that_they_can_write_to(tmp_path, monkeypatch, variable, found):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / variable) if variable else "")

    async def given():
        async with start_compiler(cache_home(Settings(data_dir=tmp_path / "data"))) as compiler:
            await compiler.offers(["cpu"])
            return forkservers()[0].environ()["XDG_CACHE_HOME"]

    assert asyncio.run(given()) == str(tmp_path / found)
    assert (tmp_path / found).is_dir()
