"""A worker's folder for the files of its compiles."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def scratch_folder(root: Path) -> Iterator[Path]:
    """Make a folder in `root`, and remove those that killed workers left there.

    A worker locks its folder for as long as it lives, so an unlocked one has no owner.
    """
    with contextlib.ExitStack() as held:
        # The lock on `root` keeps others from sweeping a new folder before it is locked.
        with _locked(root, fcntl.LOCK_EX):
            for other in root.iterdir():
                with contextlib.suppress(OSError), _locked(other, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    shutil.rmtree(other)
            folder = Path(tempfile.mkdtemp(dir=root))
            held.enter_context(_locked(folder, fcntl.LOCK_EX))
        held.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


@contextlib.contextmanager
def _locked(folder: Path, how: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)
