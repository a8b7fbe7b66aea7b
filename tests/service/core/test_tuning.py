"""Tuning on the service. Who wins a race is up to the machine, so no test asks."""

import json
import uuid

import numpy as np
import onnx

from tests.crowding import crowded
from tests.graphs import normal, parse
from tests.service import models
from tests.service.callers import RestCaller
from tests.service.harness import eventually

SAMPLES = [models.sample(x=normal(40, 64, seed=seed)) for seed in (1, 2)]


def family():
    """Make models of one graph, which no other test has, with new weights each time."""
    alpha = uuid.uuid4().int % 10**6 / 10**7
    text = f"""g (float[n,64] x) => (float[n,64] y) {{
        p = MatMul(x, w) y = Elu<alpha={alpha:.7f}>(p) }}"""
    rng = np.random.default_rng()
    return lambda: parse(text, w=rng.normal(size=(64, 64)).astype("f")).SerializeToString()


def tuned(api, model, samples=SAMPLES, **options):
    usual = {"tune": True, "tune_seconds": 1e-6, "threads": 1}
    done = api.compile(model, samples=samples, **usual | options)
    assert (done.state, done.cache) == ("succeeded", "miss")
    return json.loads(api.fetch(done.files["report.json"])), done


def test_new_weights_reuse_the_choices_but_not_the_precision(api):
    make = family()
    first, _ = tuned(api, make())
    model = make()
    second, done = tuned(api, model, precision="int8", max_error=0.05)
    assert second["tuning"] == first["tuning"] | {"reused": True}
    assert not first["tuning"]["reused"]
    assert (first["precision"], second["precision"]["held_out_samples"]) == (None, [2])
    assert done.summary.relative_error == second["precision"]["error"]
    (weights,) = onnx.load_from_string(api.fetch(done.files["model.onnx"])).graph.initializer
    assert weights.raw_data in model

    third, _ = tuned(api, make())
    assert (third["tuning"]["reused"], third["summary"]["verdict"]) == (True, "verified")
    assert third["precision"] is None


def test_other_shapes_or_threads_or_a_larger_budget_race_again(services):
    make = family()
    with RestCaller(services("redis")) as api:
        assert tuned(api, make())[0]["tuning"]["untried"]
        for change in [{"samples": SAMPLES[:1]}, {"threads": 7}, {"tune_seconds": 2e-6}]:
            assert not tuned(api, make(), **change)[0]["tuning"]["reused"]


def test_what_a_busy_host_has_chosen_is_handed_out_but_not_cached(services):
    service, model = services("redis"), family()()
    options = {"precision": "int8", "max_error": 0.05, "native": False}
    with RestCaller(service) as api, crowded([p.pid for p in service.descendants()], rivals=1):
        for _ in range(2):
            report, _ = tuned(api, model, **options)
            assert (report["is_provisional"], report["tuning"]["reused"]) == (True, False)


def test_a_worker_starts_no_compile_for_any_target_while_it_tunes(api, service):
    request = api.request(models.endless(), tune=True)
    running = api.submit(request).id
    try:
        eventually(lambda: api.get(running).stage == "run original", "the compile runs")
        other = api.submit(api.request(models.small(), target="cpu:generic"), 2)
        assert (other.state, len(service.compile_processes())) == ("queued", 1)
    finally:
        api.cancel(running)
    eventually(lambda: api.get(other.id).state == "succeeded", "the other compile has run")


def test_a_bad_model_gets_its_usual_error(api):
    assert api.compile(b"not a model", tune=True).error.code == "invalid_model"
