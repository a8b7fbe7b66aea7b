"""A result as a zip file that is written while it is sent."""

import io
import stat
import zipfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

from graphkiln.protocol.wire import Blob
from graphkiln_workers.store.blobs import Download


class _Sink(io.RawIOBase):
    """Holds what zipfile wrote since it was last drained. It cannot seek, so zipfile streams."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def write(self, data: Any) -> int:
        self._pieces.append(bytes(data))
        return len(data)

    def drain(self) -> bytes:
        pieces, self._pieces = self._pieces, []
        return b"".join(pieces)


async def zipped(
    files: Mapping[str, Blob], open_blob: Callable[[str], Awaitable[Download]]
) -> AsyncIterator[bytes]:
    """Equal results give equal bytes. Nothing is compressed, as weights hardly shrink."""
    sink = _Sink()
    with zipfile.ZipFile(sink, "w") as archive:
        for path, blob in sorted(files.items()):
            entry = zipfile.ZipInfo(path)
            entry.external_attr = (stat.S_IFREG | 0o644) << 16
            # Known in advance, so that zipfile can choose the 64-bit format for a large file.
            entry.file_size = blob.size
            with archive.open(entry, "w") as member:
                async for chunk in (await open_blob(blob.digest)).chunks:
                    member.write(chunk)
                    yield sink.drain()
    yield sink.drain()
