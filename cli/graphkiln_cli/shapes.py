"""Shapes as people write them."""

import re
from collections.abc import Sequence
from pathlib import Path

from graphkiln.errors import Code, explaining, invalid_options
from graphkiln.options import DECLARED
from graphkiln.pattern_format import spellings

FLAGS = [flag for option in DECLARED.values() if option.kind == "shapes" for flag in option.flags]

_ONNXSIM_FLAG = "--overwrite-input-shape"
_SAMPLE = re.compile(r"(?!-).*(\.np[yz]|\.json|test_data_set_\d+/?)", re.I)


def spread(arguments: Sequence[str]) -> list[str]:
    """Repeat a flag for each further shape that follows it, as onnxsim takes several.

    The same goes for samples, so that `--sample *.npz` works.
    """
    spelled: list[str] = []
    for word in arguments:
        sizes = word.rpartition(":")[2]
        is_shape = (
            ":" in word and sizes and spellings.SIZES.fullmatch(sizes) and not word.startswith("-")
        )
        flag = spelled[-2] if len(spelled) > 1 else ""
        is_sample = flag == "--sample" and _SAMPLE.fullmatch(word)
        if is_sample or (is_shape and flag in FLAGS and not Path(word).exists()):
            spelled.append(flag)
        is_onnxsims = spelled[-1:] == [_ONNXSIM_FLAG] or word.startswith(f"{_ONNXSIM_FLAG}=")
        spelled.append(_with_zeros_free(word) if is_onnxsims else word)
    return spelled


def _with_zeros_free(word: str) -> str:
    """To onnxsim, a size of 0 leaves its axis as it is."""
    return re.sub(r"(?<![-0-9])0+(?![0-9])(?=[^:=]*$)", "-1", word)


def parse_shapes(
    flag: str, entries: Sequence[str] | None, model: Path | None = None
) -> dict[str, list[int]]:
    """Read entries such as `x:1,3,8,8`. A name may hold colons, and a sole input needs none.

    Without `model` that name stays empty, for the compile to fill in.
    """
    with explaining(Code.INVALID_OPTIONS, flag, ValueError):
        shapes = spellings.parse_shapes(entries or ())
    if model and "" in shapes:
        if (name := _sole_input(flag, model)) in shapes:
            raise invalid_options(f"{flag}: {name!r} is given twice")
        shapes[name] = shapes.pop("")
    return shapes


def _sole_input(flag: str, model: Path) -> str:
    from graphkiln.ir import sources
    from graphkiln.ir.read import sole_input

    with sources.opened(model) as path:
        return sole_input(path, flag)
