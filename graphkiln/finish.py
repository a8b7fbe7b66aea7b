"""End a compile: with a report and a manifest, or with one clear error."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx_ir as ir

from graphkiln.errors import Code, GraphkilnError, one_line
from graphkiln.model import kernels, walk
from graphkiln.model.save import data_path
from graphkiln.options import Options
from graphkiln.partition.segments import Segment
from graphkiln.progress import Progress
from graphkiln.report import (
    APPROXIMATE,
    UNVERIFIED,
    VERIFIED,
    Report,
    SegmentRecord,
    Summary,
    Verification,
)
from graphkiln.runtime import manifest
from graphkiln.runtime.manifest import PORTABLE, REPORT, Manifest, SessionSpec
from graphkiln.targets import Target
from graphkiln.version import compiler_version


@contextlib.contextmanager
def explaining_faults(model: Path) -> Iterator[None]:
    """Turn whatever a compile raises into a `GraphkilnError`."""
    try:
        yield
    except GraphkilnError:
        raise
    except (OSError, MemoryError) as error:
        cause = "out of memory" if isinstance(error, MemoryError) else one_line(error)
        raise GraphkilnError(Code.COMPILE_FAILED, f"{model.name}: {cause}") from error
    except Exception as error:
        # Passes trust that operators are used as the standard says. If not, that is the cause.
        try:
            kernels.open_plain(model)
        except Exception as refusal:
            kernels.explain_refusal(refusal, model.name)
        fault = f"{type(error).__name__}: {one_line(error)}"
        raise GraphkilnError(Code.INTERNAL, f"{model.name}: a bug in graphkiln: {fault}") from error


class Outcome:
    """What the stages of a compile have produced so far."""

    def __init__(self, options: Options, size: int, operators: dict[str, int]) -> None:
        self._options = options
        self._size = size
        self._operators = {"before": operators}
        self._checks: dict[str, Verification] = {}
        self._segments: list[SegmentRecord] = []
        self._session: tuple[Target, SessionSpec, SessionSpec] | None = None

    def add_graph(self, model: ir.Model, checked: Verification) -> None:
        """Record the portable graph."""
        self._operators["after"] = walk.operator_counts(model)
        self._add_check("graph", checked)

    def add_segments(self, segments: Sequence[Segment]) -> None:
        """Record the partition."""
        self._segments = [
            SegmentRecord(
                index=index,
                device=segment.device,
                nodes=sum(node.op_type != "Constant" for node in segment.nodes),
                depends_on=segment.depends_on,
                inputs=[value.name or "" for value in segment.inputs],
                outputs=[value.name or "" for value in segment.outputs],
            )
            for index, segment in enumerate(segments)
        ]

    def add_session(
        self, target: Target, session: SessionSpec, fallback: SessionSpec, checked: Verification
    ) -> None:
        """Record the session."""
        self._session = target, session, fallback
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
            target, session, fallback = self._session
            digests[REPORT] = manifest.digest_of(folder / REPORT)
            head = manifest.FORMAT_VERSION, compiler_version(), target.name, target.fingerprint
            Manifest(*head, session, fallback, dict(sorted(digests.items()))).write(folder)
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
        )
        return Report(
            summary=summary,
            verification=self._checks,
            blamed=progress.blamed,
            warnings=progress.warnings,
            stages=list(progress.stages.values()),
            operators=self._operators,
            segments=self._segments,
            patterns=progress.patterns,
            fusion=progress.fusion,
            tuning=progress.tuning,
            precision=progress.precision,
        )
