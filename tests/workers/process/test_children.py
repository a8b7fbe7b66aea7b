"""Where a worker's compiles cache their objects."""

import asyncio

import pytest

from graphkiln_workers.compile.isolation import start_compiler
from graphkiln_workers.process.children import cache_home
from graphkiln_workers.settings import Settings


@pytest.mark.parametrize(
    ("variable", "found"), [("xdg", "xdg"), (None, "home/.cache"), ("file/below", "data/cache")]
)
def test_compiles_get_a_cache_that_they_can_write_to(tmp_path, monkeypatch, variable, found):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / variable) if variable else "")

    async def given():
        async with start_compiler(cache_home(Settings(data_dir=tmp_path / "data"))) as compiler:
            return (await compiler.workplace("a", tmp_path)).cache_home

    assert (home := asyncio.run(given())).is_relative_to(tmp_path / found / "graphkiln")
    assert home.is_dir()
