"""A Redis server for one service alone, on a Unix socket that only this user can reach."""

import asyncio
import contextlib
import logging
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path
from urllib.parse import quote

from redis.exceptions import RedisError

from graphkiln.errors import Code, GraphkilnError, explaining_os
from graphkiln.scratch import scratch_folder
from graphkiln_service.launch.children import Child
from graphkiln_workers.jobs import queue
from graphkiln_workers.process.tasks import in_background, persistently
from graphkiln_workers.settings import Settings
from graphkiln_workers.store.names import redis_key

_SOCKET_NAME = "redis.sock"
_LOG_NAME = "redis.log"
# Systems allow 104 or 108 bytes.
_MAX_SOCKET_PATH = 100
_PING_SECONDS, _SILENT_PINGS = 4, 4

log = logging.getLogger(__name__)


def find_program() -> str | None:
    found = shutil.which("redis-server") or shutil.which("valkey-server")
    return found and str(Path(found).absolute())


def folder_in(settings: Settings) -> Path:
    """A private folder for Redis, which would load and overwrite the files of another one."""
    usual, spare = settings.data_dir / "redis", settings.data_dir / "graphkiln-redis"
    with explaining_os(Code.INVALID_SETTINGS, f"cannot keep Redis in {str(settings.data_dir)!r}"):
        is_free = not spare.exists() and (not usual.exists() or _is_ours(usual))
        folder = settings.folder((usual if is_free else spare).name)
        folder.chmod(0o700)
    return folder


def _is_ours(folder: Path) -> bool:
    if not folder.is_dir():
        return False
    names = [path.name for path in folder.iterdir()]
    if not folder.stat().st_mode & 0o077:
        return not names or any(name.startswith((_LOG_NAME, "appendonly")) for name in names)
    # Ours is private, unless it was copied or restored.
    return not names or any(map(_has_our_keys, folder.glob("**/appendonly.aof*")))


def _has_our_keys(path: Path) -> bool:
    with path.open("rb") as file:
        return redis_key("").encode() in file.read(1 << 20)


@contextlib.asynccontextmanager
async def running(program: str, folder: Path, lock: int) -> AsyncIterator[str]:
    """Run Redis with its data in `folder`, and yield its URL once it answers.

    Redis inherits `lock`, so that the data folder stays locked while it may still write there.
    """
    _mend(folder)
    with _socket_path(folder) as socket:
        settings = {
            "port": "0",
            "unixsocket": str(socket),
            "unixsocketperm": "600",
            "dir": str(folder),
            "appendonly": "yes",
            "save": "",
            "logfile": _LOG_NAME,
        }
        arguments = [word for name, value in settings.items() for word in (f"--{name}", value)]
        url = f"unix://{quote(str(socket))}"
        async with contextlib.AsyncExitStack() as stack:

            async def start() -> bool:
                child = Child(Path(program).name, [program, *arguments], inherit=[lock])
                await stack.enter_async_context(
                    in_background([child.keep_running(), persistently(lambda: _watch(child, url))])
                )
                while not await _answers(url):
                    if child.exits:
                        await stack.aclose()
                        return False
                    await asyncio.sleep(0.02)
                return True

            if not (await start() or await _start_without_data(folder, start)):
                message = f"{Path(program).name} did not start: see {str(folder / _LOG_NAME)!r}"
                raise GraphkilnError(Code.UNAVAILABLE, message)
            yield url


async def _watch(child: Child, url: str) -> None:
    """Replace a Redis that has frozen. One that is loading or refuses still answers."""
    silent = 0
    while True:
        await asyncio.sleep(1)
        try:
            await asyncio.wait_for(_answers(url), _PING_SECONDS)
            silent = 0
        except TimeoutError:
            if (silent := silent + 1) % _SILENT_PINGS == 0:
                log.warning("%s gives no sign of life; killing it", child.name)
                child.replace()


async def _start_without_data(folder: Path, start: Callable[[], Awaitable[bool]]) -> bool:
    """If that works, the data is damaged. It is kept aside, and the jobs come from the store."""
    with explaining_os(Code.UNAVAILABLE, f"cannot use {str(folder)!r}"):
        aside = Path(tempfile.mkdtemp(prefix="damaged-", dir=folder))
        if _move_data(folder, aside) and await start():
            log.warning("Redis could not load its data, which is now in %s", aside)
            return True
        _move_data(aside, folder)
        os.rmdir(aside)  # noqa: PTH106
    return False


def _move_data(source: Path, target: Path) -> bool:
    files = list(source.glob("appendonly*"))
    for path in files:
        shutil.rmtree(target / path.name, ignore_errors=True)
        path.replace(target / path.name)
    return bool(files)


def _mend(folder: Path) -> None:
    for path in (*folder.glob("appendonly.aof"), *folder.glob("appendonlydir/*.incr.aof")):
        _drop_trailing_zeros(path)


def _drop_trailing_zeros(path: Path) -> None:
    """A power cut leaves them. Redis loads a file that is cut short, but not one that ends so."""
    with explaining_os(Code.UNAVAILABLE, f"cannot use {str(path)!r}"), path.open("r+b") as file:
        end = size = file.seek(0, os.SEEK_END)
        while end:
            start = file.seek(max(end - (1 << 20), 0))
            if (end := start + len(file.read(end - start).rstrip(b"\0"))) > start:
                break
        if end < size:
            file.truncate(end)


async def _answers(url: str) -> bool:
    try:
        async with queue.connect(url) as redis:
            return bool(await redis.ping())
    except RedisError:
        return False


@contextlib.contextmanager
def _socket_path(folder: Path) -> Iterator[Path]:
    """In the data folder if that path is short and plain enough, else in a temporary folder."""
    path = folder / _SOCKET_NAME
    if len(os.fsencode(path)) <= _MAX_SOCKET_PATH and str(path).isascii():
        yield path
    else:
        # Not TMPDIR, which can be as long.
        with scratch_folder(Path("/tmp")) as short:
            yield short / _SOCKET_NAME
