"""Digests: the names that files go by between client, service and workers."""

import hashlib
import re

from graphkiln.errors import invalid_request

PATTERN = r"^sha256:[0-9a-f]{64}$"
EXPECTED = "a digest is 'sha256:' and 64 lower-case hexadecimal digits"

# How much of a file moves at a time. It must fit in one gRPC message.
CHUNK_SIZE = 1 << 20


class Hasher:
    """The digest and size of a file that arrives in pieces."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self.size = 0

    def update(self, chunk: bytes | bytearray) -> None:
        self._hash.update(chunk)
        self.size += len(chunk)

    @property
    def digest(self) -> str:
        return f"sha256:{self._hash.hexdigest()}"


def check(digest: str) -> str:
    """Return `digest`, or raise `invalid_request` if it is not one."""
    if not re.fullmatch(PATTERN, digest):
        raise invalid_request(f"bad digest {digest[:100]!r}: {EXPECTED}")
    return digest
