"""Arguments that several commands share, and how they are spelled."""

import re
from collections.abc import Sequence
from typing import Annotated

import typer

from graphkiln.errors import Code, GraphkilnError

Samples = Annotated[
    list[str] | None,
    typer.Option(
        "--sample",
        metavar="FILE",
        help="Inputs to verify on: an .npz file, name:file.npy, or a test_data_set folder. "
        "Repeatable. Without any, inputs are generated.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

_SIZES = re.compile(r"\[?\s*(-?[0-9]+(\s*[,x]\s*-?[0-9]+)*)?\s*\]?")


def parse_shapes(flag: str, entries: Sequence[str] | None) -> dict[str, list[int]]:
    """Read entries such as `image:1,3,224,224`. The name may hold colons itself."""
    shapes: dict[str, list[int]] = {}
    for entry in entries or ():
        name, _, sizes = entry.rpartition(":")
        if not name or not _SIZES.fullmatch(sizes):
            message = f"{flag}: expected NAME:SIZES, such as x:1,3,224,224, not {entry!r}"
            raise GraphkilnError(Code.INVALID_OPTIONS, message)
        if name in shapes:
            raise GraphkilnError(Code.INVALID_OPTIONS, f"{flag}: {name!r} is given twice")
        shapes[name] = [int(size) for size in re.findall(r"-?[0-9]+", sizes)]
    return shapes
