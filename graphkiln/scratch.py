"""Temporary folders that do not outlive a killed process for long, and the locks that they need.

A folder's name ends in a checksum, so none that somebody else named is taken for one of ours. Its
maker holds a lock in it, which the system releases however the maker dies. Whoever makes the next
folder in the same place removes those that nobody holds.
"""

import contextlib
import os
import re
import shutil
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

_PREFIX = ".graphkiln-"
_NAME = re.compile(rf"{re.escape(_PREFIX)}([0-9a-f]{{12}})[0-9a-f]{{8}}")
_LOCK = "lock"
_POLL_SECONDS = 0.01


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yield an empty folder that only this user can read, by default among the system's own."""
    parent = Path(tempfile.gettempdir()) if parent is None else parent
    sweep(parent)
    while True:
        root = parent / signed_name("scratch")
        with contextlib.ExitStack() as held:
            # Removal comes after the lock's release, as NFS and Windows keep a file that is open.
            held.callback(shutil.rmtree, root, ignore_errors=True)
            root.mkdir(mode=0o700)
            try:
                if not held.enter_context(_attempt(root / _LOCK, if_unsupported=True)):
                    continue
                (root / "files").mkdir()
            except FileNotFoundError:  # A sweep came between making the folder and locking it.
                continue
            yield root / "files"
            return


def sweep(parent: Path) -> None:
    """Remove the folders that this user's dead processes left in `parent`."""
    for root in signed_paths(parent, "scratch"):
        with contextlib.suppress(OSError):
            is_own = sys.platform == "win32" or root.lstat().st_uid == os.geteuid()
            if is_own and not root.is_symlink():
                with _attempt(root / _LOCK, if_unsupported=False) as is_abandoned:
                    if is_abandoned:
                        shutil.rmtree(root, ignore_errors=True)
                if is_abandoned:
                    root.rmdir()


def signed_name(purpose: str) -> str:
    """A new name for a hidden file or folder, which `signed_paths` knows again."""
    return _signed(os.urandom(6).hex(), purpose)


def signed_paths(parent: Path, purpose: str) -> list[Path]:
    """Whatever in `parent` has a name that `signed_name` gave for `purpose`."""
    try:
        matches = [_NAME.fullmatch(name) for name in os.listdir(parent)]  # noqa: PTH208
    except OSError:
        return []
    return [parent / each[0] for each in matches if each and each[0] == _signed(each[1], purpose)]


def _signed(token: str, purpose: str) -> str:
    return f"{_PREFIX}{token}{zlib.crc32(os.fsencode(token + purpose)):08x}"


@contextlib.contextmanager
def lock(parent: Path, purpose: str) -> Iterator[None]:
    """Wait for, and hold, a lock among processes. It is a file in `parent` for that long."""
    path = parent / _signed("0" * 12, f"lock {purpose}")
    while True:
        with _attempt(path, if_unsupported=True) as is_held:
            if is_held:
                yield
                return
        time.sleep(_POLL_SECONDS)


if sys.platform == "win32":

    @contextlib.contextmanager
    def _attempt(path: Path, *, if_unsupported: bool) -> Iterator[bool]:
        """The file itself is the lock: Windows deletes it with its last handle."""
        with contextlib.ExitStack() as held:
            is_held = False
            with contextlib.suppress(FileExistsError):
                held.callback(os.close, os.open(path, os.O_CREAT | os.O_EXCL | os.O_TEMPORARY))
                is_held = True
            yield is_held

else:
    import fcntl

    @contextlib.contextmanager
    def _attempt(path: Path, *, if_unsupported: bool) -> Iterator[bool]:
        """Yield whether the lock was had, or `if_unsupported` on a file system without locks."""
        descriptor = os.open(path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
        is_held = False
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # Its last holder may have deleted this file since it was opened.
                is_held = _is_at(descriptor, path)
            except (BlockingIOError, FileNotFoundError):
                pass
            except OSError:
                is_held = if_unsupported
            yield is_held
        finally:
            with contextlib.suppress(OSError):
                if is_held and _is_at(descriptor, path):
                    path.unlink()
            os.close(descriptor)

    def _is_at(descriptor: int, path: Path) -> bool:
        return os.path.samestat(os.fstat(descriptor), path.lstat())
