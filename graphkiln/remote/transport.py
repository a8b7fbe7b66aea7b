"""What the client needs of a connection, whether it is REST or gRPC."""

import ipaddress
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from graphkiln.remote.wire import Compilation, CompileRequest, Target

# How long the service may stay silent, beyond any wait that it was asked for.
PATIENCE_SECONDS = 60.0


class Transport(Protocol):
    """Every method raises `GraphkilnError`, with the service's code where it gave one."""

    def find_missing(self, digests: Sequence[str]) -> list[str]: ...

    def upload(self, digest: str, chunks: Iterable[bytes]) -> None: ...

    def download(self, digest: str) -> Iterator[bytes]: ...

    def submit(
        self, request: CompileRequest, wait: float = 0, idempotency_key: str | None = None
    ) -> Compilation: ...

    def get(self, id: str, wait: float = 0) -> Compilation: ...

    def cancel(self, id: str) -> Compilation: ...

    def targets(self) -> list[Target]: ...

    def close(self) -> None: ...


def is_loopback(host: str) -> bool:
    """Whether `host` is this machine, which a proxy named in the environment cannot reach."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
