"""The time and memory that a compile may take, on a worker or in the command's own process."""

import contextlib
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import psutil
from pydantic import BaseModel, ByteSize, Field, ValidationError

from graphkiln.errors import Code, GraphkilnError
from graphkiln.runtime import capacity

DEFAULT_SECONDS = 3600


class _Variables(BaseModel, allow_inf_nan=False):
    GRAPHKILN_COMPILE_TIMEOUT: float = Field(default=DEFAULT_SECONDS, gt=0)
    GRAPHKILN_COMPILE_MEMORY: ByteSize | None = Field(default=None, gt=0)


@dataclass(frozen=True)
class Limits:
    """What one compile may use, with all the processes that it starts."""

    seconds: float = math.inf
    memory: float = math.inf

    @classmethod
    def of(cls, seconds: float, memory: int | None) -> Self:
        """Without `memory`, three quarters of what is usable."""
        return cls(seconds, memory or usable_memory() * 3 // 4)

    @classmethod
    def of_environment(cls) -> Self:
        """Raises `invalid_settings` for a variable that cannot be read."""
        try:
            given = _Variables.model_validate({k: text for k, text in os.environ.items() if text})
        except ValidationError as error:
            faults = (f"{each['loc'][0]}: {each['msg']}" for each in error.errors())
            raise GraphkilnError(Code.INVALID_SETTINGS, "; ".join(faults)) from None
        return cls.of(given.GRAPHKILN_COMPILE_TIMEOUT, given.GRAPHKILN_COMPILE_MEMORY)

    def enforce(self, seconds: float, memory: int, where: str = "") -> None:
        if seconds > self.seconds:
            limit = f"{self.seconds:g} s (GRAPHKILN_COMPILE_TIMEOUT)"
            raise GraphkilnError(Code.TIME_LIMIT, f"the compile ran past {limit}{where}")
        if memory > self.memory:
            limit = f"{self.memory / 2**20:.0f} MiB (GRAPHKILN_COMPILE_MEMORY)"
            raise GraphkilnError(Code.MEMORY_LIMIT, f"the compile needed over {limit}{where}")


def usable_memory() -> int:
    """The host's memory, or the container's if that has a limit."""
    return capacity.memory(psutil.virtual_memory().total)


def memory_below(pid: int) -> int:
    """The memory of a process's descendants."""
    try:
        return memory_of(psutil.Process(pid).children(recursive=True))
    except psutil.Error:
        return 0


def memory_of(processes: Iterable[psutil.Process]) -> int:
    """Resident memory, less mapped files, which can be dropped.

    It is watched rather than capped, because ONNX Runtime hangs under RLIMIT_AS.
    """
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            memory = process.memory_info()
            total += memory.rss - getattr(memory, "shared", 0)
    return total
