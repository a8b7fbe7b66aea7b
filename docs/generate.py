"""Write the references of options, rules and errors from the code: python docs/generate.py"""

import ast
import inspect
import itertools
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import typer

from graphkiln import Options, passes, patterns
from graphkiln.backend import lowering
from graphkiln.errors import Code
from graphkiln_cli.main import app
from graphkiln_service.status import status_of

FOLDER = Path(__file__).with_name("reference")


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heads, ["---"] * len(heads), *([c.replace("|", "\\|") for c in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def options() -> list[str]:
    command = typer.main.get_command(app).commands["compile"]
    flags = {each.name: each.secondary_opts or each.opts for each in command.params}
    rows = [
        [
            f"`{name}`",
            ", ".join(f"`{flag}`" for flag in flags.get(name) or flags.get(name[:-1], ())),
            "" if field.default in (None, {}, ()) else f"`{json.dumps(field.default)}`",
            field.description,
        ]
        for name, field in Options.model_fields.items()
    ]
    return [
        "# Options",
        "The names are the same in Python, REST, gRPC and `--options FILE`. Unknown ones are "
        "refused.\nThe flags of lists and dictionaries can be repeated.",
        _table(["Option", "Flag", "Default", "Meaning"], rows),
    ]


def rules() -> list[str]:
    parts = ["# Rules", "Reports show these names, and the option `skip` takes them."]
    for title, listed in (("portable graph", passes), ("session", lowering)):
        rows = ([f"`{rule.name}`", rule.summary] for rule in listed.all_rules())
        parts += [f"## For the {title}", _table(["Rule", "What it does"], rows)]
    return parts


def errors() -> list[str]:
    body = ast.parse(inspect.getsource(Code)).body[0].body
    pairs = itertools.pairwise(body)
    causes = {a.value.value: b.value.value for a, b in pairs if isinstance(a, ast.Assign)}
    rows = []
    for code in sorted(Code):
        status = status_of(code)
        is_refusal = status.http != 500 or code == Code.INTERNAL
        statuses = [str(status.http), f"`{status.grpc.name}`"] if is_refusal else ["", ""]
        rows.append([f"`{code}`", *statuses, causes[code]])
    return [
        "# Errors",
        "Branch on the code: messages may change. A status is that of a [refused request]"
        "(../api.md#errors).\nA compilation that fails has the code in its `error`, and is read "
        "with 200.",
        _table(["Code", "HTTP", "gRPC", "Cause"], rows),
    ]


def pages() -> dict[Path, str]:
    """The text of each reference, by its file."""
    notice = "<!-- Generated from the code by `make docs`. -->"
    schema = json.dumps(patterns.schema(), indent=2) + "\n"
    return {FOLDER.with_name("patterns.schema.json"): schema} | {
        FOLDER / f"{page.__name__}.md": "\n\n".join([notice, *page()]) + "\n"
        for page in (options, rules, errors)
    }


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
