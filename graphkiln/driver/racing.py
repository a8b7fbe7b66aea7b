"""The race against ONNX Runtime's default session, which a slower session does not survive."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from graphkiln.backend.recipe import NATIVE, Recipe
from graphkiln.driver.context import Context
from graphkiln.driver.loading import open_model
from graphkiln.errors import Code, GraphkilnError
from graphkiln.ir.save import save
from graphkiln.ort.session import Feed
from graphkiln.report import UNVERIFIED, Decoding, Timing
from graphkiln.search.candidates import Candidate
from graphkiln.search.measuring import Baseline, is_slower
from graphkiln.search.timing import time_by_operator
from graphkiln.targets.target import CPU


def original_file(c: Context) -> Path:
    """The original, with the opset and the interface that the options ask for."""
    if not (path := c.work / "original.onnx").exists():
        save(open_model(c).model, path, external=True)
    return path


def race(c: Context) -> None:
    """Time the session and, on a CPU, replace it if it is slower than the default."""
    assert c.reference is not None
    if (feed := c.workload.feed) is None:
        return
    baseline = Baseline(c.builder, c.reference.file or original_file(c), feed, c.timer)
    if (timing := baseline.race(c.default, c.options.min_speed_up or 0)) is None:
        return
    if is_slower(timing) and c.target.device == CPU:
        timing = _replace_slower(c, baseline, timing)
    c.profile = baseline.profile(c.default, timing)
    timing.time_by_operator = time_by_operator(c.profile, c.default.artifact)
    if c.profile:
        threads = c.default.recipe.threads
        timing.original_time_by_operator = baseline.time_by_operator(timing, threads)
    c.report.timing = timing
    c.report.decoding = _race_generation(c, baseline, timing)


def _race_generation(c: Context, baseline: Baseline, timing: Timing) -> Decoding | None:
    assert c.reference is not None
    if (generation := c.reference.generation) is None:
        return None

    def raced(feed: Feed) -> Timing | None:
        return timing if feed is baseline.feed else replace(baseline, feed=feed).race(c.default)

    if (step := raced(generation.steps[0].feed)) is None:
        return None
    prefill = raced(generation.prefill.feed) if generation.prefill else None
    return Decoding(tokens=generation.prompt, step=step, prefill=prefill)


def _replace_slower(c: Context, baseline: Baseline, first: Timing) -> Timing:
    """Adopt the fastest of the plainer sessions, and return its timing."""
    timing, kept = first, None
    for name, sources, recipe in _plainer(c):
        if not _may_replace(other := c.builder.attempt(sources, recipe), c.default):
            continue
        if (raced := baseline.race(other)) is not None and raced.speed_up > timing.speed_up:
            timing, kept = raced, (name, other)
        if not is_slower(timing):
            break
    c.timer.has_guessed |= not (first.is_judged and timing.is_judged)
    if kept is not None:
        name, winner = kept
        timing.replaced = f"the first ran at {first.speed_up:.2f}x, so the session is {name}"
        if (lower := c.report.precision) is not None and lower.layers:
            lower.reason, lower.error, lower.speed_up, lower.layers = (
                timing.replaced,
                None,
                None,
                {},
            )
            for mix in lower.mixes:
                mix.is_chosen = False
        c.adopt(winner)
    if is_slower(timing):
        c.report.warnings.append(
            f"the session is slower than ONNX Runtime's default: {_why_slower(c, baseline)}"
        )
    return timing


def _may_replace(other: Candidate, best: Candidate) -> bool:
    """It must be as sure to be right, and keep to the memory budget."""
    if best.result.verdict == UNVERIFIED:
        return not other.is_wrong and other.artifact.lowest_budget is None
    return other.objection is None


def _plainer(c: Context) -> Iterator[tuple[str, Sequence[Path], Recipe]]:
    """Sessions that are nearer and nearer to the default. Tuning has tried them all."""
    best = c.default
    if c.report.tuning is not None:
        return
    if best.artifact.kernels.by_name and not best.recipe.is_approximate:
        yield "built without native kernels", best.sources, best.recipe.without([NATIVE])
    plain = Recipe(threads=best.recipe.threads)
    yield "the original as ONNX Runtime optimises it", [original_file(c)], plain.without(c.blamed)


def _why_slower(c: Context, baseline: Baseline) -> str:
    if baseline.is_wrong():
        return "that gives wrong values for this model"
    if c.options.memory_budget is not None:
        return "that does not keep to the memory budget"
    return "no session that is known to be right is faster"


def judge(c: Context) -> None:
    """Say what a busy host has left open, and fail if the session is not as fast as required."""
    timing, wanted = c.report.timing, c.options.min_speed_up
    if c.timer.has_guessed:
        c.report.is_provisional = True
        c.report.warnings.append(
            "the races that chose the session could not be judged, since the host was busy; "
            "compile again on a quiet one"
        )
    if wanted is None:
        return
    if timing is None:
        fault = f"nothing was measured: {_why_untimed(c)}"
    elif not timing.is_judged:
        fault = (
            f"the race could not be judged: the host was busy, and it gave {timing.speed_up:.2f}x"
        )
    elif timing.speed_up < wanted:
        inputs = "a sample" if timing.is_sample else "generated inputs"
        times = f"{timing.compiled_ms:.3g} ms against {timing.original_ms:.3g} ms, on {inputs}"
        fault = f"the session runs at {timing.speed_up:g}x ({times})"
    else:
        return
    message = f"min_speed_up: {wanted:g}x ONNX Runtime's default is required, but {fault}"
    raise GraphkilnError(Code.TOO_SLOW, message)


def _why_untimed(c: Context) -> str:
    if c.best is None or c.workload.feed is None:
        return str(c.report.verification["session"].reason)
    return "ONNX Runtime's default session fails on this model"
