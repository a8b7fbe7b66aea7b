"""Write the references, and the types of `compile`'s keywords: python docs/generate.py"""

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
from graphkiln.options import DECLARED, Option
from graphkiln_cli.main import app
from graphkiln_service.status import status_of

FOLDER = Path(__file__).with_name("reference")
OPTIONS = Path(__file__).parents[1] / "graphkiln/options.py"

_KEYWORD_TYPES = {
    "switch": "bool",
    "integer": "int",
    "number": "float",
    "text": "str",
    "list": "Sequence[str]",
    "files": "Any",
    "pairs": "Mapping[str, str]",
    "shapes": "Mapping[str, Sequence[int]]",
}
_ALSO_TAKEN = {"provider_options": "Mapping[str, str | int]", "memory_budget": "int | str | None"}


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heads, ["---"] * len(heads), *([c.replace("|", "\\|") for c in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def options() -> list[str]:
    command = typer.main.get_command(app).commands["compile"]
    flags = {each.name: each.secondary_opts or each.opts for each in command.params}
    rows = [
        [
            f"`{name}`",
            ", ".join(f"`{flag}`" for flag in flags.get(name, ())),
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


def _keyword_type(option: Option) -> str:
    """What a caller may pass, which is more than the parsed option holds."""
    spelled = _KEYWORD_TYPES[option.kind] + (" | None" if option.default is None else "")
    if option.choices:
        return spelled.replace("str", f"Literal{json.dumps(option.choices)}")
    return _ALSO_TAKEN.get(option.name, spelled)


def with_keywords(source: str) -> str:
    """The source of the options, ending in the types of the keywords that `compile` takes."""
    lines = [
        "class OptionValues(TypedDict, total=False):",
        '    """The fields of `Options` as keywords."""',
        "",
        *(f"    {name}: {_keyword_type(option)}" for name, option in DECLARED.items()),
    ]
    return source.partition(lines[0])[0] + "\n".join(lines) + "\n"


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
        "(../service.md#errors).\nA compilation that fails has the code in its `error`, and is "
        "read with 200.",
        _table(["Code", "HTTP", "gRPC", "Cause"], rows),
    ]


def pages() -> dict[Path, str]:
    """The text of each generated file, by its path."""
    notice = "<!-- Generated from the code by `make docs`. -->"
    schema = json.dumps(patterns.schema(), indent=2) + "\n"
    return (
        {FOLDER.with_name("patterns.schema.json"): schema}
        | {
            FOLDER / f"{page.__name__}.md": "\n\n".join([notice, *page()]) + "\n"
            for page in (options, rules, errors)
        }
        | {OPTIONS: with_keywords(OPTIONS.read_text(encoding="utf-8"))}
    )


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
