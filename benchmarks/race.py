"""Race sessions in one process. This runs in the peers' environment, and prints JSON.

    python -m benchmarks.race THREADS SAMPLE.npz NAME=PATH...

The first is the baseline. A folder is a bundle, and the name `OpenVINO` runs on OpenVINO.
"""

import json
import random
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

import graphkiln

_ROUNDS, _SECONDS, _TURN_SECONDS, _OPENINGS = 15, 5, 0.04, 3

Run = Callable[[dict[str, Any]], Any]


def _open(name: str, path: Path, threads: int) -> Run:
    if name == "OpenVINO":
        import openvino

        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
        model = openvino.Core().compile_model(path, "CPU", settings)
        request = model.create_infer_request()
        return lambda feed: request.infer(feed)[0]
    if path.is_dir():
        session = graphkiln.load_session(path, threads=threads, fallback=False)
    else:
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        session = ort.InferenceSession(path, options)
    return lambda feed: session.run(None, feed)[0]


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


def race(threads: int, feed: dict[str, Any], paths: dict[str, Path]) -> dict[str, dict[str, float]]:
    """For each candidate that runs: its latency, its speed-up and the time to open it."""
    runs, results, outputs = {}, {}, []
    for name, path in paths.items():
        try:
            openings = []
            for _ in range(_OPENINGS if name in ("baseline", "tuned") else 1):
                seconds, run = _timed(_open, name, path, threads)
                openings.append(seconds)
            outputs.append(np.array(run(feed)))
        except Exception as error:
            print(f"{name} fails: {str(error)[:200]}", file=sys.stderr)
            continue
        # Coarse, since quantised models move by a tenth: it only keeps nonsense out of the table.
        error = np.inf if outputs[-1].shape != outputs[0].shape else outputs[-1] - outputs[0]
        if np.linalg.norm(error) <= 0.25 * np.linalg.norm(outputs[0]):
            runs[name], results[name] = run, {"open": statistics.median(openings)}
    repeats = max(1, round(_TURN_SECONDS / _timed(runs["baseline"], feed)[0]))
    times: dict[str, list[float]] = {name: [] for name in runs}
    started, order = time.perf_counter(), random.Random(0)
    while len(times["baseline"]) < _ROUNDS or time.perf_counter() - started < _SECONDS:
        # The order changes, so that no candidate always finds the caches as the same one left them.
        for name, run in order.sample(list(runs.items()), len(runs)):
            if threads > 1:
                _wait_until_idle()
            times[name].append(statistics.median(_timed(run, feed)[0] for _ in range(repeats)))
    for name, own in times.items():
        ratios = (base / each for base, each in zip(times["baseline"], own, strict=True))
        results[name] |= {"seconds": statistics.median(own), "speed_up": statistics.median(ratios)}
    return results


if __name__ == "__main__":
    count, sample, *named = sys.argv[1:]
    candidates = {name: Path(path) for name, _, path in (each.partition("=") for each in named)}
    print(json.dumps(race(int(count), dict(np.load(sample)), candidates)))
