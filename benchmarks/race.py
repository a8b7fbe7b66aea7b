"""Race sessions against the original in one fresh process, and check each one's outputs."""

import concurrent.futures
import multiprocessing
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnxruntime as ort

import graphkiln
from graphkiln.ir.load import load
from graphkiln.report import DIFFERENT
from graphkiln.verification.reference import Reference, Runnable

BASELINE = "baseline"
_TURN_SECONDS, _OPENINGS = 0.04, 3

Feed = dict[str, Any]
T = TypeVar("T")


@dataclass(frozen=True)
class OpenVINO:
    """A model on OpenVINO. `packages` is the folder that OpenVINO is installed in."""

    model: Path
    packages: Path
    precision: str = "f32"


Candidate = Path | OpenVINO
"""A file is a graph for a default `InferenceSession`, and a folder is a bundle."""


class Trial(NamedTuple):
    """A sample to race on, for at least so many rounds and seconds."""

    sample: Path
    rounds: int = 15
    seconds: float = 5
    judged_on: Sequence[Path] = ()
    """For lower precision: the samples to take the error on, with no verifier's tolerance."""
    only: Sequence[str] = ()
    """The candidates that take part, if not all do."""


class Result(NamedTuple):
    """How one candidate did on one sample."""

    seconds: float
    speed_up: float
    opening: float
    mismatch: str | None
    """Why the verifier does not accept its outputs, if it does not."""
    error: float
    """The relative L2 error of its worst output."""


Results = dict[str, Result]
"""By the candidate's name. One that does not open or run has none."""


def race(
    model: Path, candidates: Mapping[str, Candidate], threads: int, trials: Sequence[Trial]
) -> list[Results]:
    """The results of each trial, for `candidates` and for `model` as the baseline."""
    return in_new_process(_race, model, candidates, threads, trials)


def in_new_process(action: Callable[..., T], *arguments: Any) -> T:
    """The engines' libraries and thread pools then do not outlast it."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as process:
        return process.submit(action, *arguments).result()


def shown(result: Result | None) -> str:
    """A speed-up for a table, which says so if the outputs are wrong."""
    if result is None:
        return "fails"
    return f"{result.speed_up:.2f}" + (" (mismatch)" if result.mismatch else "")


def shown_mean(results: Sequence[Result | None]) -> str:
    """The geometric mean of the candidates that ran, and how many did not or were wrong."""
    ran = [result for result in results if result]
    if not ran:
        return "fails"
    counts = {"failing": len(results) - len(ran), "mismatched": sum(bool(r.mismatch) for r in ran)}
    notes = ", ".join(f"{count} {word}" for word, count in counts.items() if count)
    mean = statistics.geometric_mean(result.speed_up for result in ran)
    return f"{mean:.2f}" + (f" ({notes})" if notes else "")


class _OpenVINOSession:
    def __init__(self, candidate: OpenVINO, threads: int) -> None:
        # Last on the path, so that the peers' copies of our own libraries are not used.
        sys.path.append(str(candidate.packages))
        import openvino

        settings = {
            "INFERENCE_PRECISION_HINT": candidate.precision,
            "INFERENCE_NUM_THREADS": threads,
        }
        compiled = openvino.Core().compile_model(candidate.model, "CPU", settings)
        self._request = compiled.create_infer_request()

    def run(self, names: Sequence[str] | None, feed: Feed) -> list[Any]:
        outputs = self._request.infer(feed)
        return [outputs[name] for name in names] if names else list(outputs.values())


def open_candidate(candidate: Candidate, threads: int) -> Runnable:
    """A bundle must open as it was built, and not fall back."""
    if isinstance(candidate, OpenVINO):
        return _OpenVINOSession(candidate, threads)
    if candidate.is_dir():
        return graphkiln.load_session(candidate, threads=threads, fallback=False)
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return ort.InferenceSession(candidate, options)


def _race(
    model: Path, candidates: Mapping[str, Candidate], threads: int, trials: Sequence[Trial]
) -> list[Results]:
    ort.set_default_logger_severity(3)  # A model that declares a wrong shape warns at every run.
    sessions, openings = {}, {}
    for name, candidate in {BASELINE: model, **candidates}.items():
        # The tables' ratios are of the baseline and bundles. The others are slow to open.
        is_compared = name == BASELINE or (isinstance(candidate, Path) and candidate.is_dir())
        try:
            times = []
            for _ in range(_OPENINGS if is_compared else 1):
                seconds, sessions[name] = _timed(open_candidate, candidate, threads)
                times.append(seconds)
            openings[name] = statistics.median(times)
        except Exception as error:  # The engines' errors share no base class.
            _complain(model, name, f"does not open: {error}")
    results = []
    for trial in trials:
        feed = dict(np.load(trial.sample))
        wanted = {BASELINE, *(trial.only or sessions)}
        checks = _check(model, {n: each for n, each in sessions.items() if n in wanted}, trial)
        times = _time_rounds({name: sessions[name] for name in checks}, feed, threads, trial)
        results.append({})
        for name, own in times.items():
            ratios = [base / each for base, each in zip(times[BASELINE], own, strict=True)]
            medians = statistics.median(own), statistics.median(ratios)
            results[-1][name] = Result(*medians, openings[name], *checks[name])
    return results


def _check(
    model: Path, sessions: Mapping[str, Runnable], trial: Trial
) -> dict[str, tuple[str | None, float]]:
    """The mismatch and the error of each session that runs, judged as a compile judges its own."""
    names = [output.name for output in sessions[BASELINE].get_outputs()]
    feeds, checks = [dict(np.load(path)) for path in trial.judged_on or [trial.sample]], {}
    with tempfile.TemporaryDirectory() as scratch:
        reference = Reference(load(model, Path(scratch)), Path(scratch), feeds, {}, tests=0)
        for name, session in sessions.items():
            try:
                runs = {test: session.run(names, feed) for test, feed in enumerate(feeds)}
            except Exception as error:
                _complain(model, name, f"does not run: {error}")
                continue
            if trial.judged_on:
                checks[name] = None, reference.error_over(runs)
                continue
            verification = reference.check(lambda session=session: session)
            if not verification:  # One sample alone may be lost in noise, even for the baseline.
                _complain(model, name, f"is {verification.verdict}: {verification.reason}")
            mismatch = verification.reason if verification.verdict == DIFFERENT else None
            checks[name] = mismatch, reference.error_over(runs)
    return checks


def _complain(model: Path, name: str, what: str) -> None:
    print(f"{model.stem}: {name} {' '.join(what.split())[:300]}", file=sys.stderr)


def _time_rounds(
    sessions: Mapping[str, Runnable], feed: Feed, threads: int, trial: Trial
) -> dict[str, list[float]]:
    repeats = max(1, round(_TURN_SECONDS / _timed(sessions[BASELINE].run, None, feed)[0]))
    times: dict[str, list[float]] = {name: [] for name in sessions}
    started, order = time.perf_counter(), random.Random(0)
    while len(times[BASELINE]) < trial.rounds or time.perf_counter() - started < trial.seconds:
        # The order changes, so that no candidate always finds the caches as the same one left them.
        for name, session in order.sample(list(sessions.items()), len(sessions)):
            if threads > 1:
                _wait_until_idle()
            turn = [_timed(session.run, None, feed)[0] for _ in range(repeats)]
            times[name].append(statistics.median(turn))
    return times


def _timed(action: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    started = time.perf_counter()
    result = action(*arguments)
    return time.perf_counter() - started, result


def _wait_until_idle() -> None:
    """The previous candidate's threads spin for a while, and would take a core from the next."""
    for _ in range(50):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return
