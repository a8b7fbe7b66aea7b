"""The options of a compile, the same for Python, the command line, REST and gRPC."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self, TypedDict

from pydantic import (
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from graphkiln.errors import Code, GraphkilnError, suggest
from graphkiln.pattern_format import check
from graphkiln.pattern_format.data import Pattern

MAX_GROUP_SIZE = 256

_FOR_SESSIONS = (
    *("threads", "tune", "precision", "provider_options", "place", "fallback", "segments"),
    "memory_budget",
)
_FOR_OTHER_STAGES = (
    *("target", "emit", "verify", "require_verified", "tune_seconds", "max_error"),
    "measure",
)


class Options(BaseModel):
    """How to compile a model. Options hold no paths, and unknown ones are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    target: str = Field(
        default="cpu",
        description="The device for the session: `cpu`, `cpu:generic`, `webgpu`, `cuda` or "
        "`openvino`, as `name[:variant]`.",
    )
    provider_options: dict[str, str] = Field(
        default={},
        description="Options for the target's execution provider, of those that it allows.",
    )
    place: dict[Annotated[str, Field(min_length=1)], str] = Field(
        default={},
        description="The device for nodes, by name, operator or composite; `*` is any text.",
    )
    fallback: bool = Field(
        default=True,
        description="Let nodes back off to the CPU. If false, that is an error.",
    )
    segments: int | None = Field(
        default=None,
        ge=1,
        le=1024,
        description="Also cut the model into this many standalone stages of like cost.",
    )
    memory_budget: ByteSize | None = Field(
        default=None,
        gt=0,
        lt=2**53,
        description="The most memory for activations: bytes, or text such as `512MiB`.",
    )
    emit: Literal["bundle", "graph"] = Field(
        default="bundle",
        description="`bundle` for the portable graph and the session; `graph` for the first alone. "
        "Python and the command line take it from the output's path.",
    )
    verify: bool = Field(
        default=True,
        description="Run the result against the original before handing it out.",
    )
    require_verified: bool = Field(
        default=False,
        description="Fail if the verdict is `unverified`.",
    )
    measure: bool = Field(
        default=True,
        description="Time a verified session briefly against the original, for the report.",
    )
    input_shapes: dict[str, tuple[Annotated[int, Field(ge=-1, lt=2**31)], ...]] = Field(
        default={},
        description="Fix the sizes of inputs, by name, and fold what follows; -1 leaves an axis "
        "as it is. Other inputs stay as they are, even if they share an axis name. "
        "An empty name means the only input.",
    )
    test_shapes: dict[str, tuple[Annotated[int, Field(ge=0, lt=2**31)], ...]] = Field(
        default={},
        description="Sizes of inputs, by name, to verify at. The model keeps its own.",
    )
    threads: int | None = Field(
        default=None,
        ge=1,
        le=1024,
        description="How many threads the session will have. By default, one for each core.",
    )
    tune: bool = Field(
        default=False,
        description="Race alternative sessions on the samples, and keep the fastest.",
    )
    tune_seconds: float = Field(
        default=120,
        gt=0,
        le=86400,
        description="The time budget of tuning, and again of the search for lower precision.",
    )
    precision: Literal["int8", "fp16"] | None = Field(
        default=None,
        description="Lower the session's precision, within `max_error`. fp16 is for GPUs.",
    )
    max_error: float | None = Field(
        default=None,
        gt=0,
        lt=1,
        description="The relative L2 error that lower precision may cause in any output.",
    )
    patterns: tuple[Pattern, ...] = Field(
        default=(),
        description="Subgraphs to outline into composite functions, in order of priority.",
    )
    fuse_groups: bool = Field(
        default=False,
        description="Make a local function of each fusion group in the portable graph.",
    )
    max_group_size: int = Field(
        default=MAX_GROUP_SIZE,
        ge=1,
        le=4096,
        description="The most operators in a fusion group.",
    )
    opset: int | None = Field(
        default=None,
        ge=7,
        description="Upgrade to this opset first, with onnx's converter. That raises the IR "
        "version as needed, inlines local functions, and admits models older than opset 7.",
    )
    skip: tuple[str, ...] = Field(
        default=(),
        description="Names of rules that must not fire.",
    )
    keep: tuple[str, ...] = Field(
        default=(),
        description="Names of tensors that stay observable, as further outputs in this order.",
    )
    dump_ir: bool = Field(
        default=False,
        description="Also return the graph as text, as loaded and after each stage: "
        "in `ir/` of a bundle, or `OUT.ir/`. Large tensors show no data.",
    )

    @field_validator("patterns", mode="before")
    @classmethod
    def _checked(cls, patterns: object) -> tuple[Pattern, ...]:
        return check.parse(patterns)

    @field_validator("provider_options", mode="before")
    @classmethod
    def _as_text(cls, values: object) -> object:
        """Providers take text alone. gRPC sends every number as a float."""
        if not isinstance(values, Mapping):
            return values
        return {
            name: str(int(value)) if isinstance(value, int | float) and value % 1 == 0 else value
            for name, value in values.items()
        }

    @field_validator("memory_budget", mode="before")
    @classmethod
    def _not_a_switch(cls, size: object) -> object:
        if isinstance(size, bool):
            raise ValueError("give a size, such as 512MiB")
        return size

    @field_validator("skip")
    @classmethod
    def _as_set(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(sorted(set(names)))

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        for name in ("require_verified", "test_shapes", "tune", "precision"):
            if getattr(self, name) and not self.verify:
                raise ValueError(f"{name} needs verification, which is switched off")
        for name in _FOR_SESSIONS:
            is_given = getattr(self, name) != type(self).model_fields[name].default
            if is_given and self.emit == "graph":
                raise ValueError(f"{name} is for a session, but only the graph is asked for")
        has_budget = self.tune_seconds != type(self).model_fields["tune_seconds"].default
        if has_budget and not self.tune and not self.precision:
            raise ValueError("tune_seconds needs tune or precision")
        if self.max_group_size != MAX_GROUP_SIZE and not self.fuse_groups:
            raise ValueError("max_group_size needs fuse_groups")
        if self.precision and self.max_error is None:
            raise ValueError("precision needs max_error, the relative error to allow, such as 0.05")
        if self.max_error is not None and not self.precision:
            raise ValueError("max_error needs precision")
        return self

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate a caller's options, raising `invalid_options` with every fault named."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            faults = "; ".join(cls._explain(fault) for fault in error.errors())
            raise GraphkilnError(Code.INVALID_OPTIONS, faults) from None

    @classmethod
    def _explain(cls, fault: Mapping[str, Any]) -> str:
        place = ".".join(str(part) for part in fault["loc"])
        if fault["type"] == "extra_forbidden":
            hint = suggest(
                place, cls.model_fields, f"the options are {', '.join(cls.model_fields)}"
            )
            return f"unknown option {place!r}: {hint}"
        reason: str = fault["msg"].removeprefix("Value error, ")
        if place == "patterns":  # The reason begins with the exact place.
            return reason
        return f"option {place!r}: {reason}" if place else f"options: {reason}"

    def for_graph(self) -> Self:
        """These options without those that the portable graph and its report do not depend on."""
        # Fusion groups count their bytes at the test shapes.
        unused = (
            *_FOR_SESSIONS,
            *_FOR_OTHER_STAGES,
            *(() if self.fuse_groups else ["test_shapes"]),
        )
        return self.model_copy(update={n: type(self).model_fields[n].default for n in unused})

    def canonical(self) -> str:
        """Spell the options so that equal requests give equal text. Defaults are left out."""
        values = self.model_dump(mode="json", exclude_defaults=True)
        return json.dumps(values, sort_keys=True, separators=(",", ":"))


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
