"""A data folder that is also the user's."""

import os

import pytest

from graphkiln import Client, GraphkilnError
from graphkiln_service.launch import private_redis
from graphkiln_workers.settings import Settings
from graphkiln_workers.store.opening import open_store
from tests.service import models
from tests.service.callers import RestCaller
from tests.service.harness import Service

MINE = [
    "scratch/mine/notes.txt",
    "scratch/tmpabcd1234/notes.txt",
    "redis/appendonly.aof",
    "redis/redis.log",
    "store/notes.txt",
    *(f"store/v1/default/{folder}/notes.txt" for folder in ("incoming", "graphs", "parts")),
    *(f"store/v1/default/{folder}/notes#1" for folder in ("blobs/sha256", "results", "mine")),
]


def readable_by_others(folder):
    for path in folder.iterdir():
        if path.stat().st_mode & 0o055:
            yield from readable_by_others(path) if path.is_dir() else [path]


def test_the_users_files_stay_and_ours_are_private(tmp_path):
    cut_off = f"store/v1/default/incoming/{'a' * 32}#1"
    for name in (*MINE, cut_off):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("mine")
        os.utime(tmp_path / name, (1, 1))
    shared = [tmp_path, *(tmp_path / name for name in ("scratch", "redis", "store"))]
    for folder in (*shared, tmp_path / "store/v1"):
        folder.chmod(0o755)

    with Service(tmp_path) as service, RestCaller(service) as api:
        id = api.compile(models.small()).id
        assert service.http.get(f"/v2/models/{id}").is_success
        assert set(readable_by_others(tmp_path)) <= {tmp_path / name for name in MINE}
        with Client(service.rest_url) as client:
            assert client.prune(max_bytes=0).results == 1
    assert [(tmp_path / name).read_text() for name in MINE] == ["mine"] * len(MINE)
    assert {folder.stat().st_mode & 0o777 for folder in shared} == {0o755}
    assert not (tmp_path / cut_off).exists()


def test_a_store_that_is_not_ours_is_refused_as_it_is(tmp_path):
    (theirs := tmp_path / "store/v1/photos").mkdir(parents=True)
    mode = theirs.parent.stat().st_mode
    with pytest.raises(GraphkilnError, match="holds files that are not ours"):
        open_store(Settings(data_dir=tmp_path))
    assert (theirs.parent.stat().st_mode, list(theirs.parent.iterdir())) == (mode, [theirs])


def test_our_redis_is_known_after_a_copy_that_lost_its_mode(tmp_path):
    (folder := tmp_path / "redis/appendonlydir").mkdir(parents=True)
    (folder / "appendonly.aof.1.incr.aof").write_bytes(b"SET\r\ngraphkiln:v1:_all:counts")
    folder.parent.chmod(0o755)
    assert private_redis.folder_in(Settings(data_dir=tmp_path)) == folder.parent
    assert folder.parent.stat().st_mode & 0o777 == 0o700
