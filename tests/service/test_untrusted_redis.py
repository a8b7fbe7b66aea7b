"""Whoever can write to Redis cannot run code in the service."""

import json
import os
import pickle

from tests.service import models
from tests.service.callers import WAIT, RestCaller


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_nothing_in_redis_runs_or_writes_on_a_worker(cluster, tmp_path):
    redis, serve, work = cluster
    pickled = pickle.dumps(MakesFolder(proof := tmp_path / "ran"))
    work("--target", "cpu:generic")
    with RestCaller(service := serve()) as api:
        options = {"target": "cpu:generic", "measure": False, "native": False}
        with api.busy():
            (stream,) = redis.keys("*:queue:*:stream")
            strike = {"direction": "strike", "parameter": "p", "operator": "==", "value": pickled}
            redis.xadd(stream.replace(b":stream", b":strikes"), strike)
            ((_, task),) = redis.xrange(stream)
            redis.xadd(stream, task | {b"key": b"a-b", b"args": pickled, b"kwargs": pickled})

            request = api.request(models.small(), **options)
            escaping = api.submit(request).id
            job = f"graphkiln:v1:default:job:{escaping}"
            spec = json.loads(redis.hget(job, "spec"))
            spec["request"]["files"] = {str(proof): request.model}
            redis.hset(job, "spec", json.dumps(spec))
        assert "is absolute" in api.get(escaping, WAIT).error.message

        # An upload that Redis passes off as a result could be any native library.
        # A hit's record is in Redis alone, so the service cannot put it right from the store.
        request = api.request(models.small(), **options)
        _, done = api.submit(request, WAIT), api.submit(request, WAIT)
        assert done.cache == "hit"
        real = done.files["manifest.json"]
        forged = api.put(api.fetch(real) + b" ")
        record = f"graphkiln:v1:default:compilation:{done.id}"
        outcome = redis.hget(record, "outcome")
        redis.hset(record, "outcome", outcome.replace(real.encode(), forged.encode()))
        answer = service.http.put("/v1/models/forged", json={"compilation": done.id})
        assert "not among the stored results" in answer.text
        assert "not among the stored results" in service.http.get(f"/v2/models/{done.id}").text
    assert not proof.exists()
