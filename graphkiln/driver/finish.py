"""End a compile: with a report and a manifest, or with one clear error."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from graphkiln.backend.assembly import SESSIONS
from graphkiln.driver import drawing
from graphkiln.driver.partitioning import Sessions
from graphkiln.driver.progress import Progress
from graphkiln.errors import Code, GraphkilnError, one_line
from graphkiln.ir import protos, walk
from graphkiln.ir.load import Loaded
from graphkiln.ir.read import invalid, read_proto
from graphkiln.ir.save import data_path
from graphkiln.options import Options
from graphkiln.ort import kernels
from graphkiln.report import (
    APPROXIMATE,
    UNVERIFIED,
    VERIFIED,
    Report,
    Source,
    Summary,
    Verification,
)
from graphkiln.runtime import manifest
from graphkiln.runtime.manifest import PORTABLE, REPORT, Interface, Manifest, SessionSpec
from graphkiln.targets import Target
from graphkiln.version import compiler_version


@contextlib.contextmanager
def explaining_faults(model: Path, folder: Path | None = None) -> Iterator[None]:
    """Turn whatever a compile raises into a `GraphkilnError` that does not name its `folder`."""
    try:
        yield
    except GraphkilnError as error:
        if "'utf-8' codec" in error.message:
            _blame_bad_text(model)
        if folder is None or f"{folder}/" not in error.message:
            raise
        raise GraphkilnError(error.code, error.message.replace(f"{folder}/", "")) from None
    except (OSError, MemoryError) as error:
        cause = "out of memory" if isinstance(error, MemoryError) else one_line(error)
        raise GraphkilnError(Code.COMPILE_FAILED, f"{model.name}: {cause}") from error
    except Exception as error:
        _blame_bad_text(model)
        # Passes trust that operators are used as the standard says. If not, that is the cause.
        try:
            kernels.open_plain(model)
        except Exception as refusal:
            kernels.explain_refusal(refusal, model.name)
        fault = f"{type(error).__name__}: {one_line(error)}"
        raise GraphkilnError(Code.INTERNAL, f"{model.name}: a bug in graphkiln: {fault}") from error


def _blame_bad_text(model: Path) -> None:
    if text := protos.first_bad_text(read_proto(model)):
        raise invalid(model, f"the file is damaged: {text} is not UTF-8") from None


class Outcome:
    """What the stages of a compile have produced so far."""

    def __init__(self, options: Options, original: Loaded) -> None:
        graph = original.model.graph
        self.interface = Interface(
            [value.name or "" for value in graph.inputs if not value.is_initializer()],
            [value.name or "" for value in graph.outputs],
            [v.name or "" for v in graph.inputs if v.shape is not None and not len(v.shape)],
        )
        self._options = options
        self._size = original.size
        self._operators = {"before": walk.operator_counts(original.model)}
        self._checks: dict[str, Verification] = {}
        self._session: tuple[Target, Sessions, SessionSpec] | None = None

    def add_graph(self, operators: dict[str, int], checked: Verification) -> None:
        """Record the portable graph."""
        self._operators["after"] = operators
        self._add_check("graph", checked)

    def describe(self, model: Path, folder: Path, work: Path, progress: Progress) -> None:
        """Add what `bench` finds the original by, and what a page draws."""
        progress.source = Source(digest=manifest.digest_of(model), bytes=model.stat().st_size)
        if sum(self._operators["after"].values()) <= drawing.MAX_NODES:
            try:
                progress.drawing = drawing.draw(folder / PORTABLE, work, progress.placement)
            except Exception as error:  # A picture is not worth a result.
                progress.warnings.append(f"the graph could not be drawn: {one_line(error)}")

    def add_session(
        self, target: Target, sessions: Sessions, fallback: SessionSpec, checked: Verification
    ) -> None:
        """Record the session."""
        self._session = target, sessions, fallback
        self._add_check("session", checked)

    def _add_check(self, what: str, checked: Verification) -> None:
        if self._options.require_verified and checked.verdict == UNVERIFIED:
            message = f"a verified result is required, but the {what} is not: {checked.reason}"
            raise GraphkilnError(Code.VERIFICATION_FAILED, message)
        self._checks[what] = checked

    def write(self, folder: Path, progress: Progress) -> Report:
        """Write the report and, for a bundle, the manifest."""
        digests = {}
        if self._session is not None:
            digests = {
                name: manifest.digest_of(folder / name) for name in manifest.files_in(folder)
            }
        report = self._report(folder, progress)
        (folder / REPORT).write_text(report.model_dump_json(indent=2) + "\n", encoding="utf-8")
        if self._session is not None:
            target, sessions, fallback = self._session
            digests[REPORT] = manifest.digest_of(folder / REPORT)
            head = manifest.FORMAT_VERSION, compiler_version(), target.name, target.fingerprint
            stages = [each.file for each in progress.stage_files]
            contents = dict(sorted(digests.items())), self.interface, sessions.segments, stages
            Manifest(*head, sessions.whole, fallback, *contents).write(folder)
        return report

    def _report(self, folder: Path, progress: Progress) -> Report:
        order = UNVERIFIED, APPROXIMATE, VERIFIED
        worst = min(self._checks.values(), key=lambda check: order.index(check.verdict))
        portable = folder / PORTABLE, data_path(folder / PORTABLE)
        summary = Summary(
            verdict=worst.verdict,
            reason=worst.reason,
            target=None if self._session is None else self._session[0].name,
            nodes_before=sum(self._operators["before"].values()),
            nodes_after=sum(self._operators["after"].values()),
            bytes_before=self._size,
            bytes_after=sum(path.stat().st_size for path in portable if path.exists()),
            seconds=progress.seconds,
            relative_error=None if progress.precision is None else progress.precision.error,
            speed_up=None if progress.timing is None else progress.timing.speed_up,
        )
        return Report(
            summary=summary,
            verification=self._checks,
            blamed=progress.blamed,
            warnings=progress.warnings,
            stages=list(progress.stages.values()),
            operators=self._operators,
            graph_reused=progress.graph_reused,
            placement=progress.placement,
            segments=progress.segments,
            stage_files=progress.stage_files,
            memory=progress.memory,
            budgets=progress.budgets,
            patterns=progress.patterns,
            fusion=progress.fusion,
            tuning=progress.tuning,
            precision=progress.precision,
            timing=progress.timing,
            source=progress.source,
            session_bytes=sum(p.stat().st_size for p in (folder / SESSIONS).glob("*")) or None,
            drawing=progress.drawing,
        )
