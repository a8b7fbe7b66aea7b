"""Decide whether outputs are ones that the original may give.

| An output that is                                    | must                                      |
|------------------------------------------------------|-------------------------------------------|
| not a float, or only moved, chosen or rounded off    | be equal, with the signs of its zeros     |
| computed by +, -, *, / and square roots              | be within 8 rounding errors               |
| after a sum of reals, or an approximated function    | be within the verifier's tolerance        |

An element that misses this is still right if runs of the original with `leeway` vary that much in
that very element, as they do after a cancellation or where ONNX defines no result.
"""

import numpy as np

from tests.conformance.fuzz import leeway
from tests.conformance.judge import TOLERANCES

_TRIALS = 48
_NOISE_FACTOR = 4


class Oracle:
    """For one model and one feed. `wanted` is what ONNX Runtime gives with its optimiser off."""

    def __init__(self, model, feed, wanted):
        self.model, self.wanted = model, wanted
        self._runs = leeway.Runs(model, feed)
        self.excused = set()
        """The outputs that needed more than their tolerance."""

    def may_fail(self):
        """Whether a result that is open can make an operator fail."""
        outputs, seeds = self.model.graph.output, range(_TRIALS // 4)
        return any(self._runs.value(v.name, seed) is None for v in outputs for seed in seeds)

    def fault(self, index, have):
        """What is wrong with `have` as that output, if anything is."""
        want = self.wanted[index]
        if have.dtype != want.dtype:
            return f"its type is {have.dtype}, not {want.dtype}"
        if have.shape == want.shape and _is_same(want, have).all():
            return None
        name, wrong = self.model.graph.output[index].name, None
        for count in (1, 8, _TRIALS, 5 * _TRIALS):  # Near an overflow, most runs tell nothing.
            runs = [v for seed in range(count) if (v := self._runs.value(name, seed)) is not None]
            if any(each.loose.shape != want.shape for each in runs):
                break
            if have.shape == want.shape and runs:
                with np.errstate(all="ignore"):
                    wrong = ~_is_within_tolerance(want, have, runs[0])
                    if not wrong.any():
                        return None
                    wrong &= ~_is_open(want, have, np.stack([each.loose for each in runs]))
                if not wrong.any():
                    break
        else:
            if have.shape != want.shape:
                return f"its shape is {list(have.shape)}, not {list(want.shape)}"
            wrong = ~_is_same(want, have) if wrong is None else wrong
            at = tuple(map(int, np.argwhere(wrong)[0]))
            count = f"{wrong.sum()} of {wrong.size} elements differ"
            return f"{count}; at {list(at)} it is {have[at]!s}, not {want[at]!s}"
        self.excused.add(index)
        return None


def _is_same(want, have):
    if want.dtype.kind != "f":
        return np.asarray(want == have)
    is_equal = (want == have) & (np.signbit(want) == np.signbit(have))
    return np.asarray(is_equal | (np.isnan(want) & np.isnan(have)))


def _is_within_tolerance(want, have, value):
    if want.dtype.kind != "f" or value.strict is value.loose:
        return _is_same(want, have)
    limits = np.finfo(want.dtype)
    rtol, atol = 8 * limits.eps, limits.tiny
    if value.strict is None:
        rtol, atol = TOLERANCES[want.dtype.name]
        atol *= min(1, np.abs(want[np.isfinite(want)]).max(initial=0) or 1)
    return np.asarray(np.isclose(have, want, rtol, atol, equal_nan=True))


def _is_open(want, have, runs):
    """Where `have` is like one of `runs`, or is no further from `want` than they suggest."""
    is_seen = _is_same(runs, have).any(0)
    if want.dtype.kind != "f":
        return is_seen | (runs != want).any(0)
    both = np.concatenate([runs, want[None]]).astype(np.float64)
    is_finite, varies = np.isfinite(both), ~_is_same(both, both[-1]).all(0)
    spread = np.where(is_finite.all(0), np.abs(both - both[-1]).max(0), np.inf)
    is_near = np.isinf(spread) | (np.abs(have - both[-1]) <= _NOISE_FACTOR * spread)
    fits = np.where(np.isfinite(have), is_finite.any(0) & is_near, ~is_finite.all(0))
    # A divisor that has cancelled to a rounding error may as well cancel to 0.
    is_at_pole = np.isinf(have) & (np.abs(both[-1]) > 1e5) & (spread > np.abs(both[-1]) / 2)
    return is_seen | (varies & (fits | is_at_pole))
