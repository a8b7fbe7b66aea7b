"""What only gRPC has: status codes, health and reflection."""

import os
import threading

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from graphkiln.protocol.stubs import compiler_pb2 as pb
from graphkiln.protocol.stubs.compiler_pb2_grpc import CompilerStub
from tests.service.callers import digest_of
from tests.service.harness import eventually


@pytest.fixture
def service(services):
    return services("embedded")


@pytest.fixture
def channel(service):
    address = service.grpc_url.removeprefix("grpc://")
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield channel


@pytest.mark.parametrize("name", ["", "graphkiln.v1.Compiler"])
def test_health(channel, name):
    answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=name))
    assert answer.status == health_pb2.HealthCheckResponse.SERVING


def test_reflection_lists_and_describes_the_compiler(channel):
    requests = [
        reflection_pb2.ServerReflectionRequest(list_services=""),
        reflection_pb2.ServerReflectionRequest(file_containing_symbol="graphkiln.v1.Compiler"),
    ]
    stub = reflection_pb2_grpc.ServerReflectionStub(channel)
    listing, description = stub.ServerReflectionInfo(iter(requests))
    assert "graphkiln.v1.Compiler" in [s.name for s in listing.list_services_response.service]
    assert b"FindMissingBlobs" in description.file_descriptor_response.file_descriptor_proto[0]


NOT_A_NUMBER = pb.CompileRequest(model=digest_of(b"absent"), options={"verify": float("nan")})


@pytest.mark.parametrize(
    ("method", "message", "status", "code"),
    [
        ("Compile", pb.CompileRequest(), "INVALID_ARGUMENT", "invalid_request"),
        ("Compile", NOT_A_NUMBER, "INVALID_ARGUMENT", "invalid_options"),
        (
            "Compile",
            pb.CompileRequest(model=digest_of(b"absent")),
            "FAILED_PRECONDITION",
            "missing_blob",
        ),
        ("GetCompilation", pb.GetCompilationRequest(), "NOT_FOUND", "not_found"),
        ("UploadBlob", [], "INVALID_ARGUMENT", "invalid_request"),
        ("UploadBlob", [pb.UploadBlobRequest(data=b"x")], "INVALID_ARGUMENT", "invalid_request"),
    ],
)
def test_a_refusal_has_a_status_and_our_code(channel, method, message, status, code):
    with pytest.raises(grpc.RpcError) as caught:
        getattr(CompilerStub(channel), method)(iter(message) if method == "UploadBlob" else message)
    assert caught.value.code().name == status
    assert dict(caught.value.trailing_metadata())["graphkiln-code"] == code


def test_a_cancelled_upload_leaves_nothing(channel, service):
    blobs, abandoned = service.stored("blobs"), threading.Event()

    def requests():
        yield pb.UploadBlobRequest(digest=digest_of(b"the whole"))
        for _ in range(20):
            yield pb.UploadBlobRequest(data=os.urandom(1 << 20))
        abandoned.wait()

    call = CompilerStub(channel).UploadBlob.future(requests())
    try:
        eventually(lambda: service.stored("incoming"), "the upload has begun")
    finally:
        call.cancel()
        abandoned.set()
    eventually(lambda: not service.stored("incoming"), "the broken upload is gone")
    assert service.stored("blobs") == blobs
