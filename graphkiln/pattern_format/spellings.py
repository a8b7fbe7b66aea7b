"""Options' values as people type them. What is not understood is left for validation to refuse."""

import numbers
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

SIZES = re.compile(r"[\[(]?\s*(-?[0-9]+(\s*[,xX\u00d7]\s*-?[0-9]+)*\s*,?)?\s*[\])]?")
METRICS = ("l2", "cosine", "top1", "kl", "rank")


def as_name(value: object) -> object:
    """Many tensors have a number for a name."""
    return str(value) if isinstance(value, int) and not isinstance(value, bool) else value


def as_names(value: object) -> object:
    """One name stands for a list of one."""
    names = [value] if isinstance(value, str | int) else value
    return [as_name(name) for name in names] if isinstance(names, list | tuple) else names


def as_word(value: object) -> object:
    """One of our own words, which are all in lower case."""
    return unicodedata.normalize("NFKC", value).strip().lower() if isinstance(value, str) else value


def as_number(value: object, unit: str) -> object:
    """A number that may be followed by its `unit`, of which `%` is a hundredth."""
    if not isinstance(value, str) or not (text := value.strip().lower()).endswith(unit):
        return value
    try:
        return float(text.removesuffix(unit).strip() + "e-2" * (unit == "%"))
    except ValueError:
        return value


def as_pairs(value: object, form: str = "NAME=VALUE") -> object:
    """A mapping, or entries such as `Conv=cpu`. The first part may hold `=` itself."""
    if isinstance(value, Mapping):
        return {as_name(name): each for name, each in value.items()}
    entries = [value] if isinstance(value, str) else value
    if not isinstance(entries, list | tuple) or not all(isinstance(e, str) for e in entries):
        return value
    pairs: dict[str, str] = {}
    for entry in entries:
        name, _, given = entry.rpartition("=")
        if not name or not given:
            raise ValueError(f"expected {form}, not {entry!r}")
        if pairs.setdefault(name, given) != given:
            raise ValueError(f"{name!r} is given twice")
    return pairs


def as_shapes(value: object) -> object:
    """A mapping, entries such as `x:1,3,8,8`, or the sizes of the only input."""
    if isinstance(value, Mapping):
        return {as_name(name): _as_sizes(sizes) for name, sizes in value.items()}
    entries = [value] if isinstance(value, str) else value
    if not isinstance(entries, list | tuple):
        return value
    if all(isinstance(entry, str) for entry in entries):
        return parse_shapes(entries)
    return value if any(isinstance(e, Mapping) for e in entries) else {"": _as_sizes(entries)}


def _as_sizes(sizes: Any) -> object:
    if isinstance(sizes, str) and sizes.strip() and SIZES.fullmatch(sizes.strip()):
        return _numbers(sizes)
    if isinstance(sizes, numbers.Integral):
        return [sizes]
    if isinstance(sizes, list | tuple):
        return [-1 if size is None else size for size in sizes]
    return sizes


def _numbers(text: str) -> list[int]:
    return [int(size) for size in re.findall(r"-?[0-9]+", text)]


def parse_shapes(entries: Iterable[str]) -> dict[str, list[int]]:
    """Read entries such as `x:1,3,8,8`. A name may hold colons, or be left out."""
    shapes: dict[str, list[int]] = {}
    for entry in entries:
        name, _, sizes = entry.strip().rpartition(":")
        if not entry.strip() or not SIZES.fullmatch(sizes.strip()):
            raise ValueError(f"expected NAME:SIZES, such as x:1,3,224,224, not {entry!r}")
        if name in shapes:
            raise ValueError(f"{name!r} is given twice")
        shapes[name] = _numbers(sizes)
    return shapes


def as_metrics(value: object) -> object:
    """Entries such as `logits:kl`, or a mapping, in the one spelling that equal requests share."""
    if isinstance(value, Mapping):
        value = [f"{name}:{metric}" if name != "" else metric for name, metric in value.items()]
    entries = [value] if isinstance(value, str) else value
    if not isinstance(entries, list | tuple) or not all(isinstance(e, str) for e in entries):
        return value
    metrics = parse_metrics(entries)
    if metrics.get("", "l2") == "l2":
        metrics = {name: metric for name, metric in metrics.items() if name}
    return [f"{name}:{metric}" if name else metric for name, metric in sorted(metrics.items())]


def parse_metrics(entries: Iterable[str]) -> dict[str, str]:
    """The metrics by output, whose name may hold colons. The one for all has an empty name."""
    metrics: dict[str, str] = {}
    for entry in entries:
        name, _, word = entry.strip().rpartition(":")
        if (metric := str(as_word(word))) not in METRICS:
            raise ValueError(f"expected [OUTPUT:]{'|'.join(METRICS)}, not {entry!r}")
        if (first := metrics.setdefault(name, metric)) != metric:
            both = f"both {first} and {metric} are given for"
            hint = "all outputs; name an output for one of them, as OUTPUT:METRIC"
            raise ValueError(f"{both} {repr(name) if name else hint}")
    return metrics


def with_zeros_left_alone(shapes: Any) -> object:
    """To onnxsim a size of 0 leaves an axis as it is, as -1 does here."""
    if not isinstance(shapes, dict) or not all(isinstance(s, list) for s in shapes.values()):
        return shapes
    return {name: [size or -1 for size in sizes] for name, sizes in shapes.items()}


def opposite(switch: object) -> object:
    """What `no-verify` says of `verify`. Without a value it is set, as the flag is."""
    try:
        return switch is not None and not TypeAdapter(bool).validate_python(switch)
    except ValidationError:
        return switch
