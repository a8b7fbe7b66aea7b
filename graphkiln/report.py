"""What a compile did. `Summary` is stable; the other parts are diagnostics and may change."""

from typing import Any, Literal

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
        default=None, description="If `approximate`: the held-out error, by `error_metric`."
    )
    speed_up: float | None = Field(
        default=None, description="Over ONNX Runtime's default session of the original, on the CPU."
    )
    is_even: bool = Field(default=False, description="`speed_up` is within the noise of 1.")
    options: dict[str, Any] | None = Field(
        default=None, description="Those that are not the default, but for `target` and `patterns`."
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
        description="How far the original moves when its weights are perturbed."
    )


class OutputError(BaseModel):
    """One output's error by its metric, over all tests, where a budget was checked."""

    name: str
    metric: str
    error: float | None = Field(description="Null if it is not finite.")
    passed: bool


class Unreached(BaseModel):
    """Nodes of the original whose work no test has shown."""

    place: str = Field(description="The branch that they are in, or the output that hides them.")
    reason: str
    nodes: list[str] = Field(description="Their names; without one, their outputs'.")


class Verification(BaseModel):
    """The result of comparing a model with the original.

    It is true if `verified`, or if it is `approximate` within a `max_error` that was given.
    """

    verdict: str = Field(description="`verified`, `approximate`, `unverified` or `different`.")
    reason: str | None = None
    samples: int = Field(default=0, description="How many of the user's samples were run.")
    generated: int = Field(default=0, description="How many generated inputs were run.")
    outputs: list[OutputCheck] = []
    inner: list[OutputCheck] = Field(
        default=[], description="Inner tensors that were compared, where an output hides them."
    )
    unreached: list[Unreached] = []
    max_error: float | None = Field(default=None, description="The budget that `verify` was given.")
    errors: list[OutputError] = Field(default=[], description="With it, in place of `outputs`.")

    def __bool__(self) -> bool:
        return self.verdict == (VERIFIED if self.max_error is None else APPROXIMATE)


class Blame(BaseModel):
    """A rule that gave a wrong result, and that the compile then went without."""

    rule: str
    owner: str = Field(description="`graphkiln`, `onnxruntime`, or the device.")
    tensor: str | None = Field(description="The first tensor that diverged.")
    reason: str


class RuleRecord(BaseModel):
    """What one rule did in one pass. The time includes its attempts that did not fire."""

    name: str
    fired: int
    seconds: float


class PhaseRecord(BaseModel):
    """One phase of the compile."""

    name: str
    seconds: float
    nodes: int | None = Field(default=None, description="Nodes left, if the phase rewrites.")
    rules: list[RuleRecord] = []
    steps: dict[str, float] = Field(default={}, description="Seconds, for the session that won.")


class SegmentRecord(BaseModel):
    """Nodes of the session that run together on one device. Bytes are at the plan's shapes."""

    index: int
    device: str
    file: str | None = Field(default=None, description="Its graph in the bundle.")
    stage: int | None = Field(default=None, description="The stage file that it is made from.")
    nodes: int
    depends_on: list[int]
    inputs: list[str]
    outputs: list[str]
    input_bytes: int | None = None
    output_bytes: int | None = None
    moved_bytes: int | None = Field(default=None, description="Of inputs on another device.")
    weight_bytes: int = 0


class BackOff(BaseModel):
    """A node that runs on the CPU, though the target is another device."""

    node: str = Field(description="Its name in the portable graph; without one, its output's.")
    session_node: str = Field(description="Its name in the session, as ONNX Runtime records it.")
    operator: str
    output: str
    reason: str = Field(
        description="`no_kernel`, `element_type`, `provider_choice`, `pinned`, `island`, "
        "`composite`, `control_flow` or `wrong_result`."
    )
    detail: str


class StageFile(BaseModel):
    """A standalone part of the portable graph."""

    file: str
    nodes: int
    share: float = Field(description="Its part of the model's estimated time.")
    depends_on: list[int]
    inputs: list[str]
    outputs: list[str]
    input_bytes: int
    weight_bytes: int
    back_offs: list[BackOff] = Field(default=[], description="In its own session.")


class Placement(BaseModel):
    """Where the session runs its nodes, as ONNX Runtime records it."""

    nodes: dict[str, int] = Field(description="How many each device has, with those in subgraphs.")
    back_offs: list[BackOff]
    is_segmented: bool = Field(description="Whether it takes several sessions to honour that.")


class TensorRecord(BaseModel):
    """A tensor of the session graph on one device. It lives from step `first` to step `last`."""

    name: str
    origin: str = Field(description="The original's tensor that it is, or first leads to.")
    device: str
    dtype: str | None
    shape: list[int] | None
    bytes: int | None = Field(description="Null if it depends on data, or cannot be found out.")
    first: int
    last: int = Field(description="For an output, one beyond the last step.")
    offset: int | None = Field(description="Null if unknown, or a view of an input or a weight.")
    view_of: str | None = None
    overwrites: str | None = Field(default=None, description="If it is computed in place.")
    copied_from: str | None = Field(default=None, description="The device where it is made.")


class ArenaRecord(BaseModel):
    """One buffer that holds all of a device's tensors whose sizes are known."""

    device: str
    bytes: int
    lower_bound_bytes: int = Field(description="The most that live at one step.")
    peak_step: int
    peak_tensors: list[str] = Field(description="By their origins, the largest first.")
    live_bytes: list[int] = Field(description="At each step.")


class Memory(BaseModel):
    """A plan for the session's activations: all tensors but its inputs and weights."""

    input_shapes: dict[str, list[int]]
    peak_bytes: int = Field(description="The size of the arenas.")
    lower_bound_bytes: int
    unshared_bytes: int = Field(description="If every tensor had memory of its own.")
    unknown: list[str] = Field(description="The tensors that are left out, by their origins.")
    unplanned: list[str] = Field(description="Nodes whose subgraphs' own tensors are left out.")
    arenas: list[ArenaRecord]
    steps: list[str] = Field(description="The nodes in order; without a name, their outputs.")
    tensors: list[TensorRecord]


class BudgetRecord(BaseModel):
    """How one session meets the memory budget. Peaks include the gaps of the CPU's arena."""

    session: str
    budget_bytes: int
    peak_bytes_before: int
    peak_bytes: int
    repeated_nodes: int
    extra_work: float = Field(description="Estimated, as a part of the work without repeats.")
    checkpoints: list[str] = Field(description="The tensors that repeats start from, by origin.")
    estimated_tensors: int = Field(description="Those whose sizes other data may change.")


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
    """One mix of schemes that the search tried, whether or not it built a session of it."""

    layers: dict[str, int] = Field(description="How many layers have each scheme.")
    search_error: float | None = None
    held_out_error: float | None = Field(
        default=None, description="Null unless it was to be built."
    )
    speed_up: float | None = Field(default=None, description="Over the full-precision session.")
    rejected: str | None = None
    is_built: bool = Field(default=True, description="If false, its figures are estimates.")
    is_chosen: bool = Field(default=False, description="Whether it is the session's.")


class Precision(BaseModel):
    """The search for lower precision. Errors are by `metrics`, and of the worst output."""

    requested: str | None = Field(
        default=None, description="The number format; null for all schemes."
    )
    max_error: float
    metrics: dict[str, str] = Field(default={}, description="By output. One left out has `l2`.")
    inputs: Literal["samples", "generated"] = Field(
        default="samples", description="What the search and the error used."
    )
    search_samples: list[int] = Field(description="Their numbers, from 1.")
    held_out_samples: list[int]
    reason: str | None = Field(default=None, description="Why the precision was kept, if it was.")
    error: float | None = Field(default=None, description="On the held-out inputs.")
    speed_up: float | None = Field(default=None, description="Over the full-precision session.")
    layers: dict[str, str] = Field(default={}, description="Each one's scheme, by its output.")
    mixes: list[MixRecord] = []
    seconds: float | None = Field(default=None, description="How long the search took.")


class Timing(BaseModel):
    """A race of the session against ONNX Runtime's default session of the original."""

    speed_up: float = Field(description="Over the half of the rounds with the middle ratios.")
    low: float = Field(description="A quarter of the rounds had a lower speed-up.")
    high: float = Field(description="A quarter of the rounds had a higher one.")
    original_ms: float
    compiled_ms: float
    rounds: int
    input_shapes: dict[str, list[int]]
    is_sample: bool = Field(description="Whether the inputs were the user's, and not generated.")
    is_judged: bool = Field(
        default=True, description="If false, the host was too busy to rely on these times."
    )
    replaced: str | None = Field(default=None, description="What took a slower session's place.")
    time_by_operator: dict[str, float] = Field(default={}, description="Shares of the session's.")
    original_time_by_operator: dict[str, float] = Field(
        default={}, description="Shares of the default session's."
    )

    @property
    def is_even(self) -> bool:
        """Whether the speed-up is within the noise of 1."""
        return self.low <= 1 <= self.high


class Decoding(BaseModel):
    """The races of a decoder with a KV cache, on generated tokens."""

    tokens: int = Field(description="Of the prompt, and so in the cache before the step.")
    step: Timing = Field(description="For one more token.")
    prefill: Timing | None = Field(default=None, description="For the prompt, if it takes one.")


class KernelRecord(BaseModel):
    """One of graphkiln's own kernels. Layers that are alike share one."""

    name: str = Field(description="Its operator in the session, and its function in the C.")
    operators: list[str] = Field(description="Those that it computes.")
    nodes: int = Field(description="How many nodes of the session call it.")
    share: float | None = Field(default=None, description="Of the session's time.")
    source: str | None = Field(default=None, description="Its C, if the report has room for it.")


class OtherNodes(BaseModel):
    """Nodes of one operator that have no kernel, for one reason. A region may hold them."""

    operator: str
    nodes: int
    reason: str
    share: float | None = Field(default=None, description="Of the session's time.")


class Library(BaseModel):
    """The session's kernels, compiled for one instruction set."""

    isa: str = Field(description="`avx2`, `avx512` or `neon`.")
    verdict: str = Field(description="That of the session, run with this library.")
    reason: str | None = None


class Native(BaseModel):
    """What a CPU session runs in graphkiln's own kernels. Shares are null if it was not timed."""

    reason: str | None = Field(default=None, description="Why it has none, if it has none.")
    libraries: list[Library] = Field(default=[], description="The compiling host's first.")
    share: float | None = Field(default=None, description="Of the session's time.")
    kernels: list[KernelRecord] = Field(default=[], description="The costliest first.")
    others: list[OtherNodes] = Field(default=[], description="The costliest first.")
    regions: list[int] = Field(
        default=[], description="For each run of nodes that is one call: how many it holds."
    )


class Source(BaseModel):
    """The original's file, without its external data."""

    digest: str
    bytes: int


class DrawnNode(BaseModel):
    """A node, or an input or output of the graph, which has `input` or `output` as its operator."""

    name: str
    operator: str
    reads: list[int] = Field(description="The numbers of the nodes that it depends on.")
    makes: str = Field(description="Its tensors, with their types and shapes.")
    device: str | None = None
    group: int | None = Field(default=None, description="The fusion group that it has or could.")
    kernel: str | None = Field(default=None, description="The native kernel that computes it.")
    region: int | None = Field(default=None, description="The native region that it runs in.")


class Report(BaseModel):
    """The contents of `report.json`. Fields that this release does not know are ignored."""

    version: int = REPORT_VERSION
    summary: Summary
    verification: dict[str, Verification] = Field(default={}, description="By what was checked.")
    blamed: list[Blame] = []
    warnings: list[str] = []
    stages: list[PhaseRecord] = []
    operators: dict[str, dict[str, int]] = Field(default={}, description="`before` and `after`.")
    cpus: list[str] = Field(default=[], description="The kinds that a CPU's session opens on.")
    graph_reused: bool = Field(default=False, description="The portable graph was in the cache.")
    is_provisional: bool = Field(
        default=False, description="Races on a busy host chose the session, so it is not cached."
    )
    placement: Placement | None = None
    segments: list[SegmentRecord] = []
    stage_files: list[StageFile] = []
    memory: Memory | None = None
    budgets: list[BudgetRecord] = []
    patterns: list[PatternRecord] = []
    fusion: Fusion | None = None
    tuning: Tuning | None = None
    precision: Precision | None = None
    timing: Timing | None = None
    decoding: Decoding | None = None
    native: Native | None = None
    source: Source | None = None
    session_bytes: int | None = Field(default=None, description="The size of `session/`.")
    drawing: list[DrawnNode] | None = Field(default=None, description="The portable graph.")
    carried: list[str] = Field(default=[], description="The folder's other files in the bundle.")
    models: dict[str, "Report"] = Field(
        default={}, description="For a folder with several graphs: the report of each."
    )
