"""A model's outputs as tensors, which are all that the protocol has. A sequence becomes two."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphkiln_workers.hosting import tensors


class Output(NamedTuple):
    datatype: str
    shape: list[int]
    source: str
    """The model's output that it is made from."""
    make: Callable[[Any], Any]


def served(args: Sequence[Any], shape_of: Callable[[Any], list[int]]) -> dict[str, Output]:
    """By name. Plain tensors come first, for callers who read them by their position."""
    outputs = {
        arg.name: Output(datatype, shape_of(arg), arg.name, np.asarray)
        for arg in args
        if (datatype := tensors.datatype_of(arg.type))
    }
    taken = {arg.name for arg in args}
    for arg in args:
        name, declared = arg.name, arg.type.removeprefix("optional(")
        if found := re.match(r"seq\(map\((\w+), ?(tensor\(\w+\))", declared):
            key, value = tensors.datatype_of(f"tensor({found[1]})"), tensors.datatype_of(found[2])
            outputs[name] = Output(value, [-1, -1], name, _rows)
            outputs[_unused(f"{name}.keys", taken)] = Output(key, [-1], name, _keys)
        elif element := tensors.datatype_of(declared.partition("seq(")[2]):
            outputs[name] = Output(element, [-1], name, _elements)
            outputs[_unused(f"{name}.shapes", taken)] = Output("INT64", [-1, -1], name, _shapes)
    return outputs


def _unused(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "_"
    return name


def _keys(maps: list[dict[Any, Any]]) -> Any:
    """Only ZipMap makes a sequence of maps, and it gives each the same keys."""
    return np.array(list(maps[0]) if maps else [], object)


def _rows(maps: list[dict[Any, Any]]) -> Any:
    keys = _keys(maps).tolist()
    return np.array([[each[key] for key in keys] for each in maps]).reshape(len(maps), len(keys))


def _elements(arrays: list[Any]) -> Any:
    return np.concatenate(arrays, axis=None) if arrays else np.empty(0)


def _shapes(arrays: list[Any]) -> Any:
    rank = max((each.ndim for each in arrays), default=0)
    rows = [[*each.shape, *[-1] * (rank - each.ndim)] for each in arrays]
    return np.array(rows, np.int64).reshape(len(arrays), rank)
