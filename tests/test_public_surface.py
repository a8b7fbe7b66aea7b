"""What is listed in surface.txt is a promise: lines may be added, but not changed or removed."""

import inspect
import json
from pathlib import Path

import typer

import graphkiln
from graphkiln import patterns
from graphkiln.backend.build import rule_names
from graphkiln.errors import Code
from graphkiln.pattern_format.data import PatternNode
from graphkiln.report import Summary, Verification
from graphkiln_cli.main import app

EDITS = ("defuse", "extract", "fuse", "replace", "structural_equal")
SNAPSHOT = Path(__file__).with_name("surface.txt")


def parameters(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = position if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else "keyword"
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        yield f"python {name}({place}: {parameter.name}{default})"


def surface():
    yield from (f"python {name}" for name in graphkiln.__all__)
    for name in ("compile", "verify", "load_session", *EDITS):
        yield from parameters(name, getattr(graphkiln, name))
    yield from (f"python patterns.{name}" for name in patterns.__all__)
    for name in ("constant", "load", "one_of", "op", "optional", "pattern", "wildcard"):
        yield from parameters(f"patterns.{name}", getattr(patterns, name))
    for name in ("output", "where"):
        yield from parameters(f"patterns.Term.{name}", getattr(patterns.Term, name))
    for name, field in (patterns.Pattern.model_fields | PatternNode.model_fields).items():
        yield f"pattern {name}" + ("" if field.is_required() else f" = {field.default!r}")
    for name, method in vars(graphkiln.Client).items():
        if name == "__init__" or not name.startswith("_"):
            yield from parameters(f"Client.{name}", method)
    for name, field in graphkiln.Options.model_fields.items():
        yield f"option {name} = {field.default!r}"
    yield from (f"summary {name}" for name in Summary.model_fields)
    yield from (f"verification {name}" for name in Verification.model_fields)
    yield from (f"error {code}" for code in Code)
    yield from (f"rule {name}" for name in set(rule_names()))
    commands = typer.main.get_command(app).commands
    inner = {f"keys {name}": command for name, command in commands["keys"].commands.items()}
    for name, command in (commands | inner).items():
        for parameter in command.params:
            yield from (
                f"cli {name} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts)
            )


def test_the_public_surface_is_the_promised_one():
    assert sorted(surface()) == SNAPSHOT.read_text().splitlines()


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(line + "\n" for line in sorted(surface())))
    schema = json.dumps(patterns.schema(), indent=2) + "\n"
    (SNAPSHOT.parents[1] / "docs/patterns.schema.json").write_text(schema)
