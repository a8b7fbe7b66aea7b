"""Choose some of the generated tests, with which a host can check a bundle without the original."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from graphkiln.ir.tensors import Array
from graphkiln.ort.session import Feed, OrtError
from graphkiln.runtime import answers
from graphkiln.runtime.answers import Answers, Expected, Outputs, kept, tensors_in
from graphkiln.verification import noise
from graphkiln.verification.compare import NOISE_FACTOR, Tolerance, compare
from graphkiln.verification.expectation import Expectation, Test
from graphkiln.verification.running import Runnable

_MAX_TESTS = 3
_INPUT_BYTES = 1 << 20
# A prime, so that rows differ; and short enough for the file's compression to find the repeats.
_PERIOD = 4093
# A random output may equal the expected one once by chance.
_RANDOM_RUNS = 4
# A larger part of an output's largest value would let anything pass.
_MAX_ALLOWANCE = 0.5


class Approximate(NamedTuple):
    """A session in lower precision, with the budgets of the outputs whose metric is `l2`."""

    session: Runnable
    budgets: Mapping[str, float]


def choose(expectation: Expectation, *, is_stepped: bool) -> Expectation:
    """A few small tests, with their noise measured.

    A model that `is_stepped`, as a quantised one is, moves in rare jumps that one try can miss.
    """
    usable = [test for test in expectation.tests if all(map(_can_be_stored, test.feed.values()))]
    # Sizes of 0 and 1 take short cuts through the kernels, so of the tests that have the most
    # answers, the largest that fit come first.
    usable.sort(key=lambda test: (-len(_steady(expectation, test)), -_bytes(test.feed)))
    tests, room = list[Test](), _INPUT_BYTES
    for test in usable:
        if _bytes(test.feed) <= room and len(tests) < _MAX_TESTS:
            tests.append(test)
            room -= _bytes(test.feed)
    if not usable or (not is_stepped and any(_bytes(test.feed) for test in tests)):
        return replace(expectation, tests=tests)
    chosen = expectation.without_tests()
    if not any(_bytes(test.feed) for test in tests):
        filled = [test for test in usable if _bytes(test.feed)]
        for test in filled[-1:]:
            tests.append(replace(test, feed={n: _repeating(v) for n, v in test.feed.items()}))
    chosen.tests = [replace(test, perturbed=[]) for test in tests]
    chosen.settle()
    for _ in noise.ROUNDS if is_stepped else range(1):
        chosen.measure_noise()
    return chosen


def answers_of(
    chosen: Expectation,
    session: Runnable,
    approximate: Approximate | None,
    *,
    is_random: bool,
) -> Answers:
    """The original's outputs, as far as `session` gives them here and noise leaves them alone.

    A session in lower precision has answers of its own.
    """
    tests = []
    lowered = _approximate(chosen, approximate) if approximate else {}
    for test in chosen.tests:
        outputs = _steady(chosen, test)
        for _ in range(_RANDOM_RUNS if is_random else 1):
            made = _run(session, list(outputs), test.feed)
            outputs = {n: outputs[n] for n in made if not answers.difference(outputs[n], made[n])}
        own = {n: e for n, e in lowered[test].items() if n in outputs} if approximate else None
        tests += [answers.Test(test.feed, outputs, own)] if outputs else []
    if not chosen.tests:
        return Answers([], "no generated input runs, or numpy lacks its types")
    missing = [name for name in chosen.names if not any(name in test.outputs for test in tests)]
    cause = "random" if is_random else "lost in noise, or of a type that numpy lacks"
    reasons = (f"output {name!r} has no answer: it is {cause}" for name in missing)
    return Answers(tests, next(reasons, None))


def _run(session: Runnable, names: list[str], feed: Feed) -> dict[str, Any]:
    try:
        return dict(zip(names, session.run(names, feed), strict=True)) if names else {}
    except OrtError:
        return {}


def _steady(chosen: Expectation, test: Test) -> Outputs:
    outputs = {}
    for index, name in enumerate(chosen.names):
        tensors = list(tensors_in(test.expected[index]))
        moved = [list(tensors_in(run[index])) for run in test.perturbed if run]
        if all(map(_can_be_stored, tensors)) and all(len(run) == len(tensors) for run in moved):
            step = chosen.steps.get(name, 0)
            runs = zip(tensors, *moved, strict=True)
            found = [_expected(tensor, others, step) for tensor, *others in runs]
            if all(found):
                outputs[name] = list(filter(None, found))
    return outputs


def _expected(want: Array, moved: Sequence[Array], step: float) -> Expected | None:
    """With the tolerance of verification. None if that would let anything pass."""
    if any(each.shape != want.shape for each in moved):
        return None
    shape, values = list(want.shape), kept(want)
    if want.dtype.kind != "f" and not step:
        flips = max((np.count_nonzero(kept(each) != values) for each in moved), default=0)
        misses = NOISE_FACTOR * int(flips)
        return Expected(shape, values, misses=misses) if misses <= values.size // 20 else None
    (distance,) = compare(want, want, moved, Tolerance())
    # Verification goes on to stronger noise before it believes a mismatch.
    stronger = noise.ROUNDS[-1].units / noise.ROUNDS[max(len(moved), 1) - 1].units
    atol = max(distance.atol * stronger, 1.1 * step)
    is_lost = 0 < distance.scale < 2 * atol
    return None if is_lost else Expected(shape, values, atol, distance.rtol)


def _approximate(chosen: Expectation, lower: Approximate) -> dict[Test, Outputs]:
    """The session's own outputs, each within twice its budget.

    A budget in another metric says nothing of single elements. Such an output's distance from the
    original is taken for its noise floor, as another CPU may round its activations differently.
    """
    steady = {test: _steady(chosen, test) for test in chosen.tests}
    made = {test: _run(lower.session, list(steady[test]), test.feed) for test in chosen.tests}

    def expected(name: str, tensor: Array, exact: Sequence[Expected]) -> Expected:
        shape, values = list(tensor.shape), kept(tensor)
        if tensor.dtype.kind != "f":
            return Expected(shape, values, misses=int(2 * lower.budgets[name] * values.size))
        if name in lower.budgets:
            return Expected(shape, values, 2 * lower.budgets[name] * _largest(values))
        floor = max(_gap(steady[t][name][0], run[name]) for t, run in made.items() if name in run)
        allowed = min(NOISE_FACTOR * floor, _MAX_ALLOWANCE) * _largest(values)
        return Expected(shape, values, max(allowed, exact[0].atol), exact[0].rtol)

    return {
        test: {
            name: [expected(name, tensor, steady[test][name]) for tensor in tensors_in(value)]
            for name, value in run.items()
        }
        for test, run in made.items()
    }


def _gap(exact: Expected, tensor: Array) -> float:
    """The largest error of an element, as a part of the largest value."""
    if list(tensor.shape) != exact.shape or not (scale := _largest(exact.values)):
        return 0
    with np.errstate(all="ignore"):
        return _largest(kept(tensor) - exact.values) / scale


def _largest(values: Array) -> float:
    return float(np.abs(values).max(initial=0, where=np.isfinite(values)))


def _can_be_stored(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_can_be_stored, value))
    if isinstance(value, np.ndarray):
        return bool(value.dtype.isbuiltin != 2)  # 2 marks a type that a library has added.
    return value is None or isinstance(value, dict)


def _bytes(feed: Feed) -> int:
    return sum(tensor.nbytes for value in feed.values() for tensor in tensors_in(value))


def _repeating(value: Any) -> Any:
    is_large = isinstance(value, np.ndarray) and value.size > _PERIOD
    return np.resize(value.ravel()[:_PERIOD], value.shape) if is_large else value
