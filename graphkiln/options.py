"""The options of a compile, the same for Python, the command line, REST, gRPC and the page.

To add one, declare a field of `Options` with `_option`, and run `make docs`. Its flag, its
control on the page, its place in the cache keys and its keyword's type follow from that.
"""

import enum
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Self, TypedDict, TypeVar, Union, get_args, get_origin

from pydantic import (
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo

from graphkiln.errors import invalid_options, suggest
from graphkiln.pattern_format import check, spellings
from graphkiln.pattern_format.data import Pattern

MAX_GROUP_SIZE = 256

_UNITS = {"max_error": "%", "min_speed_up": "x", "tune_seconds": "s"}

File = str | os.PathLike[str]

OnProgress = Callable[[str, int, int | None], None]
"""Gets the step's name and, for an upload or a download, the bytes done and the total."""

Kind = Literal["switch", "integer", "number", "text", "list", "files", "pairs", "shapes"]
T = TypeVar("T")


class Affects(enum.Enum):
    """The first of a compile's results that an option can change."""

    GRAPH = enum.auto()
    SESSION = enum.auto()
    NEITHER = enum.auto()


@dataclass(frozen=True)
class Flag:
    """An option on the command line. What is left out follows from its name and description."""

    help: str = ""
    metavar: str | None = None
    names: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Control:
    """An option on the page. `hint` shows while it is empty."""

    label: str = ""
    hint: str = ""
    is_prominent: bool = False


def _option(
    affects: Affects, default: Any, description: str, *spellings: Flag | Control, **bounds: Any
) -> Any:
    field = Field(default=default, description=description, **bounds)
    field.metadata += [affects, *spellings]
    return field


class Options(BaseModel):
    """How to compile a model. Options hold no paths, and unknown ones are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    target: str = _option(
        Affects.SESSION,
        "cpu",
        "The device for the session: `cpu`, `cpu:avx2` for any x86 server, `cpu:generic` for any "
        "CPU, `webgpu`, `cuda` or `openvino`, as `name[:variant]`.",
        Flag("cpu (the default), cpu:avx2, cpu:generic, webgpu, cuda or openvino."),
        Control(is_prominent=True),
    )
    provider_options: dict[str, str] = _option(
        Affects.SESSION,
        {},
        "Options for the target's execution provider, of those that it allows.",
        Flag("Set an option of the target's provider.", "NAME=VALUE", ("--provider-option",)),
    )
    place: dict[Annotated[str, Field(min_length=1)], str] = _option(
        Affects.SESSION,
        {},
        "The device for nodes, by name, operator or composite; `*` is any text.",
        Flag("Pin nodes by name, operator or composite.", "SELECTOR=DEVICE"),
        Control("Nodes to pin", "Conv=cpu, Add=cpu"),
    )
    fallback: bool = _option(
        Affects.SESSION,
        True,
        "Let nodes back off to the CPU. If false, that is an error.",
        Flag("Let nodes back off to the CPU, or make that an error."),
        Control("Let nodes back off to the CPU"),
    )
    native: bool = _option(
        Affects.SESSION,
        True,
        "Run matmuls, attention, norms and fused loops in graphkiln's own kernels. "
        "If false, ONNX Runtime's kernels alone run.",
    )
    segments: int | None = _option(
        Affects.SESSION,
        None,
        "Also cut the model into this many standalone stages of like cost.",
        Flag("Also cut the model into this many standalone stages."),
        Control("Standalone stages", "none"),
        ge=1,
        le=1024,
    )
    memory_budget: ByteSize | None = _option(
        Affects.SESSION,
        None,
        "The most memory for activations: bytes, or text such as `512MiB`.",
        Flag("Keep activations within this much, as in 512MiB.", "SIZE"),
        Control(hint="512MiB"),
        gt=0,
        lt=2**53,
    )
    emit: Literal["bundle", "graph"] = _option(
        Affects.NEITHER,
        "bundle",
        "`bundle` for the portable graph and the session; `graph` for the first alone. "
        "Python and the command line take it from the output's path.",
        Flag(names=()),
    )
    verify: bool = _option(
        Affects.NEITHER,
        True,
        "Run the result against the original before handing it out.",
        Flag("Run the result against the original."),
    )
    require_verified: bool = _option(
        Affects.NEITHER,
        False,
        "Fail if the verdict is `unverified`.",
        Flag("Fail if the verdict is unverified."),
    )
    measure: bool = _option(
        Affects.NEITHER,
        True,
        "Race the session briefly against ONNX Runtime's default, and replace it if it is slower. "
        "That needs verification.",
        Flag("Race the session against ONNX Runtime's default, and replace it if it is slower."),
    )
    min_speed_up: float | None = _option(
        Affects.SESSION,
        None,
        "Fail unless the session is this many times as fast as ONNX Runtime's default.",
        Flag("Fail unless the session is this many times as fast as ONNX Runtime's default.", "X"),
        Control("Least speed-up to accept", "none"),
        gt=0,
        lt=10**6,
    )
    input_shapes: dict[str, tuple[Annotated[int, Field(ge=-1, lt=2**31)], ...]] = _option(
        Affects.GRAPH,
        {},
        "Fix the sizes of inputs, by name, and fold what follows; -1 leaves an axis "
        "as it is. Other inputs stay as they are, even if they share an axis name. "
        "An empty name means the only input.",
        Flag(
            "Fix an input's sizes, as in x:1,3,224,224; -1 leaves an axis as it is.",
            "NAME:SIZES",
            ("--input-shape", "--overwrite-input-shape"),
        ),
        Control("Fix input shapes", "x:1,3,224,224", is_prominent=True),
    )
    test_shapes: dict[str, tuple[Annotated[int, Field(ge=0, lt=2**31)], ...]] = _option(
        Affects.NEITHER,
        {},
        "Sizes of inputs, by name, to verify at. The model keeps its own.",
        Flag(
            "Verify at these sizes, without fixing them.",
            "NAME:SIZES",
            ("--test-shape", "--test-input-shape"),
        ),
        Control("Verify at these shapes", "x:1,3,224,224"),
    )
    threads: int | None = _option(
        Affects.SESSION,
        None,
        "How many threads the session will have. By default, one for each core.",
        Flag("Build the session for this many threads."),
        Control(hint="one for each core", is_prominent=True),
        ge=1,
        le=1024,
    )
    tune: bool = _option(
        Affects.SESSION,
        False,
        "Race alternative sessions on the samples, and keep the fastest.",
        Flag("Race alternative sessions, and keep the fastest."),
        Control("Tune: race alternative sessions, and keep the fastest", is_prominent=True),
    )
    tune_seconds: float = _option(
        Affects.SESSION,
        120,
        "The time budget of tuning, and again of the search for lower precision.",
        Flag("The time budget of --tune and of --max-error."),
        Control("Seconds to tune for"),
        gt=0,
        le=86400,
    )
    max_error: float | None = _option(
        Affects.SESSION,
        None,
        "The error to allow in any output, for a faster session in lower precision. "
        "Without it, precision never drops.",
        Flag("Allow this much error in any output, for a faster session in lower precision."),
        Control("Error to allow, such as 0.02 or 2%", "none: full precision", is_prominent=True),
        gt=0,
        lt=1,
    )
    error_metric: tuple[str, ...] = _option(
        Affects.SESSION,
        (),
        "How `max_error` is measured: `l2`, `cosine`, `top1`, `kl` or `rank`, for every output "
        "that it fits, or as `OUTPUT:METRIC` for one. Other outputs have `l2`.",
        Flag(
            "Measure --max-error by l2 (the default), cosine, top1, kl or rank.", "[OUTPUT:]METRIC"
        ),
        Control("Error metrics", "l2, or as: cosine, logits:kl"),
    )
    precision: Literal["int16", "bf16", "int8", "int4", "fp16"] | None = _option(
        Affects.SESSION,
        None,
        "Spend `max_error` on the schemes of this number format alone. fp16 is for GPUs.",
        Flag("Spend --max-error on this alone: int16, bf16, int8, int4 or fp16.", "FORMAT"),
        Control("Number format for that error", "Any"),
    )
    patterns: tuple[Pattern, ...] = _option(
        Affects.GRAPH,
        (),
        "Subgraphs to outline into composite functions, in order of priority.",
        Flag("Outline the matches of these patterns, in JSON or YAML, as composites.", "FILE"),
    )
    fuse_groups: bool = _option(
        Affects.GRAPH,
        False,
        "Make a local function of each fusion group in the portable graph.",
        Flag("Make a local function of each fusion group."),
    )
    max_group_size: int = _option(
        Affects.GRAPH, MAX_GROUP_SIZE, "The most operators in a fusion group.", ge=1, le=4096
    )
    opset: int | None = _option(
        Affects.GRAPH,
        None,
        "Upgrade to this opset first, with onnx's converter. That raises the IR "
        "version as needed, inlines local functions, and admits all operators older than opset 7.",
        Flag("Upgrade the model to this opset."),
        Control(hint="as the model has it"),
        ge=7,
    )
    skip: tuple[str, ...] = _option(
        Affects.GRAPH,
        (),
        "Names of rules that must not fire.",
        Flag("Leave out a rule of `graphkiln rules`.", "RULE"),
        Control("Rules to leave out"),
    )
    keep: tuple[str, ...] = _option(
        Affects.GRAPH,
        (),
        "Names of tensors that stay observable, as further outputs in this order.",
        Flag("Make a tensor a further output.", "TENSOR"),
        Control("Further outputs"),
    )
    dump_ir: bool = _option(
        Affects.GRAPH,
        False,
        "Also return the graph as text, as loaded and after each pass, and the native kernels as "
        "loop IR and C: in `ir/` of a bundle, or `OUT.ir/`. Large tensors show no data.",
        Flag("Also write the graph as text after each pass, and native kernels as loop IR and C."),
    )

    @model_validator(mode="before")
    @classmethod
    def _by_own_names(cls, values: object) -> object:
        return cls.respelled(values) if isinstance(values, Mapping) else values

    @field_validator("keep", "skip", mode="before")
    @classmethod
    def _as_names(cls, names: object, info: ValidationInfo) -> object:
        if isinstance(names, str) and info.field_name == "skip":  # A tensor's may hold commas.
            return names.replace(",", " ").split()
        return spellings.as_names(names)

    @field_validator("target", "emit", "precision", mode="before")
    @classmethod
    def _as_word(cls, word: object) -> object:
        return spellings.as_word(word)

    @field_validator("error_metric", mode="before")
    @classmethod
    def _as_metrics(cls, entries: object) -> object:
        return spellings.as_metrics(entries)

    @field_validator("input_shapes", "test_shapes", mode="before")
    @classmethod
    def _as_shapes(cls, shapes: object) -> object:
        return spellings.as_shapes(shapes)

    @field_validator(*_UNITS, mode="before")
    @classmethod
    def _without_unit(cls, number: object, info: ValidationInfo) -> object:
        return spellings.as_number(number, _UNITS[info.field_name or ""])

    @field_validator("place", mode="before")
    @classmethod
    def _as_devices(cls, values: object) -> object:
        if not isinstance(values := spellings.as_pairs(values, "SELECTOR=DEVICE"), Mapping):
            return values
        return {selector: spellings.as_word(device) for selector, device in values.items()}

    @field_validator("patterns", mode="before")
    @classmethod
    def _checked(cls, patterns: object) -> tuple[Pattern, ...]:
        return check.parse(patterns)

    @field_validator("provider_options", mode="before")
    @classmethod
    def _as_text(cls, values: object) -> object:
        """Providers take text alone. gRPC sends every number as a float."""
        if not isinstance(values := spellings.as_pairs(values), Mapping):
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
        for name in ("require_verified", "test_shapes", "tune", "max_error", "min_speed_up"):
            if getattr(self, name) and not self.verify:
                raise ValueError(f"{name} needs verification, which is switched off")
        for name, option in DECLARED.items():
            # With a service, the target also chooses the worker that makes the graph.
            is_given = name != "target" and getattr(self, name) != option.default
            if is_given and option.affects is Affects.SESSION and self.emit == "graph":
                raise ValueError(f"{name} is for a session, but only the graph is asked for")
        if self.min_speed_up and not self.measure:
            raise ValueError("min_speed_up needs measure, which is switched off")
        has_budget = self.tune_seconds != DECLARED["tune_seconds"].default
        if has_budget and not self.tune and not self.max_error:
            raise ValueError("tune_seconds needs tune or max_error")
        if self.max_group_size != MAX_GROUP_SIZE and not self.fuse_groups:
            raise ValueError("max_group_size needs fuse_groups")
        for name in ("precision", "error_metric"):
            if getattr(self, name) and self.max_error is None:
                raise ValueError(f"{name} needs max_error, the error to allow, such as 0.05")
        return self

    @classmethod
    def respelled(cls, values: Mapping[Any, Any]) -> dict[Any, Any]:
        """Put options that are spelled as flags, or in capitals, under their own names.

        One without a value is left out. Raises `ValueError` for one that is given twice.
        """
        spelled: dict[Any, Any] = {}
        for key, value in values.items():
            name, given = _NAMES.get(_letters(str(key)), key), value
            switch = _NAMES.get(_letters(str(key)).removeprefix("no"), "")
            if name not in DECLARED and switch and DECLARED[switch].default is True:
                name, given = switch, spellings.opposite(value)
            elif _letters(str(key)) == "overwriteinputshape":
                given = spellings.with_zeros_left_alone(spellings.as_shapes(value))
            if name in spelled:
                raise ValueError(f"{name!r} is given twice")
            spelled[name] = given
        return {n: v for n, v in spelled.items() if v is not None or n not in DECLARED}

    @classmethod
    def faults(cls, values: Mapping[str, Any]) -> list[str]:
        """What is wrong with each of these options, whatever others are given with them."""
        try:
            cls.model_validate(values)
        except ValidationError as error:
            return [cls._explain(fault) for fault in error.errors() if fault["loc"]]
        return []

    @classmethod
    def refusals(cls, values: Mapping[str, Any]) -> list[tuple[str | None, str]]:
        """Why `parse` would refuse these options: each reason, after the option it is about."""
        try:
            cls.model_validate(values)
        except ValidationError as error:
            return [cls._refusal(fault) for fault in error.errors()]
        return []

    @classmethod
    def _refusal(cls, fault: Mapping[str, Any]) -> tuple[str | None, str]:
        reason = cls._explain(fault).removeprefix("options: ")
        # The refusal of a combination begins with the option that needs another.
        name = fault["loc"][0] if fault["loc"] else reason.partition(" ")[0]
        return name if name in DECLARED else None, reason.removeprefix(f"option {name!r}: ")

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate a caller's options, raising `invalid_options` with every fault named."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            faults = "; ".join(cls._explain(fault) for fault in error.errors())
            raise invalid_options(faults) from None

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
        unused = {n: o.default for n, o in DECLARED.items() if o.affects is not Affects.GRAPH}
        if self.fuse_groups:  # Fusion groups count their bytes at the test shapes.
            del unused["test_shapes"]
        return self.model_copy(update=unused)

    def for_summary(self) -> dict[str, Any]:
        """Those that are not the default. A report has the target and the patterns elsewhere."""
        return self.model_dump(mode="json", exclude_defaults=True, exclude={"target", "patterns"})

    def canonical(self) -> str:
        """Spell the options so that equal requests give equal text. Defaults are left out."""
        values = self.model_dump(mode="json", exclude_defaults=True)
        return json.dumps(values, sort_keys=True, separators=(",", ":"))


@dataclass(frozen=True)
class Option:
    """A field of `Options`, as the command line and the page need it."""

    name: str
    default: Any
    affects: Affects
    kind: Kind
    choices: tuple[str, ...]
    flags: tuple[str, ...]
    help: str
    metavar: str | None
    control: Control

    @classmethod
    def of(cls, name: str, field: FieldInfo) -> Self:
        def given(marker: type[T]) -> T | None:
            return next((each for each in field.metadata if isinstance(each, marker)), None)

        if (affects := given(Affects)) is None:
            raise TypeError(f"declare the option {name!r} with _option, and what it affects")
        flag, held = given(Flag) or Flag(), field.annotation
        if get_origin(held) in (Union, UnionType):
            (held,) = set(get_args(held)) - {NoneType}
        choices = get_args(held) if get_origin(held) is Literal else ()
        return cls(
            name=name,
            default=field.default,
            affects=affects,
            kind=_kind(held),
            choices=choices,
            flags=("--" + name.replace("_", "-"),) if flag.names is None else flag.names,
            help=flag.help or field.description or "",
            metavar=flag.metavar or "|".join(choices) or None,
            control=given(Control) or Control(),
        )


def _kind(held: Any) -> Kind:
    if get_origin(held) is dict:
        return "pairs" if get_args(held)[1] is str else "shapes"
    if get_origin(held) is tuple:
        return "list" if get_args(held)[0] is str else "files"
    scalars: dict[Any, Kind] = {bool: "switch", int: "integer", float: "number"}
    return scalars.get(held, "text")


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


DECLARED = {name: Option.of(name, field) for name, field in Options.model_fields.items()}
_NAMES = {_letters(each): name for name, o in DECLARED.items() for each in (name, *o.flags)}


# Type checkers run no code, so `make docs` writes the rest of this file from `Options`.
class OptionValues(TypedDict, total=False):
    """The fields of `Options` as keywords."""

    target: str
    provider_options: Mapping[str, str | int]
    place: Mapping[str, str]
    fallback: bool
    native: bool
    segments: int | None
    memory_budget: int | str | None
    emit: Literal["bundle", "graph"]
    verify: bool
    require_verified: bool
    measure: bool
    min_speed_up: float | None
    input_shapes: Mapping[str, Sequence[int]]
    test_shapes: Mapping[str, Sequence[int]]
    threads: int | None
    tune: bool
    tune_seconds: float
    max_error: float | None
    error_metric: Sequence[str]
    precision: Literal["int16", "bf16", "int8", "int4", "fp16"] | None
    patterns: Any
    fuse_groups: bool
    max_group_size: int
    opset: int | None
    skip: Sequence[str]
    keep: Sequence[str]
    dump_ir: bool
