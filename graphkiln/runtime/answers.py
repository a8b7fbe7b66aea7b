"""`answers.npz`: generated inputs, and what the model gave for them where the bundle was built.

The member `index` is JSON, in which each array is replaced by `{"array": MEMBER}`. Of a large
output only some elements are kept. The user's samples are never among the inputs.
"""

import json
import math
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from graphkiln.errors import one_line
from graphkiln.runtime.manifest import Manifest, invalid_bundle

KEPT_ELEMENTS = 16384

Array = NDArray[Any]


def tensors_in(value: Any) -> Iterator[Array]:
    """The tensors of one output, which may also be a sequence, a map or an empty optional."""
    if isinstance(value, dict):
        keys = sorted(value)
        items = np.array([value[key] for key in keys])
        yield from (np.array(keys), items.astype(np.float32) if items.dtype.kind == "f" else items)
    elif isinstance(value, list):
        for item in value:
            yield from tensors_in(item)
    elif value is not None:
        yield np.asarray(value)


def kept(tensor: Array) -> Array:
    """Evenly spread elements, at a stride that does not keep meeting one column."""
    stride = -(-tensor.size // KEPT_ELEMENTS) or 1
    while tensor.size and math.gcd(stride, tensor.size) > 1:
        stride += 1
    return tensor.ravel()[::stride]


@dataclass(frozen=True)
class Expected:
    """One tensor. An element is right if its error is at most `atol + rtol * abs(value)`."""

    shape: list[int]
    values: Array
    atol: float = 0
    rtol: float = 0
    misses: int = 0
    """How many of `values` may be wrong, as labels are that rounding decides."""

    def difference(self, tensor: Array) -> str | None:
        """How `tensor` differs, if it does."""
        if list(tensor.shape) != self.shape:
            return f"its shape is {list(tensor.shape)}, not {self.shape}"
        want, got = self.values, kept(tensor)
        if want.dtype.kind == "f":
            exact = want.astype(np.float64)
            is_right = np.isclose(got, exact, self.rtol, self.atol, equal_nan=True)
        else:
            is_right = got == want
        if len(wrong := np.flatnonzero(~is_right)) <= self.misses:
            return None
        first = f"one is {got.item(wrong[0])!r}, not {want.item(wrong[0])!r}"
        return f"{len(wrong)} of the {want.size} elements that were compared differ; {first}"


def difference(expected: Sequence[Expected], value: Any) -> str | None:
    """How one output differs from the tensors that are expected of it, if it does."""
    if len(tensors := list(tensors_in(value))) != len(expected):
        return f"it has {len(tensors)} tensors, not {len(expected)}"
    return next(filter(None, map(Expected.difference, expected, tensors)), None)


Outputs = Mapping[str, Sequence[Expected]]
"""By the name of each output that can be compared."""


@dataclass(frozen=True)
class Test:
    """One set of inputs, and its answers."""

    inputs: Mapping[str, Any]
    outputs: Outputs
    approximate: Outputs | None = None
    """Those of a session in lower precision, which stand in for `outputs` where that opens."""


@dataclass(frozen=True)
class Answers:
    """The contents of the file."""

    tests: Sequence[Test]
    reason: str | None = None
    """Why there are no tests, or why some output is in none."""

    def difference(self, session: Any, *, is_portable: bool) -> str | None:
        """The first way in which `session` fails a test."""
        for number, test in enumerate(self.tests, 1):
            outputs = test.outputs if is_portable else test.approximate or test.outputs
            try:
                values = session.run(list(outputs) or None, test.inputs)
            except Exception as error:  # ONNX Runtime's errors share no base class.
                return f"it fails on generated input {number}: {one_line(error)}"
            for (name, expected), value in zip(outputs.items(), values, strict=False):
                if (fault := difference(expected, value)) is not None:
                    return f"output {name!r}, generated input {number}: {fault}"
        return None

    def write(self, path: Path) -> None:
        """Write the file at `path`."""
        members: dict[str, Any] = {}

        def encoded(value: Any) -> object:
            if isinstance(value, Answers | Test | Expected):
                return vars(value)
            if not isinstance(value, np.ndarray):
                return value.item()
            if value.dtype.kind in "OU":
                return {"strings": value.ravel().tolist(), "sizes": value.shape}
            members[name := str(len(members))] = value
            return {"array": name}

        tests = [
            Test({n: _with_pairs(v) for n, v in t.inputs.items()}, t.outputs, t.approximate)
            for t in self.tests
        ]
        index = json.dumps(Answers(tests, self.reason), default=encoded).encode()
        np.savez_compressed(path, index=np.frombuffer(index, np.uint8), **members)

    @classmethod
    def of(cls, bundle: Path, manifest: Manifest) -> Self:
        """Those of one graph of a bundle. Raises `invalid_bundle`."""
        if (name := manifest.answers) not in manifest.files:
            return cls([], "the bundle has no answers; compile it again, with verification")
        try:
            with np.load(bundle / name) as members:
                index = json.loads(members["index"].tobytes())
                return cls([_test(each, members) for each in index["tests"]], index["reason"])
        except (OSError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
            raise invalid_bundle(bundle, f"{name} is damaged: {one_line(error)}") from None


def _with_pairs(value: Any) -> Any:
    """JSON would turn a map's keys into text."""
    return {"pairs": list(value.items())} if isinstance(value, dict) else value


def _decoded(value: Any, members: Mapping[str, Array]) -> Any:
    if isinstance(value, list):
        return [_decoded(item, members) for item in value]
    if value is None:
        return None
    if "strings" in value:
        return np.array(value["strings"], object).reshape(value["sizes"])
    return dict(value["pairs"]) if "pairs" in value else members[value["array"]]


def _test(data: Mapping[str, Any], members: Mapping[str, Array]) -> Test:
    def expected(each: dict[str, Any]) -> Expected:
        return Expected(**each | {"values": _decoded(each["values"], members)})

    def outputs(listed: Mapping[str, list[dict[str, Any]]]) -> Outputs:
        return {name: list(map(expected, tensors)) for name, tensors in listed.items()}

    return Test(
        {name: _decoded(value, members) for name, value in data["inputs"].items()},
        outputs(data["outputs"]),
        data["approximate"] and outputs(data["approximate"]),
    )
