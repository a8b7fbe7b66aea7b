import contextlib

import pytest

from tests.service.callers import GrpcCaller, RestCaller
from tests.service.harness import STORES, Program, Service, eventually, outside_redis


@pytest.fixture(scope="session")
def services(tmp_path_factory):
    """One shared service with one worker for each store, started when it is first asked for."""
    started = {}
    with contextlib.ExitStack() as running:

        def get(store):
            if store not in started:
                service = Service(tmp_path_factory.mktemp(store), store=store)
                started[store] = running.enter_context(service)
            return started[store]

        yield get
        for service in started.values():
            assert service.stop() == 0
            assert "Traceback" not in service.output


@pytest.fixture(params=STORES)
def service(services, request):
    return services(request.param)


@pytest.fixture(params=[RestCaller, GrpcCaller], ids=["rest", "grpc"])
def api(service, request):
    with request.param(service) as caller:
        yield caller


@pytest.fixture
def cluster(tmp_path):
    """Yield Redis, and functions that start an API process and a worker."""
    with outside_redis() as (url, redis), contextlib.ExitStack() as running:

        def serve(**variables):
            service = Service(tmp_path, "--workers", 0, "--redis-url", url, **variables)
            return running.enter_context(service)

        def work(*arguments, **variables):
            shared = ["--redis-url", url, "--data-dir", tmp_path]
            worker = running.enter_context(Program("worker", *shared, *arguments, **variables))
            name = worker.wait_for(r"worker (\w+) offers")[1]
            eventually(lambda: redis.keys(f"*:alive:{name}"), "the worker has announced itself")
            return worker

        yield redis, serve, work
