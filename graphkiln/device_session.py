"""Make the session graph and, if it is wrong, find ONNX Runtime's optimiser at fault."""

import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from graphkiln.errors import Code, GraphkilnError, one_line
from graphkiln.model import kernels
from graphkiln.progress import Progress
from graphkiln.report import DIFFERENT, UNVERIFIED, Blame, Verification
from graphkiln.runtime.manifest import PORTABLE, SESSION, SessionSpec
from graphkiln.runtime.session import open_spec
from graphkiln.targets import Target, optimisers
from graphkiln.targets.build import EVERY_OPTIMISER, build_session, portable_spec, quiet_options
from graphkiln.verification import draws
from graphkiln.verification.divergence import first_divergence
from graphkiln.verification.reference import NOT_ASKED_FOR, Reference
from graphkiln.verification.running import Interruptible


@dataclass
class DeviceSession:
    """Writes `session/` into `folder`, from the portable graph that is there."""

    name: str
    folder: Path
    work: Path
    target: Target
    progress: Progress
    reference: Reference | None

    def make(self) -> tuple[SessionSpec, SessionSpec, Verification]:
        """Return how to open the session and the portable graph, and the session's verification."""
        spec, result = self._attempt((), self.progress)
        if spec is not None and result.verdict != DIFFERENT:
            return spec, portable_spec(), result
        if (missing := self._missing_operator()) is not None:
            shutil.rmtree((self.folder / SESSION).parent)
            self.progress.warnings.append(f"the bundle has only the portable graph: {missing}")
            return (
                portable_spec(),
                portable_spec(),
                Verification(verdict=UNVERIFIED, reason=missing),
            )
        with self.progress.stage("blame"):
            tensor = None if spec is None else self._first_divergence()
            disabled = self._culprits()
        for name in disabled:
            reason = result.reason or ""
            self.progress.blamed.append(
                Blame(rule=name, owner="onnxruntime", tensor=tensor, reason=reason)
            )
        spec, result = self._attempt(disabled, self.progress)
        if spec is None or result.verdict == DIFFERENT:
            code = Code.COMPILE_FAILED if spec is None else Code.VERIFICATION_FAILED
            raise GraphkilnError(code, f"the session is wrong even unoptimised: {result.reason}")
        return spec, portable_spec(disabled), result

    def _attempt(
        self, disabled: Collection[str], progress: Progress
    ) -> tuple[SessionSpec | None, Verification]:
        """Build the session and check it. There is no spec if it could not be built and opened."""
        with progress.stage("build session"):
            try:
                spec = build_session(self.folder / PORTABLE, self.folder, self.target, disabled)
                session = _open(self.folder, spec)
            except Exception as error:  # ONNX Runtime's errors share no base class.
                reason = f"ONNX Runtime cannot build it: {one_line(error)}"
                return None, Verification(verdict=DIFFERENT, reason=reason)
        if self.reference is None:
            return spec, NOT_ASKED_FOR
        with progress.stage("verify session"):
            if self.reference.seeds:
                return spec, self._check_seeded_twin(self.reference, session, disabled)
            return spec, self.reference.check(lambda: session)

    def _check_seeded_twin(
        self, reference: Reference, real: Interruptible, disabled: Collection[str]
    ) -> Verification:
        """A model that draws random numbers is checked through a twin that is built with seeds."""
        twin = self.work / "twin"
        spec = build_session(reference.seeded(self.folder / PORTABLE), twin, self.target, disabled)
        # Seeds keep an optimiser from merging two draws, so the twin would hide that fault.
        if draws.count(self.folder / SESSION) < draws.count(twin / SESSION):
            return Verification(verdict=DIFFERENT, reason="independent random draws were merged")
        result = reference.check(lambda: _open(twin, spec))
        failure = reference.failure_to_run(real) if result else None
        return result if failure is None else Verification(verdict=DIFFERENT, reason=failure)

    def _missing_operator(self) -> str | None:
        """Why no session can be built at all, if that is for want of a custom operator."""
        try:
            kernels.open_plain(self.folder / PORTABLE)
        except Exception as error:
            return kernels.explain_refusal(error, self.name)
        return None

    def _first_divergence(self) -> str | None:
        if self.reference is None or self.reference.seeds:
            return None
        return first_divergence(
            self.folder / PORTABLE, self.folder / SESSION, self.reference, self.work
        )

    def _culprits(self) -> list[str]:
        """A smallest set of optimisers without which the session is right."""

        def cures(disabled: Collection[str]) -> bool:
            return self._attempt(disabled, Progress())[1].verdict != DIFFERENT

        names: list[str] = []
        # With one optimiser off, another may take its place, so the suspects are listed again.
        while not (names and cures(names)):
            found = optimisers.suspects(
                self.folder / PORTABLE, self.target.fingerprint.provider, names
            )
            if not (new := [name for name in found if name not in names]):
                return [EVERY_OPTIMISER]
            names += new
        # Halve the suspects while that cures it; the needed ones come out from the back.
        needed: list[str] = []
        while not (needed and cures(needed)):
            low, high = 0, len(names)
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (low, middle) if cures(needed + names[:middle]) else (middle, high)
            if not names:
                return [EVERY_OPTIMISER]
            needed.append(names[high - 1])
            names = names[: high - 1]
        return needed


def _open(bundle: Path, spec: SessionSpec) -> Interruptible:
    return Interruptible(open_spec(bundle, spec, quiet_options(spec)))
