"""The types of what `compile` takes, here and on a client."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

File = str | os.PathLike[str]

OnProgress = Callable[[str, int, int | None], None]
"""Gets the step's name and, for an upload or a download, the bytes done and the total."""


class OptionValues(TypedDict, total=False):
    """The fields of `Options` as keywords, for type checkers."""

    target: str
    provider_options: Mapping[str, str | int]
    place: Mapping[str, str]
    fallback: bool
    segments: int | None
    memory_budget: int | str | None
    emit: Literal["bundle", "graph"]
    verify: bool
    require_verified: bool
    measure: bool
    input_shapes: Mapping[str, Sequence[int]]
    test_shapes: Mapping[str, Sequence[int]]
    threads: int | None
    tune: bool
    tune_seconds: float
    precision: Literal["int8", "fp16"] | None
    max_error: float | None
    patterns: Any
    fuse_groups: bool
    max_group_size: int
    opset: int | None
    skip: Sequence[str]
    keep: Sequence[str]
    dump_ir: bool
