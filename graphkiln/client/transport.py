"""What the client needs of a connection, whether it is REST or gRPC."""

import functools
import ipaddress
import math
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from graphkiln.errors import Code, GraphkilnError
from graphkiln.protocol.wire import (
    CacheUsage,
    Compilation,
    CompileRequest,
    NamedModel,
    Pruned,
    PruneRequest,
    Target,
    Upload,
)

# How long the service may stay silent, beyond any wait that it was asked for.
PATIENCE_SECONDS = 60.0
# Joining the parts of a very large upload is silent too.
LONG_SECONDS = 3600.0
_PASSING = (Code.UNAVAILABLE, Code.RATE_LIMITED, Code.QUEUE_FULL)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 3.0
# Without a timeout. A service that has never answered is more likely a wrong address than away.
_OUTAGE_SECONDS, _FIRST_CONTACT_SECONDS = 60.0, 2.0

T = TypeVar("T")


@dataclass
class Link:
    """What a transport sends and trusts, and when its caller's time is up."""

    api_key: str | None = field(default=None, repr=False)
    ca_file: str | None = None
    deadline: float = math.inf
    has_answered: bool = False
    is_abandoned: bool = False
    """Set from another thread, to end the call as its deadline would."""
    _resume_at: float = field(default=0, init=False)

    def heed(self, retry_after: str) -> None:
        """Note how many seconds a refusal asks us to wait."""
        if retry_after.isdecimal():
            self._resume_at = time.monotonic() + min(float(retry_after), _OUTAGE_SECONDS)

    def seconds(self, wanted: float = PATIENCE_SECONDS) -> float:
        """How long a step may take. Raises `deadline_exceeded` if no time is left."""
        if (left := self.deadline - time.monotonic()) <= 0 or self.is_abandoned:
            raise GraphkilnError(Code.DEADLINE_EXCEEDED, "the timeout has passed")
        return min(wanted, left)

    def retrying(self, action: Callable[[], T], progress: Callable[[], object] = int) -> T:
        """Run `action` until it works. An outage is over whenever `progress` changes."""
        pause, since, done = _FIRST_PAUSE, None, progress()
        while True:
            try:
                return action()
            except GraphkilnError as error:
                if error.code not in _PASSING:
                    raise
                now = time.monotonic()
                if since is None or progress() != done:
                    pause, since, done = _FIRST_PAUSE, now, progress()
                patience = _OUTAGE_SECONDS if self.has_answered else _FIRST_CONTACT_SECONDS
                if self.deadline == math.inf and now - since > patience:
                    raise
                # Random, so that callers who were cut off together do not come back together.
                wait = max(self._resume_at - now, 0) + pause * random.uniform(0.5, 1)
                time.sleep(max(min(wait, self.deadline - now), 0))
                if time.monotonic() >= self.deadline:
                    message = f"the timeout has passed; the last error: {error.message}"
                    raise GraphkilnError(Code.DEADLINE_EXCEEDED, message) from None
                pause = min(2 * pause, _LONGEST_PAUSE)


class Transport(Protocol):
    """Every method raises `GraphkilnError`, with the service's code where it gave one."""

    def find_missing(self, digests: Sequence[str]) -> list[str]: ...

    def upload(self, digest: str, chunks: Iterable[bytes]) -> None: ...

    def upload_status(self, digest: str) -> Upload: ...

    def upload_part(self, digest: str, part: int, size: int, chunks: Iterable[bytes]) -> None: ...

    def finish_upload(self, digest: str, parts: int) -> None: ...

    def download(self, digest: str, offset: int = 0) -> Iterator[bytes]: ...

    def submit(
        self, request: CompileRequest, wait: float = 0, idempotency_key: str | None = None
    ) -> Compilation: ...

    def get(self, id: str, wait: float = 0) -> Compilation: ...

    def cancel(self, id: str) -> Compilation: ...

    def targets(self) -> list[Target]: ...

    def cache(self) -> CacheUsage: ...

    def prune(self, request: PruneRequest) -> Pruned: ...

    def bind(self, name: str, compilation: str) -> NamedModel: ...

    def close(self) -> None: ...


def no_answer(service: str, cause: str) -> GraphkilnError:
    """The error for a connection that failed. Trying again cannot mend a certificate."""
    if "CERTIFICATE_VERIFY_FAILED" in cause or "Hostname Verification" in cause:
        message = f"the certificate of {service} is not trusted (see --ca-file): {cause}"
        return GraphkilnError(Code.INVALID_RESPONSE, message)
    return GraphkilnError(Code.UNAVAILABLE, f"no answer from the service at {service}: {cause}")


def authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@functools.lru_cache(64)
def is_loopback(host: str) -> bool:
    """Whether `host` is this machine, which a proxy named in the environment cannot reach."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
