"""Read users' samples, and check them against a model."""

import hashlib
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from graphkiln.errors import Code, explaining, invalid_options
from graphkiln.files.samples import invalid_sample
from graphkiln.ort.session import Feed
from graphkiln.rewrite.prepare import fits, spell_shape

# What numpy calls arrays that were saved without names. They go to the inputs in order.
_POSITIONAL = re.compile(r"arr_(\d+)")


def check_can_hold_out(feeds: Sequence[Feed]) -> None:
    """Raise unless an error can be measured on samples that a search has not seen."""
    if len(feeds) < 2:
        raise invalid_options(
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
            raise invalid_sample(
                number, f"it is the same as sample {first}; precision needs them distinct"
            )


def read_samples(paths: Sequence[Path], graph: ir.Graph) -> list[Feed]:
    """Read `.npz` samples, raising `invalid_sample` for one that does not fit the graph."""
    return [_fitted(read_npz(path, number), graph, number) for number, path in enumerate(paths, 1)]


def read_npz(path: Path, number: int) -> Feed:
    if not zipfile.is_zipfile(path):
        raise invalid_sample(
            number, "not an .npz file; save it with numpy.savez, one array an input"
        )
    what = f"sample {number}: the .npz file cannot be read"
    # zipfile, zlib and numpy each have errors of their own.
    with explaining(Code.INVALID_SAMPLE, what, Exception), np.load(path, allow_pickle=False) as npz:
        return {name: np.asarray(npz[name]) for name in npz.files}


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
            raise invalid_sample(number, f"the model has no input {name!r}; {listing}")
        feed[name] = _fitted_array(array, inputs[name], number)
    for name in required:
        if name not in feed and not isinstance(inputs[name].type, ir.OptionalType):
            raise invalid_sample(number, f"input {name!r} is missing; {listing}")
    return feed


def _fitted_array(array: Any, value: ir.Value, number: int) -> Any:
    what = f"input {value.name!r}"
    if isinstance(value.type, ir.SequenceType) or value.dtype is None:
        raise invalid_sample(number, f"{what} is not a tensor, so it can only be generated")
    if value.dtype == ir.DataType.STRING and array.dtype.kind in "SU":
        array = array.astype(str).astype(object)
    elif array.dtype.newbyteorder("=") != value.dtype.numpy():
        wanted = "text" if value.dtype == ir.DataType.STRING else value.dtype.numpy()
        raise invalid_sample(number, f"{what} is {array.dtype.name}, but the model takes {wanted}")
    if value.shape is not None and not fits(value.shape, array.shape):
        shapes = f"{spell_shape(array.shape)}, but the model takes {spell_shape(value.shape)}"
        raise invalid_sample(number, f"{what} has shape {shapes}")
    return array.astype(array.dtype.newbyteorder("="), copy=False)
