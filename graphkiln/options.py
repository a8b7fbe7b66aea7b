"""The options of a compile, the same for Python, the command line, REST and gRPC."""

import difflib
import json
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from graphkiln.errors import Code, GraphkilnError


class Options(BaseModel):
    """How to compile a model. Options hold no paths, and unknown ones are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    target: str = Field(
        default="cpu",
        description="The device to build the session for, as `name[:variant]`.",
    )
    emit: Literal["bundle", "graph"] = Field(
        default="bundle",
        description="`bundle` for the portable graph and the session; `graph` for the first alone.",
    )
    verify: bool = Field(
        default=True,
        description="Run the result against the original before handing it out.",
    )
    skip: tuple[str, ...] = Field(
        default=(),
        description="Names of rules that must not fire.",
    )

    @field_validator("skip")
    @classmethod
    def _as_set(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(sorted(set(names)))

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
            close = difflib.get_close_matches(place, list(cls.model_fields), n=1)
            known = ", ".join(cls.model_fields)
            hint = f"did you mean {close[0]!r}?" if close else f"the options are {known}"
            return f"unknown option {place!r}: {hint}"
        reason = fault["msg"].removeprefix("Value error, ")
        return f"option {place!r}: {reason}" if place else f"options: {reason}"

    def canonical(self) -> str:
        """Spell the options so that equal requests give equal text. Defaults are left out."""
        values = self.model_dump(mode="json", exclude_defaults=True)
        return json.dumps(values, sort_keys=True, separators=(",", ":"))
