"""surface.txt lists the routes, fields and messages of release 0.1.0. Each must still be served.

`Options` and `Summary` belong to the library, whose own snapshot holds their fields.
"""

import re
import subprocess
import sys
from pathlib import Path

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FieldDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tests.promises import assert_kept

ROOT = Path(__file__).parents[2]
SNAPSHOT = Path(__file__).with_name("surface.txt")


def kind(schema):
    if "$ref" in schema:
        return schema["$ref"].rpartition("/")[2]
    if "anyOf" in schema:
        return " | ".join(map(kind, schema["anyOf"]))
    if "enum" in schema:
        return " | ".join(schema["enum"])
    if "items" in schema:
        return f"list of {kind(schema['items'])}"
    if "properties" in schema:
        required = schema.get("required", [])
        fields = [
            f"{name}{'' if name in required else '?'}: {kind(field)}"
            for name, field in schema["properties"].items()
        ]
        return "{" + ", ".join(fields) + "}"
    if isinstance(schema.get("additionalProperties"), dict):
        return f"map of {kind(schema['additionalProperties'])}"
    return schema.get("format", schema.get("type", "any"))


def rest_surface(document):
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield f"{method.upper()} {path} ({operation['operationId']})"
            for parameter in operation.get("parameters", []):
                yield f"  {parameter['in']} {parameter['name']}: {kind(parameter['schema'])}"
            bodies = {"body": operation.get("requestBody"), **operation["responses"]}
            for name, body in bodies.items():
                if body and name != "default":
                    for media, content in body.get("content", {"empty": {}}).items():
                        holds = f" {kind(content['schema'])}" if content else ""
                        yield f"  {name} {media}{holds}"
    for name, schema in sorted(document["components"]["schemas"].items()):
        yield f"{name} = {kind(schema)}"


def grpc_surface(service):
    def enums(owner):
        for enum in owner.enum_types:
            yield f"enum {enum.full_name} " + " ".join(f"{v.name}={v.number}" for v in enum.values)

    def type_of(field):
        named = field.message_type or field.enum_type
        if field.message_type and field.message_type.GetOptions().map_entry:
            return f"map<{', '.join(map(type_of, field.message_type.fields))}>"
        plain = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
        return "repeated " * field.is_repeated + (named.full_name if named else plain)

    for method in service.methods:
        takes = "stream " * method.client_streaming + method.input_type.name
        gives = "stream " * method.server_streaming + method.output_type.name
        yield f"rpc {method.full_name}({takes}) -> {gives}"
    for message in service.file.message_types_by_name.values():
        yield f"message {message.full_name}"
        yield from (f"  {f.number} {f.name}: {type_of(f)}" for f in message.fields)
        yield from enums(message)


@pytest.fixture
def document(services):
    return services("embedded").http.get("/openapi.json").json()


def test_the_served_surface_holds_the_releases(services, document):
    with grpc.insecure_channel(services("embedded").grpc_url.removeprefix("grpc://")) as channel:
        reflected = DescriptorPool(ProtoReflectionDescriptorDatabase(channel))
        compiler = reflected.FindServiceByName("graphkiln.v1.Compiler")
        assert_kept(SNAPSHOT, [*rest_surface(document), *grpc_surface(compiler)])


def test_every_reference_in_the_openapi_document_resolves(document):
    named = set(re.findall(r"#/components/schemas/(\w+)", str(document)))
    assert (
        {"Options", "Problem", "CompileRequest"} <= named <= set(document["components"]["schemas"])
    )


def test_the_stubs_are_current():
    check = [sys.executable, ROOT / "proto/generate.py", "--check"]
    done = subprocess.run(check, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
