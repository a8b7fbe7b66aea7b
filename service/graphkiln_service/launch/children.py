"""Programs that `graphkiln serve` runs: restarted when they exit, and never outliving it."""

import asyncio
import contextlib
import logging
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from graphkiln_workers.process.signals import is_draining

# The shell becomes the program, and leaves behind a subshell that reads a pipe from us. The pipe
# closes however we die, and the subshell then ends its own process group, which is the program's.
_TETHER = 'exec 3<&0; (read _ <&3; kill -INT 0) >/dev/null 2>&1 & exec "$@" 3<&- </dev/null'
_RESTART_SECONDS = 1.0
_STOP_SECONDS = 15.0

log = logging.getLogger(__name__)


@dataclass
class Child:
    name: str
    command: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)
    inherit: Sequence[int] = ()
    drain_seconds: float = 0
    exits: int = 0
    _process: "subprocess.Popen[bytes] | None" = field(default=None, init=False)

    async def keep_running(self) -> None:
        """Run the program until cancelled."""
        while True:
            status = await self._run()
            self.exits += 1
            await asyncio.sleep(_RESTART_SECONDS)
            log.warning("%s exited with status %d; starting it again", self.name, status)

    def replace(self) -> None:
        """Kill the program, so that it is started again."""
        if self._process is not None:
            self._process.kill()

    async def _run(self) -> int:
        with self._start() as process:
            self._process = process
            try:
                return await asyncio.to_thread(process.wait)
            finally:
                try:
                    process.send_signal(signal.SIGTERM if is_draining() else signal.SIGINT)
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        await asyncio.to_thread(process.wait, _STOP_SECONDS + self.drain_seconds)
                finally:
                    process.kill()

    def _start(self) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            ["/bin/sh", "-c", _TETHER, "sh", *self.command],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env={**os.environ, **self.environment},
            pass_fds=self.inherit,
            start_new_session=True,
        )
