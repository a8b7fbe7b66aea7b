"""What a compile did. `Summary` is stable; the other parts are diagnostics and may change."""

from pydantic import BaseModel, Field

REPORT_VERSION = 1

VERIFIED = "verified"
APPROXIMATE = "approximate"
UNVERIFIED = "unverified"
DIFFERENT = "different"


class Summary(BaseModel):
    """The outcome of a compile in a few figures."""

    verdict: str = Field(description="`verified`, `approximate` (lower precision) or `unverified`.")
    reason: str | None = Field(default=None, description="Why the verdict is not `verified`.")
    target: str | None = Field(description="The resolved target; null for a graph alone.")
    nodes_before: int = Field(description="Nodes of the original, with subgraphs, less Constant.")
    nodes_after: int = Field(description="Nodes of the portable graph, counted the same way.")
    bytes_before: int = Field(description="Size of the original with its external data.")
    bytes_after: int = Field(description="Size of the portable graph with its external data.")
    seconds: float = Field(description="How long the compile took.")
    relative_error: float | None = Field(
        default=None, description="If `approximate`: the relative L2 error on held-out samples."
    )


class OutputCheck(BaseModel):
    """How far one output is from the original's, over all tests.

    An element passes if its error is at most `atol + rtol * abs(expected)`. `atol` is that of the
    test in which the largest error occurred. Errors are null where they are not finite.
    """

    name: str
    passed: bool
    max_abs_error: float | None
    max_rel_error: float | None = Field(description="Relative to the largest expected value.")
    atol: float
    rtol: float
    noise_floor: float = Field(
        description="How far the original moves when its weights are nudged."
    )


class Verification(BaseModel):
    """The result of comparing a model with the original. It is true only if `verified`."""

    verdict: str = Field(description="`verified`, `approximate`, `unverified` or `different`.")
    reason: str | None = None
    samples: int = Field(default=0, description="How many of the user's samples were run.")
    generated: int = Field(default=0, description="How many generated inputs were run.")
    outputs: list[OutputCheck] = []

    def __bool__(self) -> bool:
        return self.verdict == VERIFIED


class Blame(BaseModel):
    """A rule that gave a wrong result, and that the compile then went without."""

    rule: str
    owner: str = Field(description="`graphkiln` or `onnxruntime`.")
    tensor: str | None = Field(description="The first tensor that diverged.")
    reason: str


class RuleRecord(BaseModel):
    """What one rule did in one stage. The time includes its attempts that did not fire."""

    name: str
    fired: int
    seconds: float


class StageRecord(BaseModel):
    """One stage of the pipeline."""

    name: str
    seconds: float
    nodes: int | None = Field(default=None, description="Nodes left, if the stage rewrites.")
    rules: list[RuleRecord] = []


class SegmentRecord(BaseModel):
    """Nodes of the portable graph that run together on one device."""

    index: int
    device: str
    nodes: int
    depends_on: list[int]
    inputs: list[str]
    outputs: list[str]


class CallRecord(BaseModel):
    """Operators that have become one call of a local function."""

    function: str
    operators: list[str]
    output: str = Field(description="The first tensor that the call makes.")


class NearMiss(BaseModel):
    """The place where most of a pattern matched."""

    output: str | None = Field(description="The tensor that the match would have made.")
    operators: int = Field(description="How many of its operators were found.")
    reason: str


class PatternRecord(BaseModel):
    """What came of one of the user's patterns."""

    name: str
    matches: list[CallRecord] = []
    refused: int = Field(default=0, description="Further matches that could not become a call.")
    nearest_miss: NearMiss | None = Field(default=None, description="If there is no match.")


class GroupRecord(CallRecord):
    """A fusion group."""

    kind: str = Field(description="That of its least free operator.")
    hidden_bytes: int


class Fusion(BaseModel):
    """The fusion groups, and the tensors inside them, which a fused kernel need never store."""

    hidden_tensors: int = 0
    hidden_bytes: int = 0
    uncounted_tensors: int = Field(default=0, description="Hidden ones of unknown size.")
    input_shapes: dict[str, list[int]] = Field(description="The sizes that bytes are counted at.")
    groups: list[GroupRecord] = []


class Outlines(BaseModel):
    """What `fuse` made."""

    patterns: list[PatternRecord]
    fusion: Fusion


class Equality(BaseModel):
    """The result of `structural_equal`. It is true if the models are the same."""

    difference: str | None = Field(description="Where they first differ.")

    def __bool__(self) -> bool:
        return self.difference is None


class CandidateRecord(BaseModel):
    """One session that tuning tried."""

    name: str = Field(description="How it differs from the best one before it.")
    milliseconds: float | None = Field(default=None, description="For one run of all the inputs.")
    speed_up: float | None = Field(default=None, description="Over the best one before it.")
    rejected: str | None = Field(default=None, description="Why it was not allowed to race.")


class Tuning(BaseModel):
    """The races that chose the session."""

    winner: str = Field(description="The last candidate that won.")
    reused: bool = Field(default=False, description="The races were for earlier weights.")
    switched: list[str] = Field(default=[], description="The choices that won, in order.")
    candidates: list[CandidateRecord]
    untried: list[str] = Field(description="What the time budget left no room for.")
    time_by_operator: dict[str, float] = Field(description="Shares of the winner's time.")


class MixRecord(BaseModel):
    """One session in lower precision that was built."""

    layers: dict[str, int] = Field(description="How many layers have each scheme.")
    search_error: float | None = None
    held_out_error: float | None = None
    speed_up: float | None = Field(default=None, description="Over the best one before it.")
    rejected: str | None = None


class Precision(BaseModel):
    """The search for lower precision. Errors are relative L2, of the worst output and sample."""

    requested: str
    max_error: float
    search_samples: list[int] = Field(description="Their numbers, from 1.")
    held_out_samples: list[int]
    reason: str | None = Field(default=None, description="Why the precision was kept, if it was.")
    error: float | None = Field(default=None, description="On the held-out samples.")
    speed_up: float | None = Field(default=None, description="Over the full-precision session.")
    layers: dict[str, str] = Field(default={}, description="Each one's scheme, by its output.")
    mixes: list[MixRecord] = []


class Report(BaseModel):
    """The contents of `report.json`. Fields that this release does not know are ignored."""

    version: int = REPORT_VERSION
    summary: Summary
    verification: dict[str, Verification] = Field(default={}, description="`graph` and `session`.")
    blamed: list[Blame] = []
    warnings: list[str] = []
    stages: list[StageRecord] = []
    operators: dict[str, dict[str, int]] = Field(default={}, description="`before` and `after`.")
    segments: list[SegmentRecord] = []
    patterns: list[PatternRecord] = []
    fusion: Fusion | None = None
    tuning: Tuning | None = None
    precision: Precision | None = None
