"""Find a model's external data, and confine it to the model's own files."""

import functools
import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath

import onnx

from graphkiln.errors import Code, explaining_os
from graphkiln.ir import omitted, protos
from graphkiln.ir.read import LFS_POINTER, OWN_FILE, invalid, read_proto, text_syntax
from graphkiln.ir.tensors import chunks
from graphkiln.ir.wire import Span


def data_files(model: Path) -> dict[str, Path]:
    """Map the relative path of each data file that `model` needs to the file."""
    files = locate(read_proto(model), model)
    return {str(PurePosixPath(location)): file for location, file in files.items()}


def is_plain(model: Path, data: Iterable[Path]) -> bool:
    """Whether ONNX Runtime can open the file as it is, or needs a copy that we have saved.

    It reads no text, follows no link out of the folder, and dies of a bias without a name.
    """
    home = model.parent.resolve()
    is_readable = not text_syntax(model) and all(file.is_relative_to(home) for file in data)
    return is_readable and not omitted.has_unnamed_bias(read_proto(model))


def check_checksums(proto: onnx.ModelProto, model: Path, files: Mapping[str, Path]) -> None:
    """The standard's `checksum` is the SHA-1 of the file. Some writers give the tensor's own."""

    @functools.cache
    def sha1(location: str, offset: int = 0, length: int | None = None) -> str:
        digest, file = hashlib.sha1(usedforsecurity=False), files[location]
        rest = max(file.stat().st_size - offset, 0)
        for chunk in chunks(Span(file, offset, rest if length is None else min(length, rest))):
            digest.update(chunk)
        return digest.hexdigest()

    for tensor in filter(protos.is_external, protos.tensors(proto)):
        entries = protos.external_entries(tensor)
        location, stated = entries.get("location", ""), entries.get("checksum", "").strip().lower()
        if not stated or location not in files or stated == sha1(location):
            continue
        span = entries.get("offset", "0"), entries.get("length", "")
        if not all(each.isdecimal() for each in span) or stated != sha1(location, *map(int, span)):
            what = f"the external data file {location!r} of tensor {tensor.name!r}"
            raise invalid(model, f"{what} fails its checksum; it is damaged, or of another model")


def locate(proto: onnx.ModelProto, model: Path) -> dict[str, Path]:
    """Map each location that the tensors of `proto`, read from `model`, name to its real file."""
    files: dict[str, Path] = {}
    for tensor in filter(protos.is_external, protos.tensors(proto)):
        location = protos.external_entries(tensor).get("location", "")
        if location != OWN_FILE and location not in files:
            files[location] = _confine(model, location, tensor.name)
    return files


def _confine(model: Path, location: str, tensor: str) -> Path:
    what = f"the external data file {location!r} of tensor {tensor!r}"
    if not isinstance(location, str) or not location or "\0" in location:
        raise invalid(model, f"{what} has no usable name")
    # Windows' rules are the stricter ones: they also know drives and backslashes.
    spelled = PureWindowsPath(location)
    if spelled.anchor or ".." in spelled.parts:
        raise invalid(model, f"{what} is outside the model's folder")
    try:
        file = (model.parent / location).resolve(strict=True)
    except (OSError, RuntimeError):
        raise invalid(model, f"{what} is missing; it must accompany the model") from None
    # A download cache links the model and its data into one folder of blobs.
    homes = model.parent.resolve(), model.resolve().parent
    if not any(file.is_relative_to(home) for home in homes):
        raise invalid(model, f"{what} links to a place outside the model's folder")
    if not file.is_file():
        raise invalid(model, f"{what} is not a regular file")
    unreadable = f"{model.name}: {what} cannot be read"
    with explaining_os(Code.INVALID_MODEL, unreadable), file.open("rb") as data:
        head = data.read(len(LFS_POINTER))
    if head == LFS_POINTER:
        raise invalid(model, f"{what} is a Git LFS pointer; run `git lfs pull`")
    return file
