"""A service without keys belongs to the user who runs it."""

import asyncio
import json
import os
import socket
import subprocess
import sys

import pytest

from graphkiln_service.auth import peers
from graphkiln_service.core.forwarding import Forwarder
from graphkiln_workers.jobs.registry import Endpoint
from tests.needs import missing
from tests.service import models
from tests.service.callers import GrpcCaller, RestCaller, digest_of

NOBODY = 65534
# It imports first, as the other user may not be able to read this Python.
AS_ANOTHER_USER = f"""
import encodings.idna, json, os, sys
import grpc, httpx
rest, rpc, *paths = sys.argv[1:]
http = httpx.Client(base_url=rest, trust_env=False)
os.setgid({NOBODY})
os.setuid({NOBODY})
answers = {{path: http.get(path).status_code for path in paths}}
with grpc.insecure_channel(rpc, [("grpc.enable_http_proxy", 0)]) as channel:
    for method in (
        "graphkiln.v1.Compiler/ListCompilations",
        "inference.GRPCInferenceService/ModelMetadata",
    ):
        answers[method] = channel.unary_unary("/" + method).future(b"").code().name
print(json.dumps(answers))
"""


@pytest.fixture
def socket_of_nobody():
    if os.geteuid():
        missing("only root can act as another user")

    def make(family=socket.AF_INET):
        os.seteuid(NOBODY)
        try:
            return socket.socket(family)
        finally:
            os.seteuid(0)

    return make


@pytest.mark.parametrize("way", ["sock_diag", "table"])
@pytest.mark.parametrize("host", ["127.0.0.1", "::ffff:127.0.0.1", "::1"])
def test_a_connection_has_its_user_until_it_is_closed(socket_of_nobody, monkeypatch, host, way):
    if way == "table":  # As in a sandbox that refuses the family.
        monkeypatch.setattr(socket, "AF_NETLINK", 255)
    families = [
        socket.AF_INET6 if is_6 else socket.AF_INET for is_6 in (host == "::1", ":" in host)
    ]
    with socket.create_server((host.removeprefix("::ffff:"), 0), family=families[0]) as server:
        own = server.getsockname()[:2]
        assert peers.user_listening(own) == 0
        with socket_of_nobody(families[1]) as client:
            client.connect((host, own[1]))
            connection, peer = server.accept()
            assert peers.user_at(peer[:2], own) == NOBODY
        with connection:
            assert peers.user_at(peer[:2], own) is None
        # A port that only listens is the end of no connection.
        assert peers.user_at(own, own) is None


@pytest.mark.usefixtures("socket_of_nobody")
def test_another_user_gets_nothing_and_the_owner_needs_no_key(services):
    service, model = services("redis"), models.small()
    with GrpcCaller(service) as api:
        id = api.compile(model).id
    paths = ["/v1/compilations", f"/v1/compilations/{id}", f"/v1/blobs/{digest_of(model)}"]
    paths += ["/v1/cache", "/v1/models", f"/v2/models/{id}"]
    assert {service.http.get(path).status_code for path in paths} == {200}

    addresses = service.rest_url, service.grpc_url.removeprefix("grpc://")
    line = [sys.executable, "-c", AS_ANOTHER_USER, *addresses, *paths, "/readyz"]
    answers = json.loads(subprocess.check_output(line))
    assert answers.pop("/readyz") == 200
    assert list(answers.values()) == [403] * len(paths) + ["PERMISSION_DENIED"] * 2
    with RestCaller(service) as api:
        assert api.fetch(digest_of(model)) == model


def test_inference_is_not_sent_to_a_user_who_took_a_dead_workers_port(socket_of_nobody):
    with socket_of_nobody() as taken:
        taken.bind(("127.0.0.1", 0))
        taken.listen()
        taken.setblocking(False)
        endpoint = Endpoint(address=f"127.0.0.1:{taken.getsockname()[1]}", token="t", user=0)
        assert asyncio.run(Forwarder(None, None)._ask(endpoint, "a", "m", b"secret")) is None
        with pytest.raises(BlockingIOError):
            taken.accept()
