"""surface.txt lists the public names of release 0.1.0. Each must still be there, unchanged."""

import inspect
import json
import typing
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import graphkiln
from graphkiln import patterns
from graphkiln.errors import Code
from graphkiln_cli.main import app
from tests.promises import assert_kept, broken

EDITS = ("defuse", "extract", "fuse", "replace", "structural_equal")
SNAPSHOT = Path(__file__).with_name("surface.txt")


def parameters(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = position if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else "keyword"
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        yield f"python {name}({place}: {parameter.name}{default})"


def held_by(model, field):
    """The type of a field, or of its values if it is a dictionary."""
    kind = model.model_fields[field].annotation
    return typing.get_args(kind)[1] if typing.get_origin(kind) is dict else kind


def surface():
    yield from (f"python {name}" for name in graphkiln.__all__)
    for name in ("compile", "verify", "load_session", *EDITS):
        yield from parameters(name, getattr(graphkiln, name))
    yield from (f"python patterns.{name}" for name in patterns.__all__)
    for name in ("constant", "load", "one_of", "op", "optional", "pattern", "wildcard"):
        yield from parameters(f"patterns.{name}", getattr(patterns, name))
    for name in ("output", "where"):
        yield from parameters(f"patterns.Term.{name}", getattr(patterns.Term, name))
    node = held_by(patterns.Pattern, "nodes")
    for name, field in (patterns.Pattern.model_fields | node.model_fields).items():
        yield f"pattern {name}" + ("" if field.is_required() else f" = {field.default!r}")
    for name, method in inspect.getmembers(graphkiln.Client, inspect.isfunction):
        if name == "__init__" or not name.startswith("_"):
            yield from parameters(f"Client.{name}", method)
    for name, field in graphkiln.Options.model_fields.items():
        yield f"option {name} = {field.default!r}"
    for part in ("summary", "verification"):
        yield from (f"{part} {name}" for name in held_by(graphkiln.Report, part).model_fields)
    yield from (f"error {code}" for code in Code)
    rules = json.loads(CliRunner().invoke(app, ["rules", "--json"]).stdout)
    yield from (f"rule {rule['name']}" for rule in rules)
    commands = typer.main.get_command(app).commands
    inner = {f"keys {name}": command for name, command in commands["keys"].commands.items()}
    for name, command in (commands | inner).items():
        for parameter in command.params:
            yield from (
                f"cli {name} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts)
            )


def test_the_public_surface_holds_the_releases():
    assert_kept(SNAPSHOT, surface())


@pytest.mark.parametrize(
    ("released", "current", "lost"),
    [
        ("rule a", "rule a;rule b", []),
        ("option x = 1", "option x = 2", ["option x = 1"]),
        ("T = {a: string}", "T = {b?: integer, a: string}", []),
        ("T = {a: string, b: any}", "T = {a: string | null, b: any}", ["T = a: string"]),
        ("State = a | b", "State = a | c", ["State = b"]),
        ("enum E A=0 B=1", "enum E A=0 C=1 B=2", ["enum E B=1"]),
        (
            "message M;  1 a: string",
            "message M;message N;  1 a: string",
            ["message M: 1 a: string"],
        ),
    ],
)
def test_additions_pass_and_anything_else_is_named(released, current, lost):
    assert broken(released.split(";"), current.split(";")) == lost
