"""Shapes as people write them."""

import re
from collections.abc import Sequence
from pathlib import Path

from graphkiln.errors import invalid_options
from graphkiln.options import DECLARED

FLAGS = [flag for option in DECLARED.values() if option.kind == "shapes" for flag in option.flags]

_SIZES = re.compile(r"[\[(]?\s*(-?[0-9]+(\s*[,xX\u00d7]\s*-?[0-9]+)*\s*,?)?\s*[\])]?")


def spread(arguments: Sequence[str]) -> list[str]:
    """Repeat a flag for each further shape that follows it, as onnxsim takes several.

    The same goes for samples, so that `--sample *.npz` works.
    """
    spelled: list[str] = []
    for word in arguments:
        sizes = word.rpartition(":")[2]
        is_shape = ":" in word and sizes and _SIZES.fullmatch(sizes) and not word.startswith("-")
        flag = spelled[-2] if len(spelled) > 1 else ""
        is_sample = flag == "--sample" and word.endswith((".npz", ".npy")) and word[0] != "-"
        if is_sample or (is_shape and flag in FLAGS and not Path(word).exists()):
            spelled.append(flag)
        spelled.append(word)
    return spelled


def parse_shapes(
    flag: str, entries: Sequence[str] | None, model: Path | None = None
) -> dict[str, list[int]]:
    """Read entries such as `x:1,3,8,8`. A name may hold colons, and a sole input needs none.

    Without `model` that name stays empty, for the compile to fill in.
    """
    shapes: dict[str, list[int]] = {}
    for entry in entries or ():
        name, _, sizes = entry.strip().rpartition(":")
        if not entry.strip() or not _SIZES.fullmatch(sizes.strip()):
            message = f"{flag}: expected NAME:SIZES, such as x:1,3,224,224, not {entry!r}"
            raise invalid_options(message)
        name = _sole_input(flag, model) if model and not name else name
        if name in shapes:
            raise invalid_options(f"{flag}: {name!r} is given twice")
        shapes[name] = [int(size) for size in re.findall(r"-?[0-9]+", sizes)]
    return shapes


def _sole_input(flag: str, model: Path) -> str:
    from graphkiln.ir import sources
    from graphkiln.ir.read import sole_input

    with sources.opened(model) as path:
        return sole_input(path, flag)
