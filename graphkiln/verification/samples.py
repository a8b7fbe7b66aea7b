"""Users' sample inputs: gather them into `.npz` files, and check those against a model."""

from __future__ import annotations

import hashlib
import os
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from graphkiln.errors import Code, GraphkilnError, one_line

if TYPE_CHECKING:
    import onnx_ir as ir

Sample = str | os.PathLike[str] | Mapping[str, Any]
"""An `.npz` file, `name:file.npy`, an ONNX `test_data_set` folder, or arrays by input name."""

Feed = dict[str, Any]

# What numpy calls arrays that were saved without names. They go to the inputs in order.
_POSITIONAL = re.compile(r"arr_(\d+)")


def _refuse(sample: object, reason: str) -> GraphkilnError:
    return GraphkilnError(Code.INVALID_SAMPLE, f"sample {sample}: {reason}")


def pack(samples: Sequence[Sample], folder: Path) -> list[Path]:
    """Give one `.npz` file for each sample, writing into `folder` where it is not one already.

    Consecutive `name:file.npy` entries make one sample, until a name comes again.
    """
    samples = [samples] if isinstance(samples, str | os.PathLike | Mapping) else samples
    samples = [] if samples is None else list(samples)
    if not all(isinstance(sample, str | os.PathLike | Mapping) for sample in samples):
        message = "each sample must be a path, or a dictionary of arrays by input name"
        raise GraphkilnError(Code.INVALID_SAMPLE, message)
    paths = []
    for number, sample in enumerate(_gather(samples), 1):
        if not isinstance(sample, Path):
            sample = _write_npz(sample, folder / f"sample-{number}.npz", number)
        paths.append(sample)
    return paths


def check_can_hold_out(feeds: Sequence[Feed]) -> None:
    """Raise unless an error can be measured on samples that a search has not seen."""
    if len(feeds) < 2:
        raise GraphkilnError(
            Code.INVALID_OPTIONS,
            f"precision needs at least two samples, not {len(feeds)}: some to search on, and "
            "others to measure the error on",
        )
    seen: dict[bytes, int] = {}
    for number, feed in enumerate(feeds, 1):
        digest = hashlib.sha256()
        for name, value in sorted(feed.items()):
            array = np.asarray(value)
            digest.update(repr((name, array.shape)).encode())
            digest.update(
                repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
            )
        if (first := seen.setdefault(digest.digest(), number)) != number:
            raise _refuse(
                number, f"it is the same as sample {first}; precision needs them distinct"
            )


def _gather(samples: Sequence[Sample]) -> Iterator[Path | Mapping[str, Any]]:
    named: Feed = {}
    for sample in samples:
        entry = None if isinstance(sample, Mapping) else _named_array(os.fspath(sample))
        if named and (entry is None or entry[0] in named):
            yield named
            named = {}
        if entry is not None:
            named[entry[0]] = _load_npy(entry[1])
        elif isinstance(sample, Mapping):
            yield sample
        elif Path(sample).is_dir():
            yield _read_test_data_set(Path(sample))
        elif Path(sample).is_file():
            yield Path(sample)
        else:
            raise _refuse(repr(os.fspath(sample)), "there is no such file")
    if named:
        yield named


def _named_array(text: str) -> tuple[str, Path] | None:
    """Split `name:file.npy`. Both parts may hold colons, so the file that exists decides."""
    if not text.endswith(".npy"):
        return None
    if Path(text).is_file():
        return "arr_0", Path(text)
    splits = [(text[:i], Path(text[i + 1 :])) for i, letter in enumerate(text) if letter == ":"]
    return next((split for split in splits if split[1].is_file()), None)


def _load_npy(path: Path) -> Any:
    try:
        return np.load(path, allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise _refuse(repr(path.name), f"not a readable .npy file: {one_line(error)}") from None


def _read_test_data_set(folder: Path) -> Feed:
    import onnx

    feed: Feed = {}
    while (path := folder / f"input_{len(feed)}.pb").is_file():
        try:
            tensor = onnx.TensorProto.FromString(path.read_bytes())
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                raise ValueError("its data is external")
            name = tensor.name if tensor.name and tensor.name not in feed else f"arr_{len(feed)}"
            feed[name] = onnx.numpy_helper.to_array(tensor)
        except Exception as error:  # Protobuf's and onnx's errors share no base class.
            reason = f"{path.name} is not an ONNX tensor: {one_line(error)}"
            raise _refuse(repr(folder.name), reason) from None
    if not feed:
        raise _refuse(repr(folder.name), "the folder has no input_0.pb")
    return feed


def _write_npz(arrays: Mapping[str, Any], path: Path, number: int) -> Path:
    """Equal arrays give equal bytes, so that they find the same cached result."""
    with zipfile.ZipFile(path, "w") as archive:
        for name in sorted(arrays):
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as file:
                try:
                    array = np.asarray(arrays[name])
                    if array.dtype == object and all(isinstance(s, str) for s in array.flat):
                        array = array.astype(str)
                    np.lib.format.write_array(file, array, allow_pickle=False)
                except ValueError:
                    raise _refuse(number, f"{name!r} is not an array of numbers or text") from None
    return path


def read_samples(paths: Sequence[Path], graph: ir.Graph) -> list[Feed]:
    """Read `.npz` samples, raising `invalid_sample` for one that does not fit the graph."""
    return [_fitted(_read_npz(path, number), graph, number) for number, path in enumerate(paths, 1)]


def _read_npz(path: Path, number: int) -> Feed:
    if not zipfile.is_zipfile(path):
        raise _refuse(number, "not an .npz file; save it with numpy.savez, one array an input")
    try:
        with np.load(path, allow_pickle=False) as archive:
            return {name: np.asarray(archive[name]) for name in archive.files}
    except Exception as error:  # zipfile, zlib and numpy each have their own.
        raise _refuse(number, f"the .npz file cannot be read: {one_line(error)}") from None


def _fitted(arrays: Feed, graph: ir.Graph, number: int) -> Feed:
    inputs = {value.name or "": value for value in graph.inputs}
    required = [name for name, value in inputs.items() if not value.is_initializer()]
    listing = f"the inputs are {', '.join(map(repr, required))}"
    feed = {}
    for name, array in arrays.items():
        position = _POSITIONAL.fullmatch(name)
        if name not in inputs and position and int(position[1]) < len(required):
            name = required[int(position[1])]
        if name not in inputs:
            raise _refuse(number, f"the model has no input {name!r}; {listing}")
        feed[name] = _fitted_array(array, inputs[name], number)
    for name in required:
        if name not in feed and type(inputs[name].type).__name__ != "OptionalType":
            raise _refuse(number, f"input {name!r} is missing; {listing}")
    return feed


def _fitted_array(array: Any, value: ir.Value, number: int) -> Any:
    import onnx_ir as ir

    from graphkiln.ir.prepare import fits, spell_shape

    what = f"input {value.name!r}"
    if isinstance(value.type, ir.SequenceType) or value.dtype is None:
        raise _refuse(number, f"{what} is not a tensor, so it can only be generated")
    if value.dtype == ir.DataType.STRING and array.dtype.kind in "SU":
        array = array.astype(str).astype(object)
    elif array.dtype.newbyteorder("=") != value.dtype.numpy():
        wanted = "text" if value.dtype == ir.DataType.STRING else value.dtype.numpy()
        raise _refuse(number, f"{what} is {array.dtype.name}, but the model takes {wanted}")
    if value.shape is not None and not fits(value.shape, array.shape):
        shapes = f"{spell_shape(array.shape)}, but the model takes {spell_shape(value.shape)}"
        raise _refuse(number, f"{what} has shape {shapes}")
    return array.astype(array.dtype.newbyteorder("="), copy=False)
