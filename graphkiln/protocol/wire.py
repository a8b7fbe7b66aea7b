"""What travels between client and service. These are the REST bodies; the proto mirrors them."""

import enum
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Annotated, Any, Self

from pydantic import BaseModel, ByteSize, ConfigDict, Field, ValidationError, model_validator

from graphkiln.errors import GraphkilnError, invalid_request
from graphkiln.protocol import digests
from graphkiln.report import Summary

MAX_FILES = 10_000
MAX_SAMPLES = 1_000
MAX_LABEL = 255
MAX_REQUEST_BYTES = 4 << 20

Digest = Annotated[str, Field(pattern=digests.PATTERN)]


class State(enum.StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def finished(self) -> bool:
        return self not in (State.QUEUED, State.RUNNING)


class Cache(enum.StrEnum):
    """`joined` shares the compile of an identical request that was in flight."""

    MISS = "miss"
    HIT = "hit"
    JOINED = "joined"


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @classmethod
    def parse(cls, values: object) -> Self:
        """Validate a caller's request, raising `invalid_request` with the faults named."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise malformed(error.errors(), cls.model_fields) from None


class CompileRequest(_Request):
    """A compile of files that are already uploaded."""

    model: Digest = Field(description="The digest of the model.")
    files: dict[str, Digest] = Field(
        default={},
        max_length=MAX_FILES,
        description="The model's external data: path relative to the model, to digest.",
    )
    model_path: str = Field(
        default="",
        description="To send a folder: the model's own path in it. `files` are then the folder's "
        "other files, by their paths in it.",
    )
    samples: list[Digest] = Field(
        default=[],
        max_length=MAX_SAMPLES,
        description="The digests of .npz files, each one set of inputs to verify on.",
    )
    options: dict[str, Any] = Field(default={}, description="How to compile the model.")
    no_cache: bool = Field(default=False, description="Compile anew, and replace a cached result.")
    label: str = Field(
        default="", max_length=MAX_LABEL, description="For lists; not for the cache."
    )

    @property
    def contents(self) -> dict[str, str]:
        """`files` for a cache key. The empty path, which no file has, stands for the model's."""
        return self.files | ({"": self.model_path} if self.model_path else {})

    @property
    def other_graphs(self) -> list[str]:
        """The digests of the graphs among a folder's `files`."""
        return [digest for path, digest in self.files.items() if path.lower().endswith(".onnx")]

    def blobs(self) -> list[str]:
        """The digests of all that the compile reads, each once."""
        return list(dict.fromkeys([self.model, *self.files.values(), *self.samples]))


class Failure(BaseModel):
    """Why a compile failed."""

    code: str = Field(description="A stable name for the cause.")
    message: str


class Compilation(BaseModel):
    """One request to compile a model, and what came of it."""

    id: str
    state: State
    cache: Cache
    stage: str | None = Field(default=None, description="What a running compile is doing.")
    files: dict[str, Digest] = Field(default={}, description="The result: path to digest.")
    summary: Summary | None = None
    error: Failure | None = None
    created_at: datetime
    model: Digest | None = Field(default=None, description="The digest of the original.")
    label: str = ""
    bytes: int | None = Field(default=None, description="The size of the result's files.")


class CompilationPage(BaseModel):
    """Compilations, newest first."""

    compilations: list[Compilation]
    next_page_token: str | None = Field(default=None, description="Null on the last page.")


class BindRequest(_Request):
    """What a name is to mean."""

    compilation: str = Field(description="The id of one that has succeeded with a bundle.")
    only_if_free: bool = Field(default=False, description="Refuse a name that is bound: `in_use`.")


class NamedModel(BaseModel):
    """A result that is hosted under a name, and is not evicted."""

    name: str
    compilation: str = Field(description="The id that was bound. The name outlives its record.")
    model: Digest | None = Field(default=None, description="The digest of the original.")
    files: dict[str, Digest]
    summary: Summary
    bound_at: datetime
    label: str = Field(default="", description="That of the compilation.")


class NamedModelList(BaseModel):
    """A tenant's names, in order."""

    models: list[NamedModel]


class Blob(BaseModel):
    """A stored file."""

    digest: Digest
    size: int


class Upload(BaseModel):
    """An upload in parts."""

    parts: dict[int, int] = Field(description="The size of each part that has arrived, by number.")


class CacheUsage(BaseModel):
    """What a tenant has stored, and the service's limits."""

    results: int
    models: int
    blobs: int
    bytes: int
    max_bytes: int = Field(description="For all tenants together.")
    max_age: float = Field(description="Seconds since an entry was last used.")


class PruneRequest(_Request):
    """What to remove. Limits that are left out are the service's."""

    max_bytes: ByteSize | None = Field(default=None, ge=0, lt=2**63, description="0 clears all.")
    max_age: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    model: Digest | None = Field(default=None, description="In place of limits: purge this model.")

    @model_validator(mode="after")
    def _one_or_the_other(self) -> Self:
        if self.model is not None and (self.max_bytes, self.max_age) != (None, None):
            raise ValueError("give a model or limits, not both")
        return self


class Pruned(BaseModel):
    """What was removed."""

    results: int = 0
    blobs: int = 0
    bytes: int = 0


class Target(BaseModel):
    """A device that running workers compile for."""

    name: str
    compiler_version: str
    fingerprint: dict[str, str] = Field(
        description="What a host must match to use the session, and any `features` of the CPU."
    )
    workers: int


class TargetList(BaseModel):
    """The targets on offer. A bare name such as `cpu` means the first that has that name."""

    targets: list[Target]


class OptionRefusal(BaseModel):
    """One reason why a compile would not take some options."""

    option: str | None = Field(description="Null if it is about none that exists.")
    reason: str


class OptionCheck(BaseModel):
    """What is wrong with some options, whatever the model."""

    refusals: list[OptionRefusal]


class Problem(BaseModel):
    """An error, as an RFC 9457 problem document."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
    code: str = Field(description="A stable name for the cause.")


def malformed(faults: Iterable[Mapping[str, Any]], fields: Iterable[str] = ()) -> GraphkilnError:
    """Turn pydantic's account of a malformed request into our error."""

    def explain(fault: Mapping[str, Any]) -> str:
        place = ".".join(str(part) for part in fault["loc"])[:200]
        reason = {
            "extra_forbidden": f"no such field; the fields are {list(fields)}",
            "model_type": "the body must be a JSON object",
            "string_pattern_mismatch": digests.EXPECTED,
        }.get(fault["type"], fault["msg"])
        return f"{place!r}: {reason}" if place else reason

    return invalid_request("; ".join(map(explain, list(faults)[:5])))
