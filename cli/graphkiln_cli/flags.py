"""The flags of a compile's options, made from their declarations."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from graphkiln.errors import Code, explaining
from graphkiln.options import DECLARED, Kind, Option
from graphkiln.pattern_format.spellings import as_pairs
from graphkiln_cli.arguments import repeatable
from graphkiln_cli.shapes import parse_shapes

# A number may have a unit, which `Options` takes off.
_SINGLE: dict[Kind, type] = {"switch": bool, "integer": int, "number": str, "text": str}


def flag(name: str) -> Any:
    """The flag of the option `name`. Its value is None unless it is given."""
    option = DECLARED[name]
    first, *aliases = option.flags
    if option.kind not in _SINGLE:
        return repeatable(first, option.metavar or "", option.help, *aliases)
    shown: str | bool = False
    if option.default is True:
        first, shown = f"{first}/--no-{first[2:]}", first[2:]
    elif option.default and option.kind != "text":
        shown = str(option.default)
    metavar = option.metavar or ("FLOAT" if option.kind == "number" else None)
    return typer.Option(first, *aliases, metavar=metavar, help=option.help, show_default=shown)


def with_option_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Have Typer pass every option's flag to the `**keywords` of `command`."""

    def parameter(option: Option) -> inspect.Parameter:
        held: Any = _SINGLE.get(option.kind, list[Path] if option.kind == "files" else list[str])
        annotation = Annotated[held | None, flag(option.name)]
        return inspect.Parameter(
            option.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
        )

    signature = inspect.signature(command)
    *own, _ = signature.parameters.values()
    flags = [parameter(option) for option in DECLARED.values() if option.flags]
    command.__signature__ = signature.replace(parameters=own + flags)  # type: ignore[attr-defined]
    return command


def given_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The options whose flags were given, as `Options` takes them."""
    options = {name: value for name, value in flags.items() if value not in (None, [])}
    for name, value in options.items():
        option = DECLARED[name]
        if option.kind == "pairs":
            with explaining(Code.INVALID_OPTIONS, option.flags[0], ValueError):
                options[name] = as_pairs(value, option.metavar or "")
        elif option.kind == "shapes":
            options[name] = parse_shapes(option.flags[0], value)
    return options
