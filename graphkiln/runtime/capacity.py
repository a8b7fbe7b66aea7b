"""The cores and the memory that this process may use, which in a container are not the host's.

A deployment host has nothing but numpy and onnxruntime, so no library reads the cgroups for us.
"""

import contextlib
import functools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_SELF = Path("/proc/self")
_CPUS = Path("/sys/devices/system/cpu")


def cores() -> int:
    """How many threads can run at once: by the affinity, which a cpuset narrows, and the quota."""
    return math.ceil(min(len(_allowed_cpus()), _cpu_quota(_SELF)))


def session_threads() -> int:
    """The threads of a session that names no number. With 0, ONNX Runtime chooses.

    It takes one for each physical core of the host, and pins them there, whatever the limits.
    """
    if (usable := cores()) >= (os.cpu_count() or 1):
        return 0
    return min(usable, len({_core_of(cpu) for cpu in _allowed_cpus()}))


def memory(installed: int) -> int:
    """How many of the host's `installed` bytes may be used."""
    limits = [installed]
    for group in _groups(_SELF, "memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limits += _numbers(group / name)
    return min(limits)


def _allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


@functools.cache
def _core_of(cpu: int) -> str:
    try:
        return (_CPUS / f"cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)


@functools.cache
def _cpu_quota(process: Path) -> float:
    """In cores. It is read once, as a compile opens hundreds of sessions."""
    quotas = [math.inf]
    for group in _groups(process, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            match [number for name in names for number in _numbers(group / name)]:
                case [quota, period]:
                    quotas.append(quota / period)
    return min(quotas)


def _numbers(file: Path) -> list[int]:
    """Those above 0. Where there is no limit, a file has `max` or -1."""
    try:
        return [int(word) for word in file.read_bytes().split() if word.isdigit() and int(word)]
    except OSError:
        return []


def _groups(process: Path, controller: str) -> Iterator[Path]:
    """The folders of the process's cgroups, of either version, and of all visible ones above."""
    try:
        memberships, mounts = (
            os.fsdecode((process / name).read_bytes()) for name in ("cgroup", "mountinfo")
        )
    except OSError:
        return
    own = {
        "cgroup" if names else "cgroup2": PurePosixPath(path)
        for names, path in re.findall(r"^\d+:([^:\n]*):(.*)$", memberships, re.MULTILINE)
        if not names or controller in names.split(",")
    }
    mount = r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$"
    for root, place, kind, options in re.findall(mount, mounts, re.MULTILINE):
        if kind in own and (kind == "cgroup2" or controller in options.split(",")):
            # A container may be shown only its own part of the tree.
            with contextlib.suppress(ValueError):
                below = own[kind].relative_to(_unescaped(root))
                if ".." not in below.parts:
                    yield from (Path(_unescaped(place), each) for each in (below, *below.parents))


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)
