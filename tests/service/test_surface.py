"""The routes, fields and messages are a promise. Only add to surface.txt.

`Options` and `Summary` belong to the library, whose own snapshot holds their fields.
"""

import re
import subprocess
import sys
from pathlib import Path

from google.protobuf.descriptor_pb2 import FieldDescriptorProto

from graphkiln.protocol.stubs import compiler_pb2
from graphkiln_service.rest.app import create_app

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


def rest_surface():
    document = create_app(core=None).openapi()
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
        if name in {"Blob", "Cache", "Failure", "Problem", "State"} or re.match(
            "Compil|Target|Named|Bind|Infer", name
        ):
            yield f"{name} = {kind(schema)}"


def grpc_surface():
    def enums(owner):
        for enum in owner.enum_types:
            yield f"enum {enum.full_name} " + " ".join(f"{v.name}={v.number}" for v in enum.values)

    def type_of(field):
        named = field.message_type or field.enum_type
        if field.message_type and field.message_type.GetOptions().map_entry:
            return f"map<{', '.join(map(type_of, field.message_type.fields))}>"
        plain = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
        return "repeated " * field.is_repeated + (named.full_name if named else plain)

    for method in compiler_pb2.DESCRIPTOR.services_by_name["Compiler"].methods:
        takes = "stream " * method.client_streaming + method.input_type.name
        gives = "stream " * method.server_streaming + method.output_type.name
        yield f"rpc {method.full_name}({takes}) -> {gives}"
    for message in compiler_pb2.DESCRIPTOR.message_types_by_name.values():
        yield f"message {message.full_name}"
        yield from (f"  {f.number} {f.name}: {type_of(f)}" for f in message.fields)
        yield from enums(message)


def surface():
    return [*rest_surface(), *grpc_surface()]


def test_the_surface_matches_its_snapshot():
    assert surface() == SNAPSHOT.read_text().splitlines()


def test_every_reference_in_the_openapi_document_resolves():
    document = create_app(core=None).openapi()
    named = set(re.findall(r"#/components/schemas/(\w+)", str(document)))
    assert (
        {"Options", "Problem", "CompileRequest"} <= named <= set(document["components"]["schemas"])
    )


def test_the_stubs_are_current():
    check = [sys.executable, ROOT / "proto/generate.py", "--check"]
    done = subprocess.run(check, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
