"""Keys, tenants, hosts and TLS."""

import asyncio
import json
import socket
import subprocess

import grpc
import pytest
import trustme

from graphkiln import Client, GraphkilnError
from graphkiln.client.connect import connect
from graphkiln.protocol.wire import CompileRequest, PruneRequest
from graphkiln_service.auth.gate import Gate
from graphkiln_service.auth.keys import Keys
from graphkiln_service.settings import ServiceSettings
from graphkiln_workers.store.blobs import BlobStore
from graphkiln_workers.store.opening import open_store
from tests.service import models
from tests.service.callers import digest_of
from tests.service.harness import GRAPHKILN, Service, environment, eventually


def command(*arguments, **variables):
    line = [*GRAPHKILN, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, env=environment(**variables))


def new_key(folder, tenant):
    return command("keys", "add", tenant, "--data-dir", folder).stdout.strip()


def code_of(action):
    try:
        action()
    except GraphkilnError as error:
        return error.code
    return None


@pytest.fixture(scope="module")
def closed(tmp_path_factory):
    """A service with TLS, its authority's file, and the keys of two tenants."""
    folder, authority = tmp_path_factory.mktemp("closed"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    keys = {tenant: new_key(folder / "data", tenant) for tenant in ("red", "blue")}
    flags = ["--tls-cert", folder / "cert.pem", "--tls-key", folder / "key.pem"]
    with Service(folder / "data", *flags) as service:
        yield service, folder / "ca.pem", keys
        stored = b"".join(p.read_bytes() for p in (folder / "data").rglob("*") if p.is_file())
        for secret in (key.rpartition("_")[2] for key in keys.values()):
            assert secret not in service.output
            assert secret.encode() not in stored


@pytest.fixture(params=["rest_url", "grpc_url"])
def url(closed, request):
    return getattr(closed[0], request.param)


def test_every_operation_needs_a_valid_key(closed, url):
    _, ca, keys = closed
    digest = digest_of(b"x")
    for key in (None, "nonsense", keys["red"][:-4] + "0000", keys["red"][:16] + keys["blue"][16:]):
        api = connect(url, key, ca, None)[0]
        for action, *arguments in (
            (api.upload, digest, [b"x"]),
            (api.upload_status, digest),
            (api.upload_part, digest, 0, 1, [b"x"]),
            (api.finish_upload, digest, 1),
            (lambda api=api: list(api.download(digest)),),
            (api.submit, CompileRequest(model=digest)),
            (api.get, "0" * 32),
            (api.cancel, "0" * 32),
            (api.targets,),
            (api.cache,),
            (api.prune, PruneRequest()),
        ):
            assert code_of(lambda a=action, b=arguments: a(*b)) == "unauthenticated"
        api.close()


def test_tenants_share_nothing_even_by_digest_or_id(closed, url, tmp_path):
    _, ca, keys = closed
    (model := tmp_path / "m.onnx").write_bytes(models.small())
    with Client(url, api_key=keys["red"], ca_file=ca) as red:
        done = red.compile(model, tmp_path / "red").compilation
        other, digest = connect(url, keys["blue"], ca, None)[0], digest_of(model.read_bytes())
        assert other.find_missing([digest]) == [digest]
        assert code_of(lambda: other.submit(CompileRequest(model=digest))) == "missing_blob"
        assert code_of(lambda: list(other.download(done.files["model.onnx"]))) == "not_found"
        assert code_of(lambda: other.get(done.id)) == "not_found"
        assert code_of(lambda: other.cancel(done.id)) == "not_found"
        other.close()
        with Client(url, api_key=keys["blue"], ca_file=ca) as blue:
            report = blue.compile(model, tmp_path / "blue")
            assert (report.compilation.cache, report.graph_reused) == ("miss", False)
            assert blue.purge(model).results == 1
        assert red.compile(model, tmp_path / "red").compilation.cache == "hit"


def test_the_command_takes_its_settings_from_variables(closed, url):
    _, ca, keys = closed
    variables = {"GRAPHKILN_SERVER": url, "GRAPHKILN_API_KEY": keys["red"], "GRAPHKILN_TIMEOUT": 60}
    assert "1 worker" in command("targets", GRAPHKILN_CA_FILE=ca, **variables).stdout
    assert "is not trusted (see --ca-file)" in command("targets", **variables).stderr


def test_a_key_is_rotated_with_an_overlap_and_revoked(closed):
    service, ca, _ = closed

    def works(key):
        with Client(service.rest_url, api_key=key, ca_file=ca) as client:
            return code_of(client.targets) is None

    folder, old = ["--data-dir", service.data_dir], new_key(service.data_dir, "green")
    new = command("keys", "rotate", old[3:15], *folder).stdout.strip()
    eventually(lambda: works(new), "the new key works")
    assert works(old)
    command("keys", "revoke", old[3:15], *folder)
    eventually(lambda: not works(old), "the old key is refused")
    assert works(new)
    listed = command("keys", "list", *folder).stdout
    assert (listed.count("green"), listed.count("ended"), new in listed) == (2, 1, False)


def test_another_address_needs_keys_or_an_explicit_flag(tmp_path):
    """The refusal comes before anything listens."""
    done = command("serve", "--host", "0.0.0.0", "--data-dir", tmp_path)
    assert (done.returncode, "--no-auth" in done.stderr) == (2, True)
    settings = ServiceSettings(data_dir=tmp_path, no_auth=True)
    gate = Gate(settings, Keys(BlobStore(*open_store(settings))), "0.0.0.0")
    assert asyncio.run(gate.admit(None, ("127.0.0.1", 1), ("127.0.0.1", 2))) == "default"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000", "Origin": "http://[::1]:8000"}, 200),
        ({"Host": "other.example"}, 403),
        ({"Host": "127.0.0.1.other.example"}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_other_sites_are_kept_off_loopback(services, headers, status):
    assert services("redis").http.get("/v1/targets", headers=headers).status_code == status


@pytest.mark.parametrize(
    ("host", "is_refused"),
    [
        ("localhost:8000", False),
        ("127.0.0.1:8000", False),
        ("192.0.2.7:8000", False),
        ("[2001:db8::7]:8000", False),
        (socket.gethostname(), False),
        ("Kiln.example.com:8000", False),
        ("other.example:8000", True),
        ("192.0.2.7.other.example", True),
        ("", True),
    ],
)
def test_other_sites_are_kept_off_any_address_that_needs_no_key(tmp_path, host, is_refused):
    settings = ServiceSettings(data_dir=tmp_path, no_auth=True, allowed_hosts="kiln.example.com")
    gate = Gate(settings, Keys(BlobStore(*open_store(settings))), "0.0.0.0")
    code = code_of(lambda: gate.check_browser(host, f"http://{host}"))
    assert code == ("forbidden" if is_refused else None)


def test_the_log_is_json_and_follows_a_request_to_its_worker(services):
    service = services("redis")
    files, headers = {"model": ("m", models.small())}, {"X-Request-Id": "deploy-17"}
    answer = service.http.post("/v1/compilations?wait=100", files=files, headers=headers)
    assert answer.headers["x-request-id"] == "deploy-17"

    def lines():
        records = [json.loads(line) for line in service.output.splitlines() if line[:1] == "{"]
        found = [each["message"] for each in records if each.get("request_id") == "deploy-17"]
        return found if len(found) == 2 else None

    assert eventually(lines, "both have logged") == [
        "request taken: miss",
        f"job {answer.json()['id']} succeeded",
    ]
    odd = service.http.get("/healthz", headers={"X-Request-Id": 'a "b"'}).headers["x-request-id"]
    assert odd.isalnum()
    with grpc.insecure_channel(service.grpc_url.removeprefix("grpc://")) as channel:
        call = channel.unary_unary("/graphkiln.v1.Compiler/ListTargets").with_call(b"")[1]
    assert dict(call.trailing_metadata())["x-request-id"].isalnum()


def test_a_password_stays_out_of_the_log():
    script = (
        "import logging; from graphkiln_workers.process import logs; logs.start_logging('json');"
        "logging.warning('at redis://:hunter2@queue and gk_0123456789ab_%s', 'f' * 48)"
    )
    logged = subprocess.run([GRAPHKILN[0], "-c", script], capture_output=True, text=True).stderr
    assert json.loads(logged)["message"] == "at redis://***@queue and gk_0123456789ab_***"


def test_a_damaged_key_record_keeps_the_service_closed(tmp_path):
    (tmp_path / "store/v1/_all/keys").mkdir(parents=True)
    (tmp_path / "store/v1/_all/keys/abc.json").touch()
    with Service(tmp_path) as service:
        assert service.http.get("/v1/targets").status_code == 401
