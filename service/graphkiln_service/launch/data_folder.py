"""Taking charge of the data folder."""

import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import Iterator

from graphkiln.errors import Code, GraphkilnError, explaining_os
from graphkiln_workers.settings import Settings
from graphkiln_workers.store import room
from graphkiln_workers.store.blobs import INCOMING
from graphkiln_workers.store.names import is_own_path, store_path
from graphkiln_workers.store.opening import STORE_FOLDER

# Long enough for the Redis of a service that was just killed to notice, save and exit.
_PATIENCE_SECONDS = 3.0
_LEAST_FREE_BYTES = 1 << 20


@contextlib.contextmanager
def locked(settings: Settings, *, shared: bool) -> Iterator[int]:
    """Lock the data folder, and yield the descriptor that holds the lock.

    Services that coordinate through an outside Redis may share the folder with each other.
    """
    folder = settings.folder()
    if shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
        room.drop_ballast(folder / STORE_FOLDER)
    with explaining_os(Code.INVALID_SETTINGS, f"cannot write in the data folder {str(folder)!r}"):
        lock = os.fdopen(os.open(folder / "lock", os.O_CREAT | os.O_RDWR, 0o600), "ab")
    with lock:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not _try_lock(lock.fileno(), fcntl.LOCK_SH if shared else fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                message = (
                    f"another service is using the data folder {str(folder)!r}: "
                    "stop it, or choose another with --data-dir"
                )
                raise GraphkilnError(Code.INVALID_SETTINGS, message)
            time.sleep(0.05)
        if not shared:
            # With nobody else here, whatever is still incoming was cut off by a kill.
            store = folder / STORE_FOLDER
            for upload in store.glob(store_path("*", INCOMING, "*")):
                if is_own_path(upload.relative_to(store).as_posix()):
                    with contextlib.suppress(OSError):
                        upload.unlink()
        yield lock.fileno()


def _try_lock(descriptor: int, how: int) -> bool:
    try:
        fcntl.flock(descriptor, how | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
