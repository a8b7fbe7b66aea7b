"""A Redis server for one service alone, on a Unix socket that only this user can reach."""

import asyncio
import contextlib
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from urllib.parse import quote

from redis.exceptions import RedisError

from graphkiln.errors import Code, GraphkilnError
from graphkiln_service.launch.children import Child
from graphkiln_workers.jobs import queue
from graphkiln_workers.process.tasks import in_background

_SOCKET_NAME = "redis.sock"
# Systems allow 104 or 108 bytes.
_MAX_SOCKET_PATH = 100


def find_program() -> str | None:
    found = shutil.which("redis-server") or shutil.which("valkey-server")
    return found and str(Path(found).absolute())


@contextlib.asynccontextmanager
async def running(program: str, folder: Path, lock: int) -> AsyncIterator[str]:
    """Run Redis with its data in `folder`, and yield its URL once it answers.

    Redis inherits `lock`, so that the data folder stays locked while it may still write there.
    """
    log = folder / "redis.log"
    with _socket_path(folder) as socket:
        settings = {
            "port": "0",
            "unixsocket": str(socket),
            "unixsocketperm": "600",
            "dir": str(folder),
            "appendonly": "yes",
            "save": "",
            "logfile": log.name,
        }
        arguments = [word for name, value in settings.items() for word in (f"--{name}", value)]
        child = Child(Path(program).name, [program, *arguments], inherit=[lock])
        url = f"unix://{quote(str(socket))}"
        async with in_background([child.keep_running()]):
            while not await _answers(url):
                if child.exits:
                    message = f"{child.name} did not start: see {str(log)!r}"
                    raise GraphkilnError(Code.UNAVAILABLE, message)
                await asyncio.sleep(0.02)
            yield url


async def _answers(url: str) -> bool:
    try:
        async with queue.connect(url) as redis:
            return bool(await redis.ping())
    except RedisError:
        return False


@contextlib.contextmanager
def _socket_path(folder: Path) -> Iterator[Path]:
    """In the data folder if that path is short and plain enough, else in a temporary folder."""
    folder.chmod(0o700)
    path = folder / _SOCKET_NAME
    if len(os.fsencode(path)) <= _MAX_SOCKET_PATH and str(path).isascii():
        yield path
    else:
        # Not TMPDIR, which can be as long.
        with tempfile.TemporaryDirectory(prefix="graphkiln-", dir="/tmp") as short:
            yield Path(short, _SOCKET_NAME)
