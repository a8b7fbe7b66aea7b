"""Find a model's external data, and confine it to the model's own files."""

from collections.abc import Iterable
from pathlib import Path, PurePosixPath, PureWindowsPath

import onnx

from graphkiln.errors import Code, explaining_os
from graphkiln.ir import protos
from graphkiln.ir.read import LFS_POINTER, OWN_FILE, invalid, read_proto, text_syntax


def data_files(model: Path) -> dict[str, Path]:
    """Map the relative path of each data file that `model` needs to the file."""
    files = locate(read_proto(model), model)
    return {str(PurePosixPath(location)): file for location, file in files.items()}


def is_plain(model: Path, data: Iterable[Path]) -> bool:
    """Whether ONNX Runtime can open it: it reads no text, and follows no link out of the folder."""
    home = model.parent.resolve()
    return not text_syntax(model) and all(file.is_relative_to(home) for file in data)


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
