"""Patterns as data: the form in which they are written, sent and kept in a cache key."""

from typing import Annotated

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    StrictBool,
    StrictFloat,
    StrictInt,
    StrictStr,
)

MAX_PATTERNS = 64
MAX_NODES = 64
MAX_OPERANDS = 256
MAX_LIST = 64

ANONYMOUS = "_"
NAME = r"[A-Za-z_][A-Za-z0-9_]{0,63}"


def _plain(number: float) -> float:
    """gRPC carries every number as a float, and a pattern must not depend on its transport."""
    if isinstance(number, int) and abs(number) > 2**64:
        raise ValueError("it is too large")
    if number == 2**63:  # The greatest int64, the usual end of a Slice, rounds to this.
        return 2**63 - 1
    is_whole = isinstance(number, float) and number.is_integer() and abs(number) <= 2**64
    return int(number) if is_whole else number


Number = Annotated[StrictInt | StrictFloat, AfterValidator(_plain)]
Text = Annotated[StrictStr, Field(max_length=256)]
Name = Annotated[StrictStr, Field(pattern=f"^{NAME}$")]
Texts = Annotated[tuple[Text, ...], Field(min_length=1, max_length=MAX_LIST)]
AttributeValue = Number | Text | Annotated[tuple[Number | Text, ...], Field(max_length=MAX_LIST)]


class _Data(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class PatternNode(_Data):
    """An operator (`op`), a constant (`constant`), alternatives (`one_of`), or else a wildcard."""

    op: Text | Texts | None = Field(default=None, description="An operator, or any of several.")
    domain: Text = Field(default="", description="The operator's domain, if not the standard one.")
    inputs: tuple[Text | Number | None, ...] = Field(
        default=(),
        max_length=MAX_LIST,
        description="Each is a name, `NAME:N` for an operator's further output, `_` for anything, "
        "a number for that scalar, or null for one that is left out. Later ones are free.",
    )
    attributes: dict[Text, AttributeValue] = Field(
        default={}, max_length=MAX_LIST, description="Values that the operator must have."
    )
    commutative: StrictBool | None = Field(
        default=None, description="Whether two inputs may be swapped. By default, as the operator."
    )
    constant: StrictBool = Field(default=False, description="It is a constant.")
    value: Number | Annotated[tuple[Number, ...], Field(max_length=MAX_LIST)] | None = Field(
        default=None, description="It is a constant with these elements, or all of them this one."
    )
    one_of: Texts | None = Field(default=None, description="Names; the first that fits matches.")
    optional: StrictBool = Field(
        default=False,
        description="An operator's first input may stand in for it. Others may be left out.",
    )
    dtype: Text | Texts | None = Field(default=None, description="Its element type, or several.")
    shape: Annotated[tuple[Number | Text | None, ...], Field(max_length=MAX_LIST)] | None = Field(
        default=None,
        description="For each axis a size, null for any, or a name for the same size throughout.",
    )

    @property
    def operators(self) -> tuple[str, ...]:
        """`op`, as a list."""
        return (self.op,) if isinstance(self.op, str) else self.op or ()

    @property
    def dtypes(self) -> tuple[str, ...]:
        """`dtype`, as a list."""
        return (self.dtype,) if isinstance(self.dtype, str) else self.dtype or ()

    @property
    def reads(self) -> list[str]:
        """The names that it refers to."""
        texts = (each for each in (*self.inputs, *(self.one_of or ())) if isinstance(each, str))
        return [text.partition(":")[0] for text in texts]


class Pattern(_Data):
    """A subgraph with one result: that of the only node that no other reads."""

    name: StrictStr = Field(min_length=1, max_length=128, description="Tags each match.")
    nodes: dict[Name, PatternNode] = Field(
        min_length=1,
        max_length=MAX_NODES,
        description="By name. A name that is used twice is the same tensor both times, and one "
        "that is not defined here is a wildcard.",
    )

    @property
    def roots(self) -> list[str]:
        """The nodes that no other reads."""
        read = {name for node in self.nodes.values() for name in node.reads}
        return sorted(name for name in self.nodes if name not in read)


class PatternFile(_Data):
    """graphkiln's patterns. Each takes what it matches, in this order."""

    schema_: str | None = Field(default=None, alias="$schema")
    patterns: tuple[Pattern, ...] = Field(max_length=MAX_PATTERNS)
