"""Generate seeded inputs that the original can run.

A model does not declare which sizes it accepts: an OCR net may want a height of 48, a U-Net a
multiple of 32. So each test tries sizes, small and distinct ones first, until the original runs.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphkiln.ir import maps
from graphkiln.ort.session import Feed
from graphkiln.verification.roles import Role, find_roles
from graphkiln.verification.values import Style, fill

DEFAULT_TESTS = 4

_STYLES = (Style.SIGNED, Style.POSITIVE, Style.WIDE, Style.SIGNED)
_BATCHES = (2, 1, 3, 1)
_FIRST_LENGTHS = (7, 12, 5, 1)
_IMAGE_SIDES = (16, 28, 32, 48, 64, 96, 128, 224, 256, 288, 384, 512, 576, 1024)
_SIGNAL_LENGTHS = (3000, 4096, 16000)
_LADDER = (*_IMAGE_SIDES, *_SIGNAL_LENGTHS, 8, 4, 3, 2, 1)
_MAX_ELEMENTS = 1 << 22
_MAX_ATTEMPTS = 400
_MAX_DECISIONS = 16
_ANONYMOUS = (None, "", "?", "None", "-1")


class Sizing(NamedTuple):
    """One way to choose all dynamic sizes."""

    batch: int
    length: int
    step: int
    """Each further named axis is this much longer, so that no two can be mistaken."""
    inner_batch: bool = False
    """Whether an unnamed axis between fixed ones is the batch, as in a recurrent state."""


class Generator:
    """Finds inputs for one model. `runs(feed)` says whether the original accepts them."""

    def __init__(
        self, model: ir.Model, shapes: Mapping[str, Sequence[int]], runs: Callable[[Feed], bool]
    ) -> None:
        self._inputs = {value.name or "": value for value in model.graph.inputs}
        self._roles = find_roles(model)
        self._shapes = shapes
        self._runs = runs
        self._rng = np.random.default_rng(0)
        self._attempts = 0
        self._worked: list[Sizing] = []
        self._fixed = {name: role.sizes for name, role in self._roles.items()}
        self._fixed |= {name: dict(enumerate(sizes)) for name, sizes in shapes.items()}
        # A size that is fixed for a named axis holds for the other inputs too.
        self._named = {
            str(declared): self._fixed[name][axis]
            for name, value in self._inputs.items()
            for axis, declared in enumerate(value.shape or ())
            if axis in self._fixed[name] and not isinstance(declared, int)
            if str(declared) not in _ANONYMOUS
        }

    def generate(self, count: int | None) -> None:
        """Offer feeds to `runs` until it accepts `count`; by default, one for each decision."""
        decisions = self._decisions()
        total = max(DEFAULT_TESTS, len(decisions)) if count is None else count
        accepted = 0
        for test in range(total):
            accepted += self._search(test, _STYLES[test % 4], decisions[test % len(decisions)])
        if not accepted:
            for style in (Style.POSITIVE, Style.TIMID):
                accepted += not accepted and self._search(1, style, {})
        # Where some styles or decisions never run, others make up the number.
        for test in range(total, 8 * total):
            if 0 < accepted < (count or DEFAULT_TESTS):
                style = Style.TIMID if test >= 6 * total else _STYLES[test % 2]
                accepted += self._search(
                    test, style, decisions[test // 2 % len(decisions)], ladder=False
                )
        if count is None and self._worked:
            self._search(1, Style.LARGE, decisions[0], ladder=False)
            self._override_defaults(self._worked[0], decisions[0])

    def _decisions(self) -> list[dict[str, Any]]:
        """Values that send the model's conditions both ways, for the inputs that decide them."""
        choices = {
            name: _outcomes(self._inputs[name], role)
            for name, role in self._roles.items()
            if role.decides and not self._inputs[name].is_initializer()
        }
        choices = {name: values for name, values in choices.items() if values}
        if math.prod(map(len, choices.values())) <= _MAX_DECISIONS:
            combinations = list(itertools.product(*choices.values()))
        else:
            combinations = [
                tuple(v[i] if i < 2 else v[self._rng.integers(len(v))] for v in choices.values())
                for i in range(_MAX_DECISIONS)
            ]
        return [dict(zip(choices, each, strict=True)) for each in combinations]

    def _search(
        self, test: int, style: Style, decision: dict[str, Any], ladder: bool = True
    ) -> bool:
        tried: set[object] = set()
        for sizing in self._sizings(test) if ladder else [self._worked[test % len(self._worked)]]:
            shapes = self._shapes_for(sizing)
            key = tuple(shapes.values())
            is_huge = any(math.prod(shape) > _MAX_ELEMENTS for shape in key) and bool(tried)
            if key in tried or is_huge or self._attempts >= _MAX_ATTEMPTS:
                continue
            tried.add(key)
            self._attempts += 1
            if self._runs(self._feed(shapes, sizing, style, decision)):
                self._worked.append(sizing)
                return True
        return False

    def _sizings(self, test: int) -> Iterator[Sizing]:
        """Candidates for one test: new sizes first, then those that have worked before."""
        batch, first = _BATCHES[test % 4], _FIRST_LENGTHS[test % 4] + 2 * (test // 4)
        yield Sizing(batch, first, 2)
        for known in self._worked[-1:]:
            if known.length >= 16:  # The model is particular, so stay near what it took.
                yield known._replace(batch=batch, step=32 * (test % 3 + 1))
                yield known._replace(batch=batch, length=known.length + 32)
                yield known._replace(batch=batch, step=0)
        for rows in dict.fromkeys((batch, 1)):
            for length in (first, *_LADDER):
                yield from (Sizing(rows, length, 0, inner) for inner in (False, True))
        yield from (Sizing(length, length, 0) for length in (3, 2, 4))
        yield from self._worked

    def _shapes_for(self, sizing: Sizing) -> dict[str, tuple[int, ...]]:
        named, further = dict(self._named), itertools.count()
        shapes = {}
        for name, value in self._inputs.items():
            if name in self._shapes:
                shapes[name] = tuple(self._shapes[name])
                continue
            declared = (
                [None] * (1 + sizing.inner_batch) if value.shape is None else list(value.shape)
            )
            shape = []
            for axis, size in enumerate(declared):
                size = self._fixed[name].get(axis, size)
                if isinstance(size, int) and size >= 0:
                    shape.append(size)
                    continue
                label = str(size) if str(size) not in _ANONYMOUS else None
                inner = sizing.inner_batch and len(declared) == 3 and axis == 1
                leads = axis == 0 and len(declared) > 1 and "seq" not in str(label).lower()
                if label in named:
                    size = named[label]
                elif inner or leads or "batch" in str(label).lower():
                    size = sizing.batch
                else:
                    size = sizing.length + sizing.step * next(further)
                if label is not None:
                    named[label] = size
                shape.append(size)
            shapes[name] = tuple(shape)
        return shapes

    def _feed(
        self,
        shapes: dict[str, tuple[int, ...]],
        sizing: Sizing,
        style: Style,
        decision: dict[str, Any],
    ) -> Feed:
        given = (size for shape in self._shapes.values() for size in shape[1:])
        length = max(given, default=sizing.length)
        feed: Feed = {}
        for name, value in self._inputs.items():
            if value.is_initializer() or value.dtype is None:
                continue
            if (key_type := maps.key_type(value)) is not None:
                keys = fill(self._rng, key_type, (8,), self._roles[name], style, length)
                items = fill(self._rng, value.dtype, (8,), Role(), style, length)
                feed[name] = dict(zip(keys.tolist(), items.tolist(), strict=True))
                continue
            choice = decision.get(name)
            own_style = choice if isinstance(choice, Style) else style
            arrays = [
                fill(self._rng, value.dtype, shapes[name], self._roles[name], own_style, length)
                for _ in range(3 if _is_sequence(value.type) else 1)
            ]
            if choice is not None and not isinstance(choice, Style):
                spread = (
                    arrays[0] / 64 if value.dtype.is_floating_point() and arrays[0].size > 1 else 0
                )
                arrays[0] = np.asarray(np.full_like(arrays[0], choice) + spread, arrays[0].dtype)
            feed[name] = arrays if _is_sequence(value.type) else arrays[0]
        return feed

    def _override_defaults(self, sizing: Sizing, decision: dict[str, Any]) -> None:
        """An initializer that is also an input must not have been taken for a constant."""
        defaults = {
            name: value.const_value.numpy()
            for name, value in self._inputs.items()
            if value.const_value is not None and value.dtype != ir.DataType.STRING
        }
        floats = {name: array for name, array in defaults.items() if array.dtype.kind == "f"}
        for chosen in (defaults, floats)[: 1 + (0 < len(floats) < len(defaults))]:
            changed = {name: self._changed(array) for name, array in chosen.items()}
            feed = self._feed(self._shapes_for(sizing), sizing, Style.POSITIVE, decision)
            if not changed or self._runs(feed | changed):
                return

    def _changed(self, default: Any) -> Any:
        if default.dtype.kind == "f":
            scale = float(np.abs(default).mean()) if default.any() else 1
            change = self._rng.uniform(0.1, 0.3, default.shape) * scale
            return np.asarray(default + change, default.dtype)
        return np.asarray(~default if default.dtype.kind == "b" else default + 1, default.dtype)


def _is_sequence(kind: ir.TypeProtocol | None) -> bool:
    inner = kind.elem_type if isinstance(kind, ir.OptionalType) else kind
    return isinstance(inner, ir.SequenceType)


def _outcomes(value: ir.Value, role: Role) -> list[Any]:
    """Values, or styles of values, on both sides of what `value` is compared with."""
    dtype = value.dtype
    if dtype is None or dtype == ir.DataType.STRING or role.index_limit or role.is_length:
        return []
    if dtype == ir.DataType.BOOL:
        return [True, False]
    marks = [each for each in role.landmarks if not isinstance(each, str) and abs(each) < 1e9][:3]
    if dtype.is_floating_point():
        beyond = [mark + side * (abs(mark) + 1) for mark in marks if mark for side in (1, -1)]
        return [Style.SIGNED, Style.POSITIVE, Style.NEGATIVE, *beyond, *marks[:1]]
    around = [int(each) for mark in marks for each in (mark, mark - 1, mark + 1)] or [2, 0, 3]
    allowed = (n for n in around if dtype.min <= n <= dtype.max and (n or not role.is_divisor))
    is_single = value.shape is not None and all(size == 1 for size in value.shape)
    return [*dict.fromkeys(allowed), *([] if is_single else [Style.SIGNED])]
