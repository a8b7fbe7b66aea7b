"""Gather users' sample inputs into `.npz` files, and remember what the user calls them."""

import contextlib
import functools
import json
import os
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from graphkiln.errors import Code, GraphkilnError, explaining_os, one_line

Sample = str | os.PathLike[str] | Mapping[str, Any]
"""An `.npz`, `.npy` or JSON file, `name:file.npy`, a folder of samples, or arrays by input name."""

InputNames = Callable[[], Sequence[str]]

NUMBERED = re.compile(r"(?<!['\"\w])sample (\d+)\b(?!['\"]| \()")
_NUMBER = re.compile(r"[-_. ]?(\d+)$")
_UNNAMED = "arr_0"


class Packed(list[Path]):
    """One `.npz` file for each sample.

    A compile knows a sample only by its number, so that no result or cache depends on the name of a
    file. The caller's side adds the names to what a compile says.
    """

    def __init__(self) -> None:
        super().__init__()
        self.origins: dict[int, Sequence[str]] = {}

    def named(self, text: str) -> str:
        """Follow each `sample 2` in a message with the files that it came from."""

        def with_files(found: re.Match[str]) -> str:
            files = self.origins.get(int(found[1]))
            return f"{found[0]} ({', '.join(map(repr, files))})" if files else found[0]

        return NUMBERED.sub(with_files, text)

    @contextlib.contextmanager
    def naming(self) -> Iterator[None]:
        """Do that for the errors of this block."""
        try:
            yield
        except GraphkilnError as error:
            if (message := self.named(error.message)) == error.message:
                raise
            raise GraphkilnError(error.code, message) from None


class _Found(NamedTuple):
    content: Path | Mapping[str, Any]
    files: Sequence[str]


class _Array(NamedTuple):
    name: str
    file: Path


def invalid_sample(sample: int | Path, reason: str) -> GraphkilnError:
    """The error for the sample of that number, or in that file."""
    label = repr(str(sample)) if isinstance(sample, Path) else sample
    return GraphkilnError(Code.INVALID_SAMPLE, f"sample {label}: {reason}")


def read_array(file: IO[bytes]) -> Any:
    """Read the `.npy` format, or raise `ValueError` with the reason. Nothing is ever unpickled."""
    try:
        return np.lib.format.read_array(file, allow_pickle=False)
    except Exception as error:  # The header is Python text, and zipfile has errors of its own.
        if "allow_pickle" in str(error):
            raise ValueError(
                "it holds Python objects, which are not safe to load; save text, such as a column "
                "of pandas, as `array.astype(str)`, and a dictionary with `numpy.savez`"
            ) from None
        raise ValueError(f"it is damaged, or not from numpy: {one_line(error)}") from None


def pack(samples: Sequence[Sample], folder: Path, *models: Path) -> Packed:
    """Give one `.npz` file for each sample, writing into `folder` where it is not one already.

    Consecutive `.npy` files make one sample, until an input comes again. The inputs of `models`
    tell which files are named after one.
    """
    is_one = isinstance(samples, str | os.PathLike | Mapping) or not isinstance(samples, Iterable)
    samples = [] if samples is None else [samples] if is_one else list(samples)  # type: ignore[list-item]
    if not all(isinstance(sample, str | os.PathLike | Mapping) for sample in samples):
        message = "each sample must be a path, or a dictionary of arrays by input name"
        raise GraphkilnError(Code.INVALID_SAMPLE, message)
    inputs, packed = functools.cache(lambda: _input_names(models)), Packed()
    with packed.naming():
        for number, (content, files) in enumerate(_gather(samples, inputs), 1):
            packed.origins[number] = files
            if not isinstance(content, Path):
                content = _write_npz(content, folder / f"sample-{number}.npz", number, inputs)
            packed.append(content)
    return packed


def _input_names(models: Sequence[Path]) -> list[str]:
    from graphkiln.ir.read import read_proto

    return list(dict.fromkeys(v.name for model in models for v in read_proto(model).graph.input))


def _gather(samples: Iterable[Sample], inputs: InputNames) -> Iterator[_Found]:
    arrays: dict[str, Path] = {}
    for sample in samples:
        entry = None
        if not isinstance(sample, Mapping):
            with explaining_os(Code.INVALID_SAMPLE, f"sample {str(sample)!r}"):
                entry = _named_array(os.fspath(sample), inputs)
        if arrays and (entry is None or entry.name in arrays):
            yield _read_arrays(arrays, inputs)
            arrays = {}
        if entry is not None:
            arrays[entry.name] = entry.file
        elif isinstance(sample, Mapping):
            yield _Found(sample, ())
        else:
            yield from _read_path(Path(sample), inputs)
    if arrays:
        yield _read_arrays(arrays, inputs)


def _named_array(text: str, inputs: InputNames) -> _Array | None:
    """Split `name:file.npy`. Both parts may hold colons, so the file that exists decides."""
    if not text.lower().endswith(".npy"):
        return None
    if Path(text).is_file():
        return _Array(_input_for(Path(text).stem, inputs()), Path(text))
    splits = (_Array(text[:i], Path(text[i + 1 :])) for i, c in enumerate(text) if c in ":=")
    return next((split for split in splits if split.file.is_file()), None)


def _input_for(stem: str, inputs: Sequence[str]) -> str:
    """The input that a file is named after, with or without a number, or else the first.

    A name may hold `/` or `:`. ONNX's own test data numbers the inputs, as `input_1`.
    """

    def plain(name: str) -> str:
        return re.sub(r"\W", "_", name).casefold()

    for given in (stem, _NUMBER.sub("", stem)):
        alike = [given] if given in inputs else [n for n in inputs if plain(n) == plain(given)]
        if len(alike) == 1:
            return alike[0]
    place = re.fullmatch(r"input_(\d{1,4})", stem)
    return inputs[int(place[1])] if place and int(place[1]) < len(inputs) else _UNNAMED


def _read_arrays(files: Mapping[str, Path], inputs: InputNames) -> _Found:
    if inputs() and files.keys() >= set(inputs()):  # Any other holds outputs or labels.
        files = {name: path for name, path in files.items() if name != _UNNAMED}
    arrays = {}
    for name, path in files.items():
        try:
            with path.open("rb") as file:
                arrays[name] = read_array(file)
        except (OSError, ValueError) as error:
            raise invalid_sample(path, f"not a readable .npy file: {error}") from None
    return _Found(arrays, [str(path) for path in files.values()])


def _read_path(path: Path, inputs: InputNames) -> Iterator[_Found]:
    try:
        if path.is_dir():
            yield from _read_folder(path, inputs)
        elif not path.is_file():
            raise invalid_sample(path, "there is no such file")
        elif path.suffix.lower() == ".json":
            yield from (_Found(each, [str(path)]) for each in _read_json(path))
        else:
            path.open("rb").close()
            yield _Found(path, [str(path)])
    except OSError as error:
        raise invalid_sample(path, f"it cannot be read: {error.strerror}") from None


def _read_folder(folder: Path, inputs: InputNames) -> Iterator[_Found]:
    """The samples in it, or else those in its own folders, with `2` before `10`."""
    if (folder / "input_0.pb").is_file():
        yield _Found(_read_test_data_set(folder), [str(folder)])
        return
    entries = sorted(
        (path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX"))),
        key=lambda path: (re.sub(r"\d+", lambda number: number[0].zfill(20), path.name), path),
    )
    arrays = sorted(
        _with_suffix(entries, ".npy"),
        key=lambda path: 0 if path.stem in inputs() else _number_of(path.stem),
    )
    files = [*_with_suffix(entries, ".npz"), *arrays, *_with_suffix(entries, ".json")]
    # The others are outputs, labels or settings. If that is all there is, the error will say more.
    found = [path for path in files if _has_inputs(path, inputs())]
    found = found or _with_suffix(entries, ".npz") or arrays
    found = found or [
        path
        for path in entries
        if path.is_dir() and (any(path.glob("*.np[yz]")) or (path / "input_0.pb").is_file())
    ]
    if not (found := found or _with_suffix(entries, ".json")):
        raise invalid_sample(folder, "the folder has no .npz, .npy or .json file and no input_0.pb")
    yield from _gather(found, inputs)


def _number_of(stem: str) -> int:
    return int(found[1]) + 1 if (found := _NUMBER.search(stem)) else 0


def _has_inputs(path: Path, inputs: Sequence[str]) -> bool:
    if (suffix := path.suffix.lower()) == ".npy":
        return _input_for(path.stem, inputs) != _UNNAMED
    if suffix == ".json":
        try:
            data = json.loads(path.read_bytes())
        except (ValueError, RecursionError):  # Its reader says so.
            return True
        first = data[0] if isinstance(data, list) and data else data
        return isinstance(first, dict) and not first.keys().isdisjoint(inputs)
    try:
        with zipfile.ZipFile(path) as archive:
            return not {f"{name}.npy" for name in (*inputs, _UNNAMED)}.isdisjoint(
                archive.namelist()
            )
    except zipfile.BadZipFile:  # Its reader says so.
        return True


def _with_suffix(paths: Iterable[Path], suffix: str) -> list[Path]:
    return [path for path in paths if path.suffix.lower() == suffix and path.is_file()]


def _read_json(path: Path) -> list[Mapping[str, Any]]:
    from graphkiln.pattern_format.documents import without_repeats

    try:
        data = json.loads(path.read_bytes(), object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise invalid_sample(path, f"it is not valid JSON: {one_line(error)}") from None
    samples = data if isinstance(data, list) else [data]
    if not samples or not all(isinstance(each, dict) for each in samples):
        raise invalid_sample(path, 'expected values by input name, such as {"x": [[1, 2]]}')
    return samples


def _read_test_data_set(folder: Path) -> dict[str, Any]:
    import onnx
    from google.protobuf.message import DecodeError

    feed: dict[str, Any] = {}
    while (path := folder / f"input_{len(feed)}.pb").is_file():
        try:
            tensor = onnx.TensorProto.FromString(path.read_bytes())
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                raise ValueError("its data is external")
            name = tensor.name if tensor.name and tensor.name not in feed else f"arr_{len(feed)}"
            feed[name] = onnx.numpy_helper.to_array(tensor)
        except (DecodeError, ValueError, TypeError, KeyError) as error:
            raise invalid_sample(path, f"not an ONNX tensor: {one_line(error)}") from None
    return feed


def _as_array(value: object) -> Any:
    """None for what `.npy` could only pickle."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):  # The last two are from tensors of PyTorch.
        return None
    if not array.dtype.hasobject:
        return array
    items = [
        each.decode(errors="replace") if isinstance(each, bytes) else each for each in array.flat
    ]
    if all(isinstance(each, str) for each in items):
        return np.array(items, str).reshape(array.shape)
    is_numbers = all(isinstance(each, int | float | np.number) for each in items)
    numbers = np.array(items).reshape(array.shape) if is_numbers else array
    return None if numbers.dtype.hasobject else numbers


def _write_npz(values: Mapping[str, Any], path: Path, number: int, inputs: InputNames) -> Path:
    """Equal arrays give equal bytes, so that they find the same cached result."""
    with zipfile.ZipFile(path, "w") as archive:
        for name in sorted(values, key=str):
            if (array := _as_array(values[name])) is not None:
                with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as file:
                    np.lib.format.write_array(file, array, allow_pickle=False)
            elif not inputs() or name in inputs():
                raise invalid_sample(number, f"{name!r} is not an array of numbers or text")
    return path
