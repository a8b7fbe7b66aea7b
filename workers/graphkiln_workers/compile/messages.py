"""What a worker and its forkserver say to each other, each as a line of JSON."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, JsonValue, TypeAdapter

from graphkiln.protocol.wire import Failure
from graphkiln.report import Tuning


class ModelLimits(BaseModel):
    """The most that a model may have."""

    nodes: int
    nesting: int
    tensor_bytes: int


class Workplace(BaseModel):
    """The folders that a child is confined to."""

    folder: Path
    cache_home: Path | None = None
    """Without one, nothing that it compiles is kept."""


class Submission(BaseModel):
    """What was sent for a compile, as files in the workplace."""

    model: Path
    options: dict[str, Any] = {}
    samples: list[Path] = []
    limits: ModelLimits | None = None


class ListOffers(BaseModel):
    """Describe the named targets, or with none named, all that this host has."""

    op: Literal["offers"] = "offers"
    workplace: Workplace
    targets: list[str]


class FindTuningKey(BaseModel):
    """Name what decides the outcome of tuning; or answer None if the files cannot be read."""

    op: Literal["tuning_key"] = "tuning_key"
    workplace: Workplace
    submission: Submission


class Compile(BaseModel):
    """Compile into `folder`, and answer with the summary."""

    op: Literal["compile"] = "compile"
    workplace: Workplace
    submission: Submission
    folder: Path
    earlier_tuning: Tuning | None = None
    cached_graph: Path | None = None
    """The folder of a portable graph to start from."""


Request = Annotated[ListOffers | FindTuningKey | Compile, Field(discriminator="op")]
REQUESTS = TypeAdapter[Request](Request)

KILL = b"\n"
"""Ends the running child. Between requests it means nothing."""

RELAYED = b">"
"""Starts each line that is a child's, so that none can end its own turn and answer for the next."""


class Began(BaseModel):
    kind: Literal["began"] = "began"
    phase: str


class Answered(BaseModel):
    kind: Literal["answered"] = "answered"
    value: JsonValue


class Failed(BaseModel):
    kind: Literal["failed"] = "failed"
    error: Failure


class LackedRoom(BaseModel):
    kind: Literal["lacked_room"] = "lacked_room"


class Exited(BaseModel):
    """The last reply to every request. By then no process that it started is left."""

    kind: Literal["exited"] = "exited"
    status: int


Reply = Annotated[Began | Answered | Failed | LackedRoom | Exited, Field(discriminator="kind")]
REPLIES = TypeAdapter[Reply](Reply)


def line_of(message: Request | Reply) -> bytes:
    """Pydantic's own JSON refuses a path or a message that is not Unicode."""
    return json.dumps(message.model_dump(), default=str).encode() + b"\n"
