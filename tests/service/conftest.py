import contextlib

import pytest

from tests.service.callers import GrpcCaller, RestCaller
from tests.service.harness import STORES, Service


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
