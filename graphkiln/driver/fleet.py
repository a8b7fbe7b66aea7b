"""Make the finished session serve every kind of CPU that the target is for.

Candidates are built with a library for this host alone. Their graphs and packed weights suit every
instruction set, so the others only take a further library, compiled from the same C.
"""

import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from graphkiln.backend import interlocks
from graphkiln.backend.artifact import add_library
from graphkiln.backend.native import toolchain
from graphkiln.backend.native.printer import print_library
from graphkiln.driver.context import Context
from graphkiln.ir import protos
from graphkiln.report import APPROXIMATE, DIFFERENT, UNVERIFIED, VERIFIED, Library, Verification
from graphkiln.runtime.host import ANY_ISA, AVX2, AVX512, host_isa
from graphkiln.runtime.manifest import Entry, SessionSpec
from graphkiln.search.candidates import Candidate

_WORST_FIRST = DIFFERENT, UNVERIFIED, APPROXIMATE, VERIFIED
_NOT_RUN = Verification(verdict=UNVERIFIED, reason="it was not run on the compiling host")


def has_other_libraries(c: Context) -> bool:
    """Whether the target takes more libraries than the one that the candidates have."""
    return len(c.target.instruction_sets) > 1 and bool(_native(c))


def build_other_libraries(c: Context) -> None:
    """Compile them side by side, verify those that run here, and leave out any that fails."""

    def compiled(isa: str, candidate: Candidate) -> Path:
        code = print_library(candidate.artifact.kernel_sources)
        folder = Path(tempfile.mkdtemp(dir=c.work))
        return toolchain.build_library(code, toolchain.INSTRUCTION_SETS[isa], folder)

    candidates = _native(c)
    with ThreadPoolExecutor() as pool:
        builds = {
            isa: [pool.submit(compiled, isa, each) for each in candidates]
            for isa in c.target.instruction_sets[1:]
        }
    for isa, futures in builds.items():
        try:
            fault = _adopt(c, isa, [each.result() for each in futures])
        except toolchain.ToolchainError as error:
            fault = str(error)
        if fault is not None:
            c.report.warnings.append(f"{isa} CPUs get the portable graph, not the session: {fault}")


def _adopt(c: Context, isa: str, files: list[Path]) -> str | None:
    """Give each native candidate its library of `files`, or say what is wrong with them."""
    names: dict[str, str] = {}
    added, results = [], []
    for candidate, file in zip(_native(c), files, strict=True):
        artifact = candidate.artifact
        name = add_library(artifact.folder, file)
        added.append(artifact.folder / name)
        names |= {spec.library: name for spec in artifact.specs if spec.library}
        specs = [_with_library(spec, names) for spec in artifact.specs]
        other = replace(candidate, built=replace(artifact, specs=specs), result=_NOT_RUN)
        runs_here = (host_isa(), isa) == (AVX512, AVX2)
        results.append((c.builder.check(other, can_rebuild=False) if runs_here else other).result)
    if (worst := _worst(results)).verdict == DIFFERENT:
        for path in added:
            path.unlink()
        return f"their library is wrong: {worst.reason}"
    c.other_libraries[isa] = names, worst
    return None


def libraries(c: Context) -> list[Library]:
    """What the report says of each instruction set that the bundle has native code for."""
    if not (candidates := _native(c)):
        return []
    results = {c.target.instruction_sets[0]: _worst([each.result for each in candidates])}
    results |= {isa: result for isa, (_, result) in c.other_libraries.items()}
    return [Library(isa=isa, verdict=r.verdict, reason=r.reason) for isa, r in results.items()]


def entries(c: Context) -> list[Entry]:
    """Those of the manifest. This host's comes first, and no other is for the same CPUs."""
    fingerprint, oldest = c.target.fingerprint, c.oldest_onnxruntime
    if fingerprint.isa != ANY_ISA or not _native(c):
        graphs = (path for each in c.handed_out for path in each.artifact.graphs)
        others = list(c.target.other_isas)
        if others and any(interlocks.is_blocked(protos.read_graph(path)) for path in graphs):
            others = []
        return [Entry(fingerprint, c.whole, c.segments, others, oldest)]
    renamed: dict[str, Mapping[str, str]] = {c.target.instruction_sets[0]: {}}
    renamed |= {isa: names for isa, (names, _) in c.other_libraries.items()}
    return [
        Entry(
            replace(fingerprint, isa=isa),
            c.whole and _with_library(c.whole, names),
            [replace(each, session=_with_library(each.session, names)) for each in c.segments],
            oldest_onnxruntime=oldest,
        )
        for isa, names in renamed.items()
    ]


def _native(c: Context) -> list[Candidate]:
    return [each for each in c.handed_out if each.artifact.kernel_sources]


def _with_library(spec: SessionSpec, names: Mapping[str, str]) -> SessionSpec:
    return replace(spec, library=spec.library and names.get(spec.library, spec.library))


def _worst(results: list[Verification]) -> Verification:
    return min(results, key=lambda result: _WORST_FIRST.index(result.verdict))
