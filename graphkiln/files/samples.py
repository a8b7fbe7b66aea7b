"""Gather users' sample inputs into `.npz` files."""

import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.errors import Code, GraphkilnError, explaining, one_line

Sample = str | os.PathLike[str] | Mapping[str, Any]
"""An `.npz` file, `name:file.npy`, an ONNX `test_data_set` folder, or arrays by input name."""


def invalid_sample(sample: object, reason: str) -> GraphkilnError:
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


def _gather(samples: Sequence[Sample]) -> Iterator[Path | Mapping[str, Any]]:
    named: dict[str, Any] = {}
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
            raise invalid_sample(repr(os.fspath(sample)), "there is no such file")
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
    what = f"sample {path.name!r}: not a readable .npy file"
    with explaining(Code.INVALID_SAMPLE, what, OSError, ValueError, EOFError):
        return np.load(path, allow_pickle=False)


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
        except (DecodeError, OSError, ValueError, TypeError, KeyError) as error:
            reason = f"{path.name} is not an ONNX tensor: {one_line(error)}"
            raise invalid_sample(repr(folder.name), reason) from None
    if not feed:
        raise invalid_sample(repr(folder.name), "the folder has no input_0.pb")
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
                    raise invalid_sample(
                        number, f"{name!r} is not an array of numbers or text"
                    ) from None
    return path
