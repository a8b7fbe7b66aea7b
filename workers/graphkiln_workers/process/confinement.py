"""Keep a process that runs a model, and all that it starts, to its own folder and off the network.

Landlock governs files and signals, and seccomp sockets. Each is used as far as the kernel has it.
`python -m` this module with another's name, a folder and further arguments runs that one confined.
"""

import contextlib
import ctypes
import logging
import os
import runpy
import site
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from graphkiln_workers.process import installation

if sys.platform == "linux":
    import landlockpy
    from landlockpy import AccessFS, Scope

    from graphkiln_workers.process import system_calls

OFF_SWITCH = "GRAPHKILN_NO_CONFINEMENT"

# Landlock's versions. The first forbids moving a file to another folder, which compiles do.
_FILES_SINCE, _SIGNALS_SINCE = 2, 6
_CAPABILITIES_VERSION, _CAP_DAC_OVERRIDE = 0x20080522, 1

log = logging.getLogger(__name__)


def confine(folder: Path, cache: Path | None = None) -> None:
    """From now on, write only in `folder` and `cache`, and read only those and the installation.

    Call it before starting a thread: one that runs already may stay free. The home and the
    temporary files move into `folder`, and `cache` becomes `XDG_CACHE_HOME`.
    """
    own = Path(tempfile.mkdtemp(prefix=".", dir=folder)).absolute()
    tempfile.tempdir = str(own)
    os.environ["PYTHONUSERBASE"] = site.getuserbase()  # It would follow the home.
    os.environ.update(dict.fromkeys(("HOME", "TMPDIR", "XDG_RUNTIME_DIR"), str(own)))
    os.environ["XDG_CACHE_HOME"] = str(cache or own)
    if sys.platform != "linux" or _is_off():
        return
    if _landlock_version() >= _FILES_SINCE:
        readable = installation.readable()
        _import_through_links(own / "modules")
        _restrict_files(readable, [folder, cache or own])
    if system_calls.can_filter():
        system_calls.restrict()
    _drop_capabilities()


def gaps(data: Path) -> list[str]:
    """What confined processes can do on this host all the same. `data` is the data folder."""
    if _is_off():
        return [f"do all that the worker can, as {OFF_SWITCH} is set"]
    if sys.platform != "linux":
        return ["do all that the worker can, as this system has neither Landlock nor seccomp"]
    found, version = [], _landlock_version()
    if version < _FILES_SINCE:
        found.append("use all of this user's files, for want of Landlock from Linux 5.19 or later")
    elif any(data.resolve().is_relative_to(path.resolve()) for path in installation.readable()):
        found.append(f"read the data folder {data}, as it lies among the installation's files")
    if version < _SIGNALS_SINCE:
        found.append("signal this user's processes, for want of Landlock from Linux 6.12 or later")
    if not system_calls.can_filter():
        found.append("open sockets, for want of seccomp")
    return found


def warn_of_gaps(data: Path) -> None:
    """For a worker's start."""
    if found := gaps(data):
        log.warning("compiles and sessions are not fully confined: they can %s", "; ".join(found))


def _is_off() -> bool:
    return os.environ.get(OFF_SWITCH, "").lower() in ("1", "true", "yes", "on")


def _landlock_version() -> int:
    try:
        return landlockpy.abi_version()
    except OSError:  # A container's own filter may refuse the question.
        return 0


def _import_through_links(links: Path) -> None:
    """Python must list a folder to import from it, and that right would reach all below it."""
    if loose := installation.loose_folders():
        links.mkdir()
        for name, path in installation.loose_modules().items():
            (links / name).symlink_to(path)
        sys.path.insert(sys.path.index(loose[0]), str(links))
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)


def _restrict_files(readable: Iterable[Path], writable: Iterable[Path]) -> None:
    read = AccessFS.READ_FILE | AccessFS.READ_DIR
    # No symbolic links or pipes: the worker, which is not confined, reads what is left here.
    write = AccessFS.WRITE_FILE | AccessFS.TRUNCATE | AccessFS.REFER
    write |= AccessFS.MAKE_REG | AccessFS.MAKE_DIR | AccessFS.REMOVE_FILE | AccessFS.REMOVE_DIR
    with landlockpy.Ruleset(scoped=Scope.SIGNAL | Scope.ABSTRACT_UNIX_SOCKET) as rules:

        def allow_if_there(path: Path, access: AccessFS) -> None:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                if path.is_relative_to("/proc"):
                    # A rule is for an inode, and /proc makes new ones for files that none holds.
                    os.open(path, os.O_PATH)
                rules.allow_path(path, access if path.is_dir() else access & ~AccessFS.READ_DIR)

        for path in (*readable, Path("/proc/self")):
            allow_if_there(path, read | AccessFS.EXECUTE)
        for path in installation.devices():
            allow_if_there(path, read | AccessFS.WRITE_FILE | AccessFS.IOCTL_DEV)
        # Drivers name their threads there.
        allow_if_there(Path("/proc/self/task"), AccessFS.WRITE_FILE | AccessFS.TRUNCATE)
        for path in writable:
            rules.allow_path(path, read | write)
        rules.restrict(landlockpy.RestrictFlag.TSYNC)


def _drop_capabilities() -> None:
    """Root keeps only its way past files' modes, as the installation may be another user's."""
    libc = ctypes.CDLL(None, use_errno=True)
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION, 0), (ctypes.c_uint32 * 6)()
    if libc.capget(header, sets) == 0 and any(sets):
        kept = (each & (1 << _CAP_DAC_OVERRIDE) for each in sets[:3])
        if libc.capset(header, (ctypes.c_uint32 * 6)(*kept)):
            raise OSError(ctypes.get_errno(), "cannot drop capabilities")


if __name__ == "__main__":
    _module = sys.argv.pop(1)
    confine(Path(sys.argv[1]))
    runpy.run_module(_module, run_name="__main__", alter_sys=True)
