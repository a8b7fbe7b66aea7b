"""Generate seeded inputs that the original can run.

Sizes keep to the relations that the graph shows. It does not show all: an OCR net may want a
height of 48. So a test that fails goes on to the sizes of a sample, and then to common ones.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphkiln.analysis.shapes import Facts
from graphkiln.ir import maps
from graphkiln.ort import values as ort_values
from graphkiln.ort.session import Feed
from graphkiln.verification.relations import Shapes
from graphkiln.verification.roles import Role, find_roles
from graphkiln.verification.sizing import Axes, Sizing
from graphkiln.verification.values import Style, fill, numbers_in

DEFAULT_TESTS = 4
ABSENT = object()
"""As a decision: an optional input is left out."""

_STYLES = (Style.SIGNED, Style.POSITIVE, Style.WIDE, Style.SIGNED)
_BATCHES = (2, 1, 3, 1)
_FIRST_LENGTHS = (7, 12, 5, 1)
_IMAGE_SIDES = (16, 28, 32, 48, 64, 96, 128, 224, 256, 288, 384, 512, 576, 1024)
_SIGNAL_LENGTHS = (3000, 4096, 16000)
LADDER = (*_IMAGE_SIDES, *_SIGNAL_LENGTHS, 8, 4, 3, 2, 1)
_TYPICAL_LENGTHS = (128, 64, 48, 32)
_TYPICAL_STYLES = (Style.SIGNED, Style.POSITIVE, Style.POSITIVE, Style.SIGNED)
_MAX_ATTEMPTS = 400
_MAX_DECISIONS = 16
# Once some sizes are known to work, a failure is no reason to try far larger ones.
_MAX_GROWTH = 16
_MAX_ELEMENTS = 1 << 27
# One test shows that a batch works. Where each item is this large, the others have one item.
_HEAVY_ELEMENTS = 1 << 17


class Plan(NamedTuple):
    """How to make one set of inputs."""

    shapes: Shapes
    style: Style
    decision: Mapping[str, Any] = {}
    """For some inputs: a value to fill it with, a style of its own, or `ABSENT`."""
    scale: float = 1
    """A factor for floats that set no size."""
    like: Feed | None = None
    """A sample of these shapes. It lends all that is not plain data, and the range of the rest."""


class Generator:
    """Finds inputs for one model. `runs(feed)` says whether the original accepts them."""

    def __init__(
        self,
        facts: Facts,
        shapes: Mapping[str, Sequence[int]],
        samples: Sequence[Feed],
        runs: Callable[[Feed], bool],
        *,
        is_small: bool = True,
    ) -> None:
        self.facts = facts
        self.inputs = {value.name or "": value for value in facts.root.inputs}
        self.roles = find_roles(facts)
        self.axes = Axes(facts, shapes, [name for name, r in self.roles.items() if r.is_mask])
        self.accepted: list[tuple[Plan, Feed]] = []
        self._given = shapes
        self._runs = runs
        self._is_small = is_small
        self._rng = np.random.default_rng(0)
        self._attempts = 0
        self._worked: list[Sizing] = []
        self._solved: dict[tuple[Sizing, ir.Graph | None], Shapes] = {}
        self._teacher = self._smallest(samples)

    def without_given_shapes(self) -> "Generator":
        """One that goes on from the same tests, and may change any dynamic size."""
        free = Generator(self.facts, {}, [], self._runs, is_small=self._is_small)
        free.accepted = self.accepted
        return free

    def _smallest(self, samples: Sequence[Feed]) -> Plan | None:
        plain = self.axes.shapes(Sizing(1, 1, 0))
        plans = [
            Plan(
                {
                    n: np.shape(ort_values.from_output(feed[n])) if n in feed else s
                    for n, s in plain.items()
                },
                Style.TIMID,
            )._replace(like=feed)
            for feed in samples
        ]
        fitting = [
            p for p in plans if all(p.shapes[n] == plain[n] for n in self._given if n in plain)
        ]
        filled = [plan for plan in fitting if any(map(math.prod, plan.shapes.values()))]
        return min(filled, key=lambda plan: elements(plan.shapes), default=None)

    def generate(self, count: int | None) -> None:
        """Offer feeds to `runs` until it accepts `count`; by default, one for each decision."""
        decisions = self._decisions()
        total = max(DEFAULT_TESTS, len(decisions)) if count is None else count
        for test in range(total):
            self._search(test, _STYLES[test % 4], decisions[test % len(decisions)])
        if not self.accepted:
            self._search(1, Style.POSITIVE, {})
        # Where some styles or decisions never run, others make up the number.
        for test in range(total, 8 * total):
            if 0 < len(self.accepted) < (count or DEFAULT_TESTS):
                plan, _ = self.accepted[test % len(self.accepted)]
                if test < 6 * total:
                    decision = decisions[test // 2 % len(decisions)]
                    plan = plan._replace(style=_STYLES[test % 2], decision=decision)
                self._offer(plan)
        if count is None and self.accepted:
            self._offer(self.accepted[1 % len(self.accepted)][0]._replace(style=Style.LARGE))
            self._override_defaults(self.accepted[0][0])

    def generate_typical(self) -> None:
        """Offer a few more feeds, of a sample's sizes or else of sizes that real inputs have."""
        if not self.accepted:
            return
        usual = max((plan for plan, _ in self.accepted), key=lambda plan: elements(plan.shapes))
        batch = 1 if elements(self.axes.shapes(Sizing(1, 1, 0))) > _HEAVY_ELEMENTS else 2
        sized = (self._sized(Sizing(batch, length, 0))[1] for length in _TYPICAL_LENGTHS)
        larger = (
            shapes
            for shapes in sized
            if elements(shapes) > elements(usual.shapes)
            and self.axes.can_run(shapes)
            and not self.axes.is_huge(shapes)
        )
        taught = [self._teacher.shapes] if self._teacher is not None else []
        for shapes in itertools.chain(taught, larger, [usual.shapes]):
            styles = _TYPICAL_STYLES if usual.style is not Style.TIMID else [usual.style] * 3
            if sum(self._offer(Plan(shapes, style, usual.decision)) for style in styles):
                return

    def _decisions(self) -> list[dict[str, Any]]:
        """Values that send the model's conditions both ways, for the inputs that decide them."""
        choices = {
            name: outcomes(self.inputs[name], role, role.landmarks[:3])
            for name, role in self.roles.items()
            if role.decides and not self.inputs[name].is_initializer()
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

    def _offer(self, plan: Plan) -> bool:
        self._attempts += 1
        if is_accepted := self._runs(feed := self.feed(plan)):
            self.accepted.append((plan, feed))
        return is_accepted

    def _search(self, test: int, style: Style, decision: dict[str, Any]) -> None:
        tried: list[Shapes] = []
        is_plain = all(
            role.is_data and (dtype := self.inputs[name].dtype) and dtype.is_floating_point()
            for name, role in self.roles.items()
        )
        for sizing, shapes in self._candidates(test):
            if shapes in tried or self._attempts >= _MAX_ATTEMPTS:
                continue
            # The first candidate is as small as the relations allow.
            is_optional = bool(tried) or elements(shapes) > _MAX_ELEMENTS
            if is_optional and self.axes.groups and sizing and self.axes.is_huge(shapes):
                continue
            least = min((elements(plan.shapes) for plan, _ in self.accepted), default=math.inf)
            if tried and sizing and elements(shapes) > max(_MAX_GROWTH * least, _HEAVY_ELEMENTS):
                continue
            if tried and sizing is not None and not self.axes.can_run(shapes):
                continue
            tried.append(shapes)
            plans = [Plan(shapes, style, decision)]
            if not self.accepted and not is_plain:
                plans.append(Plan(shapes, Style.TIMID, decision))
            if self._teacher is not None and shapes == self._teacher.shapes:
                # The sample's own choices must not stand in for a decision that needs other sizes.
                taught = self._teacher._replace(decision=decision if self.accepted else {})
                plans[1:] = [taught._replace(style=style), taught]
            if any(map(self._offer, plans)):
                self._worked += [] if sizing is None else [sizing]
                return
            if any(shapes == p.shapes and decision == p.decision for p, _ in self.accepted):
                return  # The values are at fault.

    def _candidates(self, test: int) -> Iterator[tuple[Sizing | None, Shapes]]:
        """Shapes for one test: new ones first, then those that are known to work."""
        batch, first = _BATCHES[test % 4], _FIRST_LENGTHS[test % 4] + 2 * (test // 4)
        if test and elements(self.axes.shapes(Sizing(1, 1, 0))) > _HEAVY_ELEMENTS:
            batch = 1
        for within in (None, *self.axes.demanding[:8]):
            yield self._sized(Sizing(batch, first, 2), within)
        for known in self._worked[-1:]:
            if known.length >= 16:  # The model is particular, so stay near what it took.
                yield self._sized(known._replace(batch=batch, step=32 * (test % 3 + 1)))
                yield self._sized(known._replace(batch=batch, length=known.length + 32))
            yield self._sized(known._replace(batch=batch, step=0))
        yield from (self._sized(Sizing(rows, first, 0)) for rows in (batch, 1))
        if self._teacher is not None:
            yield None, self._teacher.shapes
        yield from ((None, plan.shapes) for plan, _ in self.accepted[-1:])
        for rows in dict.fromkeys((batch, 1)):
            for length in (first, *LADDER):
                yield from (self._sized(Sizing(rows, length, 0, inner)) for inner in (False, True))
        yield from (self._sized(Sizing(length, length, 0)) for length in (3, 2, 4))

    def _sized(self, sizing: Sizing, within: ir.Graph | None = None) -> tuple[Sizing, Shapes]:
        if (sizing, within) not in self._solved:
            graphs = [] if within is None else [within]
            self._solved[sizing, within] = self.axes.solve(self.axes.shapes(sizing), (), graphs)
        return sizing, self._solved[sizing, within]

    def feed(self, plan: Plan) -> Feed:
        """New inputs that follow `plan`."""
        free = (plan.shapes[n][a] for group in self.axes.groups for n, a in group[:1])
        given = (size for shape in self._given.values() for size in shape[1:])
        fixed = (size for shape in plan.shapes.values() for size in shape[1:2])
        length = max(given, default=0) or max(free, default=0) or min(max(fixed, default=1), 7)
        feed: Feed = {}
        for name, value in self.inputs.items():
            choice, role = plan.decision.get(name), self.roles[name]
            if value.const_value is not None and isinstance(choice, int | float):
                feed[name] = np.full_like(value.const_value.numpy(), choice)
            if value.is_initializer() or value.dtype is None or choice is ABSENT:
                continue
            if (key_type := maps.key_type(value)) is not None:
                keys = fill(self._rng, key_type, (8,), role, plan.style, length)
                items = fill(self._rng, value.dtype, (8,), Role(), plan.style, length)
                feed[name] = dict(zip(keys.tolist(), items.tolist(), strict=True))
            elif _is_sequence(value.type):
                feed[name] = [self._tensor(name, plan, length) for _ in range(3)]
            elif plan.like is not None and name in plan.like and choice is None:
                feed[name] = self._like(plan.like[name], name, plan, length)
            else:
                feed[name] = ort_values.to_input(self._tensor(name, plan, length))
        return feed

    def _tensor(self, name: str, plan: Plan, length: int) -> Any:
        dtype, role, choice = self.inputs[name].dtype, self.roles[name], plan.decision.get(name)
        assert dtype is not None
        style = choice if isinstance(choice, Style) else plan.style
        is_costly = role.sets_sizes and dtype.is_floating_point() and not self._is_small
        if is_costly and style in (Style.WIDE, Style.LARGE):
            style = Style.SMALL  # A speech model would talk for minutes.
        array = fill(self._rng, dtype, plan.shapes[name], role, style, length)
        with np.errstate(all="ignore"):
            if choice is not None and not isinstance(choice, Style):
                is_spread = dtype.is_floating_point() and array.size > 1 and plan.scale
                filled = np.full_like(array, choice)
                return np.asarray(filled + array / 64, array.dtype) if is_spread else filled
            if plan.scale != 1 and dtype.is_floating_point() and not role.sets_sizes:
                return np.asarray(array * plan.scale, array.dtype)
        return array

    def _like(self, sample: Any, name: str, plan: Plan, length: int) -> Any:
        if not isinstance(sample, np.ndarray) or sample.dtype.kind != "f" or not sample.size:
            return sample
        if not self.roles[name].is_data:
            return sample
        if plan.style is not Style.TIMID:
            return self._tensor(name, plan, length)
        low, high = (
            bound(sample, where=np.isfinite(sample), initial=start) for bound, start in _BOUNDS
        )
        return (
            self._rng.uniform(low, high, sample.shape).astype(sample.dtype)
            if low < high
            else sample
        )

    def _override_defaults(self, plan: Plan) -> None:
        """An initializer that is also an input must not have been taken for a constant."""
        defaults = {
            name: value.const_value.numpy()
            for name, value in self.inputs.items()
            if value.const_value is not None and value.dtype != ir.DataType.STRING
        }
        floats = {name: array for name, array in defaults.items() if array.dtype.kind == "f"}
        for chosen in (defaults, floats)[: 1 + (0 < len(floats) < len(defaults))]:
            changed = {name: self._changed(array) for name, array in chosen.items()}
            if not changed or self._runs(self.feed(plan._replace(style=Style.POSITIVE)) | changed):
                return

    def _changed(self, default: Any) -> Any:
        if default.dtype.kind == "f":
            scale = float(np.abs(default).mean()) if default.any() else 1
            change = self._rng.uniform(0.1, 0.3, default.shape) * scale
            return np.asarray(default + change, default.dtype)
        return np.asarray(~default if default.dtype.kind == "b" else default + 1, default.dtype)


_BOUNDS = ((np.min, np.inf), (np.max, -np.inf))


def elements(shapes: Shapes) -> int:
    """How many elements inputs of these shapes have."""
    return sum(map(math.prod, shapes.values()))


def _is_sequence(kind: ir.TypeProtocol | None) -> bool:
    inner = kind.elem_type if isinstance(kind, ir.OptionalType) else kind
    return isinstance(inner, ir.SequenceType)


def outcomes(value: ir.Value, role: Role, landmarks: list[Any]) -> list[Any]:
    """Values, or styles of values, for `value` on both sides of each of `landmarks`."""
    dtype = value.dtype
    if dtype is None or role.index_limit or role.is_length:
        return []
    if dtype == ir.DataType.STRING:
        return [each for each in landmarks if isinstance(each, str)]
    if dtype == ir.DataType.BOOL:
        return [True, False]
    is_single = value.shape is not None and all(size == 1 for size in value.shape)
    # One number may be the length of a loop or of an axis; several may be multiplied.
    limit = math.inf if not role.sets_sizes else 1 << 16 if is_single else 16
    limit = min(limit, 1024) if role.is_size else limit
    marks = [each for each in numbers_in(landmarks) if abs(each) <= limit]
    if dtype.is_floating_point():
        beyond = [mark + side * (abs(mark) + 1) for mark in marks if mark for side in (1, -1)]
        return [Style.SIGNED, Style.POSITIVE, Style.NEGATIVE, *beyond, *marks[:1]]
    around = [int(each) for mark in marks for each in (mark, mark - 1, mark + 1)] or [2, 0, 3]
    allowed = (n for n in around if dtype.min <= n <= dtype.max and (n or not role.is_divisor))
    return [*dict.fromkeys(allowed), *([] if is_single else [Style.SIGNED])]
