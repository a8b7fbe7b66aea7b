"""Read users' samples, and check them against a model."""

import difflib
import hashlib
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from graphkiln.errors import Code, explaining
from graphkiln.files.samples import invalid_sample, read_array
from graphkiln.ort.session import Feed
from graphkiln.ort.values import from_output, to_input
from graphkiln.rewrite.prepare import fits, spell_shape

# What numpy calls arrays that were saved without names. They go to the inputs in order.
_POSITIONAL = re.compile(r"arr_(\d+)")
_MISSPELT = 0.8
_SHOWN = 12


def check_can_hold_out(feeds: Sequence[Feed]) -> None:
    """Raise if a sample is given twice, since a search would then have seen a held-out one."""
    seen: dict[bytes, int] = {}
    for number, feed in enumerate(feeds, 1):
        digest = hashlib.sha256()
        for name, value in sorted(feed.items()):
            array = np.asarray(from_output(value))
            digest.update(repr((name, array.shape)).encode())
            digest.update(
                repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
            )
        if (first := seen.setdefault(digest.digest(), number)) != number:
            raise invalid_sample(
                number, f"it is the same as sample {first}; max_error needs them distinct"
            )


def read_samples(paths: Sequence[Path], graph: ir.Graph) -> list[Feed]:
    """Read `.npz` samples, raising `invalid_sample` for one that does not fit the graph."""
    return [_fitted(path, graph, number) for number, path in enumerate(paths, 1)]


def read_npz(path: Path, number: int) -> Feed:
    """Every array of the sample."""
    with _opened(path, number) as archive:
        return {key: _read(archive, key, number) for key in _keys(archive)}


def keys_of(path: Path, number: int) -> list[str]:
    """The names of the sample's arrays."""
    with _opened(path, number) as archive:
        return _keys(archive)


def _opened(path: Path, number: int) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path)
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        reason = "not an .npz file, or cut short; save it with numpy.savez, one array an input"
        raise invalid_sample(number, reason) from None


def _keys(archive: zipfile.ZipFile) -> list[str]:
    return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def _read(archive: zipfile.ZipFile, key: str, number: int) -> Any:
    what = f"sample {number}: its array {key!r} cannot be read"
    with explaining(Code.INVALID_SAMPLE, what, Exception), archive.open(f"{key}.npy") as file:
        return read_array(file)


def _fitted(path: Path, graph: ir.Graph, number: int) -> Feed:
    inputs = {value.name or "": value for value in graph.inputs}
    with _opened(path, number) as archive:
        keys = _keys_by_input(_keys(archive), inputs, number)
        return {
            name: _fitted_array(_read(archive, key, number), inputs[name], number)
            for name, key in keys.items()
        }


def _keys_by_input(
    keys: Sequence[str], inputs: Mapping[str, ir.Value], number: int
) -> dict[str, str]:
    """Other keys, such as labels, are passed over, unless one seems meant for an input."""
    listed = [name for name, value in inputs.items() if not value.is_initializer()]
    listing = f"the inputs are {', '.join(map(repr, listed))}"
    found, others = {key: key for key in keys if key in inputs}, []
    for key in keys:
        if key in inputs:
            continue
        if (position := _POSITIONAL.fullmatch(key)) is None:
            others.append(key)
        elif (
            int(position[1]) >= len(listed)
            or found.setdefault(listed[int(position[1])], key) != key
        ):
            raise invalid_sample(number, f"no input is left for its unnamed array {key}; {listing}")
    absent = [name for name in inputs if name not in found]
    for key in others:
        if close := difflib.get_close_matches(key, absent, n=1, cutoff=_MISSPELT):
            raise invalid_sample(
                number, f"the model has no input {key!r}; did you mean {close[0]!r}?"
            )
    for name in absent:
        if name in listed and not isinstance(inputs[name].type, ir.OptionalType):
            held = f"it holds {', '.join(map(repr, keys[:_SHOWN])) or 'nothing'}"
            hint = "; name each array, or .npy file, after its input" * ("arr_0" in keys)
            raise invalid_sample(number, f"input {name!r} is missing; {held}, and {listing}{hint}")
    return found


def _fitted_array(array: Any, value: ir.Value, number: int) -> Any:
    what = f"input {value.name!r}"
    if isinstance(value.type, ir.SequenceType) or value.dtype is None:
        raise invalid_sample(number, f"{what} is not a tensor, so it can only be generated")
    if value.shape is not None and not fits(value.shape, array.shape):
        shapes = f"{spell_shape(array.shape)}, but the model takes {spell_shape(value.shape)}"
        raise invalid_sample(number, f"{what} has shape {shapes}")
    try:
        return to_input(_converted(array, value.dtype))
    except ValueError as error:
        given = "text" if array.dtype.kind in "SU" else array.dtype.name
        wanted = "text" if value.dtype == ir.DataType.STRING else value.dtype.numpy()
        reason = f"{what} is {given}, but the model takes {wanted}{error}"
        raise invalid_sample(number, reason) from None


def _converted(array: Any, dtype: ir.DataType) -> Any:
    """Floats may be rounded; nothing else may be lost. The error ends a sentence."""
    if dtype == ir.DataType.STRING:
        if array.dtype.kind not in "SU" and array.size:
            raise ValueError
        text = np.strings.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array
        return np.asarray(text).astype(object)
    wanted = dtype.numpy()
    if array.dtype.newbyteorder("=") == wanted:
        return array.astype(wanted, copy=False)
    if array.dtype.kind not in "biuf":
        raise ValueError
    with np.errstate(all="ignore"):
        result = array.astype(wanted)
        if dtype.is_floating_point():
            is_lost = np.isfinite(array) & ~np.isfinite(result.astype(np.float64))
        else:  # The way back undoes a change of sign.
            is_lost = (result.astype(array.dtype) != array) | ((result < 0) != (array < 0))
    if is_lost.any():
        raise ValueError(f", which cannot hold its value {array[is_lost].flat[0]}")
    return result
