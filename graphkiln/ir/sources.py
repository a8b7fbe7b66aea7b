"""From what a user points at, a file, a folder or a zip, to the model's files."""

import contextlib
import os
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path

from graphkiln.errors import Code, GraphkilnError, one_line
from graphkiln.ir import foreign
from graphkiln.ir.folders import Folder
from graphkiln.ir.read import invalid
from graphkiln.scratch import scratch_folder

_MAX_MEMBERS = 100_000


@contextlib.contextmanager
def unpacked(model: object, work: Path | None = None, limit: int | None = None) -> Iterator[Path]:
    """Yield the path itself. For a zip of at most `limit` bytes, yield its contents in `work`."""
    if not isinstance(model, str | os.PathLike):
        message = f"a model is given as a path, not as {type(model).__name__}; save it to a file"
        raise GraphkilnError(Code.INVALID_MODEL, message)
    if not _is_zip(path := Path(model)):
        yield path
        return
    with scratch_folder(work) as folder:
        _unpack(path, folder, limit)
        while len(entries := _visible(folder)) == 1 and entries[0].is_dir():
            folder = entries[0]
        yield folder


def _visible(folder: Path) -> list[Path]:
    return [each for each in folder.iterdir() if not each.name.startswith((".", "__MACOSX"))]


@contextlib.contextmanager
def whole(model: object, work: Path | None = None, limit: int | None = None) -> Iterator[Folder]:
    """Yield all the graphs of a file, a folder or a zip, with the files that go with them."""
    with unpacked(model, work, limit) as path:
        yield Folder.read(path, _shown(model)) if path.is_dir() else Folder.of_file(path)


@contextlib.contextmanager
def opened(model: object, work: Path | None = None, limit: int | None = None) -> Iterator[Path]:
    """Yield the one graph of a file, a folder or a zip."""
    with whole(model, work, limit) as folder:
        yield folder.sole()


def _shown(model: object) -> Path:
    assert isinstance(model, str | os.PathLike)
    return Path(model).resolve() if Path(model).is_dir() else Path(model)


def _is_zip(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(4) in (b"PK\x03\x04", b"PK\x05\x06")
    except OSError:  # Reading the model says why.
        return False


def _unpack(path: Path, folder: Path, limit: int | None) -> None:
    """zipfile keeps each name inside `folder`, makes no links, and stops at the declared size."""
    try:
        if hint := foreign.explain(path):
            raise invalid(path, hint)
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            size, room = sum(each.file_size for each in members), shutil.disk_usage(folder).free
            if size > (most := min(room, limit or room)) or len(members) > _MAX_MEMBERS:
                holds = f"the zip holds {len(members):,} files of {size:,} bytes"
                message = f"{holds}, and there is room for {_MAX_MEMBERS:,} of {most:,}"
                raise GraphkilnError(Code.TOO_LARGE, f"{path.name}: {message}")
            for member in members:
                member.filename = _name_of(member)
                archive.extract(member, folder)
    except GraphkilnError:
        raise
    except Exception as error:  # zipfile and each of its codecs have their own.
        raise invalid(path, f"the zip cannot be unpacked: {one_line(error)}") from None


def _name_of(member: zipfile.ZipInfo) -> str:
    """Info-ZIP and macOS write UTF-8 without saying so, and PowerShell backslashes."""
    name = member.filename
    if not member.flag_bits & 0x800:
        with contextlib.suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")
