"""The files that Python, ONNX Runtime, the C compiler and devices' drivers need in order to run."""

import contextlib
import json
import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

# Not all of /usr, /etc or /opt, where applications keep their secrets, and not all of /proc, which
# has the command line of every process.
_SYSTEM = (
    *("lib*", "bin", "usr/lib*", "usr/bin", "usr/share", "usr/local/lib*", "usr/local/share"),
    *("usr/local/cuda*", "usr/local/nvidia", "nix/store", "gnu/store", "run/opengl-driver"),
    *("etc/ld.so.*", "etc/localtime", "etc/locale.alias", "etc/os-release"),
    *("etc/vulkan", "etc/OpenCL", "etc/glvnd", "etc/nvidia", "etc/drirc"),
    *("proc/cpuinfo", "proc/meminfo", "proc/stat", "proc/version", "proc/sys/vm"),
    *("proc/devices", "proc/filesystems", "proc/modules", "proc/driver/nvidia*"),
    *("sys/bus", "sys/class", "sys/dev", "sys/devices", "sys/module"),
    *("sys/fs/cgroup", "sys/kernel/mm", "dev/random", "dev/urandom"),
)
_DEVICES = "null", "zero", "nvidia*", "dri", "accel", "kfd", "dxg"
_OF_PREFIX = "lib", "lib64", "pyvenv.cfg"
_SEARCH_PATHS = "LD_LIBRARY_PATH", "LD_PRELOAD", "LOCPATH", "OCL_ICD_VENDORS"
_VULKAN_DRIVERS = "VK_DRIVER_FILES", "VK_ICD_FILENAMES", "VK_ADD_DRIVER_FILES"


def readable() -> list[Path]:
    """Files and whole folders. Some may not exist."""
    system = (path for pattern in _SYSTEM for path in Path("/").glob(pattern))
    return [*system, *_python(), *_libraries(), *loose_modules().values()]


def devices() -> list[Path]:
    """Those that are written to as well."""
    return [path for pattern in _DEVICES for path in Path("/dev").glob(pattern)]


def loose_folders() -> list[str]:
    """The entries of `sys.path` that hold more than modules, as a checkout holds `.data`."""
    whole = [path.resolve() for path in _python()]
    return [each for each in sys.path if not any(map(Path(each).resolve().is_relative_to, whole))]


def loose_modules() -> dict[str, Path]:
    """What can be imported from `loose_folders`, by the name of its file or folder."""
    found: dict[str, Path] = {}
    for folder in loose_folders():
        with contextlib.suppress(OSError):
            for path in Path(folder).absolute().iterdir():
                if path.suffix in (".py", ".so") or os.access(path / "__init__.py", os.R_OK):
                    found.setdefault(path.name, path)
    return found


def _python() -> Iterator[Path]:
    yield Path(sys.executable)
    yield from (Path(prefix, n) for prefix in (sys.prefix, sys.base_prefix) for n in _OF_PREFIX)
    yield from map(Path, (sysconfig.get_path("stdlib"), *site.getsitepackages()))
    for entry in map(Path, sys.path):
        # An archive, or a folder that pip has installed into.
        if os.path.isfile(entry) or any(entry.glob("*.dist-info")):  # noqa: PTH113
            yield entry


def _libraries() -> Iterator[Path]:
    """Wherever else the dynamic linker and Vulkan's loader are told to look."""
    yield from _named_by(_SEARCH_PATHS)
    for listing in Path("/etc/ld.so.conf.d").glob("*.conf"):
        with contextlib.suppress(OSError, ValueError):
            yield from _absolute(listing.read_text().splitlines())
    for manifest in _named_by(_VULKAN_DRIVERS):
        yield manifest
        with contextlib.suppress(OSError, ValueError, LookupError):
            library = json.loads(manifest.read_bytes())["ICD"]["library_path"]
            if "/" in library:  # The libraries that it needs lie beside it.
                yield (manifest.parent / library).parent


def _named_by(variables: Iterable[str]) -> list[Path]:
    return _absolute(each for name in variables for each in os.environ.get(name, "").split(":"))


def _absolute(names: Iterable[str]) -> list[Path]:
    return [Path(name.strip()) for name in names if name.startswith("/")]
