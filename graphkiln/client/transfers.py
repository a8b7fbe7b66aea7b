"""Move files to and from a service, going on from where a transfer broke."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path

from graphkiln.client.transport import Link, Transport
from graphkiln.errors import Code, GraphkilnError, explaining_os
from graphkiln.protocol import digests

PART_BYTES = 64 << 20
"""A larger file is uploaded in parts, so that a break costs one of them at most."""

OnBytes = Callable[[int], None]
"""Gets how far into the file the transfer is."""


def upload(transport: Transport, link: Link, digest: str, path: Path, tell: OnBytes) -> None:
    size = path.stat().st_size
    if size <= PART_BYTES:
        link.retrying(lambda: transport.upload(digest, _chunks(link, path, 0, size, tell)))
        return

    def send(part: int, start: int, length: int) -> None:
        transport.upload_part(digest, part, length, _chunks(link, path, start, length, tell))

    stored = link.retrying(lambda: transport.upload_status(digest)).parts
    starts = range(0, size, PART_BYTES)
    for part, start in enumerate(starts):
        if stored.get(part) != (length := min(PART_BYTES, size - start)):
            link.retrying(functools.partial(send, part, start, length))
    link.retrying(lambda: transport.finish_upload(digest, len(starts)))


def _chunks(link: Link, path: Path, start: int, length: int, tell: OnBytes) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(start)
        while chunk := file.read(min(digests.CHUNK_SIZE, start + length - file.tell())):
            link.seconds()
            yield chunk
            tell(file.tell())


def download(
    transport: Transport, link: Link, digest: str, path: Path, name: str, tell: OnBytes
) -> None:
    """Write a blob to `path`.

    The service checks only a download from the start. So after a mismatch, a second one either
    mends the file or makes the service drop a damaged blob.
    """
    for _ in range(2):
        with explaining_os(Code.INVALID_OUTPUT, f"cannot write {name!r}"):
            path.parent.mkdir(parents=True, exist_ok=True)
            found = _receive(transport, link, digest, path, tell)
        if found == digest:
            return
    message = f"{name!r} arrived damaged: its digest is {found}, not {digest}"
    raise GraphkilnError(Code.DIGEST_MISMATCH, message)


def _receive(transport: Transport, link: Link, digest: str, path: Path, tell: OnBytes) -> str:
    hasher = digests.Hasher()
    with path.open("wb") as file:

        def rest() -> None:
            if hasher.size and hasher.digest == digest:  # The break came after the last byte.
                return
            for chunk in transport.download(digest, hasher.size):
                link.seconds()
                hasher.update(chunk)
                file.write(chunk)
                tell(hasher.size)

        link.retrying(rest, lambda: hasher.size)
    return hasher.digest
