"""From what a user points at, a file, a folder or a zip, to the model file."""

import contextlib
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

from graphkiln.errors import Code, GraphkilnError, one_line
from graphkiln.ir import foreign
from graphkiln.ir.read import TEXT_SUFFIXES, invalid

_USUAL_NAME = "model.onnx"
_OTHER_SUFFIXES = (".safetensors", ".pt", ".pth", ".pt2", ".bin", ".pb", ".h5", ".keras", ".tflite")
_MAX_MEMBERS = 100_000


@contextlib.contextmanager
def opened(model: object, work: Path | None = None, limit: int | None = None) -> Iterator[Path]:
    """Yield the model file. A zip of at most `limit` bytes is unpacked in `work` for that long."""
    if not isinstance(model, str | os.PathLike):
        message = f"a model is given as a path, not as {type(model).__name__}; save it to a file"
        raise GraphkilnError(Code.INVALID_MODEL, message)
    path = Path(model)
    if path.is_dir():
        yield _model_in(path, path.resolve())
    elif _is_zip(path):
        with tempfile.TemporaryDirectory(prefix="graphkiln-", dir=work) as folder:
            _unpack(path, Path(folder), limit)
            yield _model_in(Path(folder), path)
    else:
        yield path


@contextlib.contextmanager
def bundle(given: Path) -> Iterator[Path]:
    """Yield the folder of a bundle, which may be zipped."""
    if not _is_zip(given):
        yield given
        return
    with opened(given) as model:
        yield model.parent


def _is_zip(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(4) in (b"PK\x03\x04", b"PK\x05\x06")
    except OSError:  # Reading the model says why.
        return False


def _files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def _model_in(folder: Path, given: Path) -> Path:
    """Of the models that are nearest the top: the only one, or the one with the usual name."""
    files = list(_files(folder))
    found = [file for file in files if file.suffix.lower() == ".onnx"]
    found = found or [file for file in files if file.suffix.lower() in TEXT_SUFFIXES]
    if not found:
        for file in files:
            if (
                file.suffix in _OTHER_SUFFIXES
                and file.is_file()
                and (hint := foreign.explain(file))
            ):
                raise invalid(given, f"it holds no .onnx file, but {file.name}: {hint}")
        raise invalid(given, "it holds no .onnx file")
    depth = min(len(file.parts) for file in found)
    found = [file for file in found if len(file.parts) == depth]
    if len(chosen := [file for file in found if file.name == _USUAL_NAME] or found) > 1:
        listed = ", ".join(repr(file.relative_to(folder).as_posix()) for file in chosen[:8])
        raise invalid(given, f"it holds {len(chosen)} models; give one of them: {listed}")
    return chosen[0]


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
