"""All the state of one compile, which its steps read and add to."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from graphkiln.analysis.workload import Workload
from graphkiln.backend.native.printer import Source
from graphkiln.backend.placement.layout import Layout
from graphkiln.backend.recipe import Ingredient
from graphkiln.driver.progress import Progress
from graphkiln.errors import Code, GraphkilnError
from graphkiln.ir.load import Loaded
from graphkiln.options import Options
from graphkiln.ort.session import Feed
from graphkiln.report import UNVERIFIED, Report, Tuning, Verification
from graphkiln.runtime.manifest import PORTABLE, Interface, SegmentSpec, SessionSpec
from graphkiln.search.candidates import Candidate, CandidateBuilder
from graphkiln.search.timing import Profile, Timer
from graphkiln.targets.target import Target
from graphkiln.verification.reference import Reference


@dataclass(kw_only=True)
class Context:
    """What was asked for, and then what the steps have made, in the order in which they make it."""

    model: Path
    out: Path
    """The result's folder. It stays empty, but for `work`, until the last step."""
    work: Path
    options: Options
    target: Target
    sample_files: Sequence[Path]
    earlier_tuning: Tuning | None
    cached_graph: Path | None
    progress: Progress
    timer: Timer
    report: Report = field(default_factory=Report.model_construct)
    """A draft, without a summary."""

    original: Loaded = field(init=False)
    """The passes edit its model in place, so it is the original only until they run."""
    interface: Interface = field(init=False)
    tensor_names: set[str] = field(init=False)
    """Those of the original's main graph."""
    samples: list[Feed] = field(default_factory=list)
    reference: Reference | None = None
    workload: Workload = field(init=False)

    builder: CandidateBuilder = field(init=False)
    blamed: set[Ingredient] = field(default_factory=set)
    """What the sessions must go without."""
    best: Candidate | None = None
    """The best of the whole model so far. None if no session can be built."""
    staged: Candidate | None = None
    """The sessions of the stages, if there are several."""
    other_libraries: dict[str, tuple[dict[str, str], Verification]] = field(default_factory=dict)
    """By instruction set: what takes the place of each library of this host, and its verdict."""
    layout: Layout = field(init=False)
    """That of `default`."""
    segments: list[SegmentSpec] = field(default_factory=list)
    oldest_onnxruntime: str | None = None
    """What the finished sessions for a CPU need."""
    fallback: SessionSpec = field(init=False)
    profile: Profile = field(default_factory=dict)
    portable_segments: list[SegmentSpec] = field(default_factory=list)

    @property
    def portable_folder(self) -> Path:
        """The portable graph, its stages and the dumps, laid out as they will be in the result."""
        return self.work / "portable"

    @property
    def portable(self) -> Path:
        """The portable graph's file."""
        return self.portable_folder / PORTABLE

    @property
    def whole(self) -> SessionSpec | None:
        """The one session of the whole model, unless the placement takes several."""
        specs = self.best.artifact.specs if self.best else []
        return specs[0] if len(specs) == 1 else None

    @property
    def default(self) -> Candidate:
        """What `load_session` opens if it is given no mode."""
        assert self.best is not None
        return self.best if self.whole else self.staged or self.best

    @property
    def handed_out(self) -> list[Candidate]:
        """The candidates whose files go into the bundle."""
        if self.best is None:
            return []
        return [self.best, self.staged] if self.whole and self.staged else [self.default]

    @property
    def kernel_sources(self) -> list[Source]:
        """The native kernels of those."""
        return [source for each in self.handed_out for source in each.artifact.kernel_sources]

    def adopt(self, best: Candidate) -> None:
        """Make `best` the session of the whole model."""
        self.best = best
        self.record_check("session", best.result)

    def record_check(self, what: str, result: Verification) -> None:
        """Report a verification, or fail if that is too weak for the options."""
        if self.options.require_verified and result.verdict == UNVERIFIED:
            message = f"a verified result is required, but the {what} is not: {result.reason}"
            raise GraphkilnError(Code.VERIFICATION_FAILED, message)
        self.report.verification[what] = result
