"""`manifest.json`: what is in a bundle, and how to open its sessions.

A program in any language may open the top-level `session` and check nothing but its provider. For
a CPU that is therefore the portable graph. What was built for one kind of CPU is under `faster`.
"""

import dataclasses
import hashlib
import json
import posixpath
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any, Literal, Self, TypeVar

from graphkiln.errors import Code, GraphkilnError, invalid_options, one_line
from graphkiln.runtime.host import Fingerprint, has_feature
from graphkiln.runtime.providers import CPU_PROVIDER

FORMAT_VERSION = 2

MANIFEST = "manifest.json"
PORTABLE = "model.onnx"
REPORT = "report.json"
SESSION_FOLDER = "session/"
SESSION = f"{SESSION_FOLDER}model.onnx"
STAGES = "segments"
DUMPS = "ir"
SESSION_DUMPS = f"{DUMPS}/session"

UNOPTIMISED = "ORT_DISABLE_ALL"

Mode = Literal["whole", "segments", "operators"]

T = TypeVar("T")


@dataclass(frozen=True)
class SessionSpec:
    """A graph in the bundle, with the ONNX Runtime options that it must be opened with."""

    model: str
    graph_optimization_level: str = UNOPTIMISED
    providers: list[str] = field(default_factory=lambda: [CPU_PROVIDER])
    provider_options: list[dict[str, str]] = field(default_factory=lambda: [{}])
    disabled_optimizers: list[str] = field(default_factory=list)
    config: dict[str, str] = field(default_factory=dict)
    threads: int | None = None
    needs: list[str] = field(default_factory=list)
    """Features of the processor, beyond the fingerprint, without which its results are off."""
    execution_order: str = "DEFAULT"
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    reserve_bytes: int = 0
    """A block to allocate from the session's arena and free again, before the first run."""
    library: str | None = None
    """The shared library in the bundle that has the graph's custom operators."""

    def with_config(self, entries: Mapping[str, str]) -> Self:
        """The same options, with further configuration entries."""
        return dataclasses.replace(self, config={**self.config, **entries})

    def on_cpu(self) -> Self:
        """The same options, without a device."""
        return dataclasses.replace(self, providers=[CPU_PROVIDER], provider_options=[{}])


@dataclass(frozen=True)
class SegmentSpec:
    """A graph that runs after those that it depends on, and hands tensors on by name."""

    session: SessionSpec
    device: str
    depends_on: list[int]
    inputs: list[str]
    outputs: list[str]


@dataclass(frozen=True)
class Interface:
    """The names of a model's inputs that have no default, and of its outputs, in order."""

    inputs: list[str]
    outputs: list[str]
    scalars: list[str] = field(default_factory=list)
    """Inputs of rank 0. ONNX Runtime takes any shape for one, but a compiled graph does not."""


@dataclass(frozen=True)
class Entry:
    """The model as it was built for one kind of host."""

    fingerprint: Fingerprint
    session: SessionSpec | None
    """None if only `segments` honour the placement."""
    segments: list[SegmentSpec] = field(default_factory=list)
    """The same computation in several sessions, in dependency order; or else nothing."""

    @property
    def all_specs(self) -> list[SessionSpec]:
        """Those of the session and of the segments."""
        return [*filter(None, [self.session]), *(each.session for each in self.segments)]

    @property
    def libraries(self) -> set[str]:
        """The native libraries that it needs."""
        return {spec.library for spec in self.all_specs if spec.library is not None}

    def lacking_features(self) -> list[str]:
        """What it needs of the CPU, beyond the fingerprint, and does not find in this one."""
        needs = sorted({need for spec in self.all_specs for need in spec.needs})
        return [f"it needs {need}, which this CPU lacks" for need in needs if not has_feature(need)]

    def specs(self, mode: Mode, *, is_staged: bool) -> list[SessionSpec]:
        """The graphs to open, in order. `is_staged` says that its segments are made of stages."""
        # The operators are those of the whole session, of which stages are no exact parts.
        is_apart = mode == "operators" and is_staged and self.session is not None
        if mode != "whole" and self.segments and not is_apart:
            return [segment.session for segment in self.segments]
        if self.session is None:
            fault = "no one session can honour this bundle's placement"
            raise invalid_options(f"{fault}: open it with mode='segments'")
        return [self.session]


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """A bundle's table of contents."""

    format_version: int = FORMAT_VERSION
    compiler: str
    target: str
    fingerprint: Fingerprint
    """That of the target."""
    session: SessionSpec | None
    """For a CPU target, the portable graph. For a device, as in an `Entry` of that fingerprint."""
    segments: list[SegmentSpec] = field(default_factory=list)
    faster: list[Entry] = field(default_factory=list)
    """What was built for particular CPUs, the best first."""
    fallback: SessionSpec
    """The portable graph on any CPU."""
    files: dict[str, str]
    """The digest of every other file, by its path."""
    interface: Interface | None = None
    stages: list[str] = field(default_factory=list)
    """The portable graph as standalone files, in order, if they were asked for."""

    @property
    def is_for_cpu(self) -> bool:
        """Whether the target is a CPU, and no other device."""
        return self.fingerprint.provider == CPU_PROVIDER

    @property
    def entries(self) -> list[Entry]:
        """All that suits only some hosts, the best first. Empty if no session could be built."""
        own = Entry(self.fingerprint, self.session, self.segments)
        return self.faster if self.is_for_cpu else [*self.faster, own]

    @property
    def default_mode(self) -> Mode:
        """How the bundle runs if nobody says."""
        return "segments" if self.session is None else "whole"

    def portable_specs(self, mode: Mode) -> list[SessionSpec]:
        """The graphs to open, in order, on a host that none of `entries` suits."""
        if mode != "segments" or not self.stages:
            return [self.fallback]
        if self.is_for_cpu and self.segments:
            return [segment.session for segment in self.segments]
        return [dataclasses.replace(self.fallback, model=file) for file in self.stages]

    def files_of(self, specs: Iterable[SessionSpec]) -> list[str]:
        """The graphs of `specs`, the data files that are named after them, and their libraries."""
        stems = tuple(path for spec in specs for path in (spec.model, spec.library) if path)
        return [path for path in self.files if path.startswith(stems)]

    def check_files(self, bundle: Path, specs: Collection[SessionSpec]) -> None:
        """Raise `invalid_bundle` if a file of `specs` is missing, or a library was changed."""
        for path in self.files_of(specs):
            if not (bundle / path).is_file():
                raise invalid_bundle(bundle, f"{path} is missing")
        # Hashing the weights would cost more than opening them. A library is small, and is code.
        for path in filter(None, {spec.library for spec in specs}):
            if path not in self.files or digest_of(bundle / path) != self.files[path]:
                raise invalid_bundle(bundle, f"{path} is not the library that its manifest lists")

    def files_for(self, fingerprints: Collection[Mapping[str, str]]) -> list[str]:
        """What a host whose targets have `fingerprints` needs to open the bundle by default."""
        # A library may yet refuse the host.
        is_sure = any(
            vars(each.fingerprint) in fingerprints
            and not (each.libraries or each.lacking_features())
            for each in self.entries
        )
        mode = self.default_mode
        specs = [s for each in self.entries for s in each.specs(mode, is_staged=bool(self.stages))]
        # Segments share the data file of the graph that they were cut from, which lies beside them.
        folders = {posixpath.dirname(spec.model) for spec in specs if mode == "segments"}
        shared = [p for p in self.files if p.endswith(".data") and posixpath.dirname(p) in folders]
        portable = [] if is_sure else self.files_of(self.portable_specs(mode))
        return list(dict.fromkeys([*self.files_of(specs), *shared, *portable]))

    def write(self, bundle: Path) -> None:
        """Write `manifest.json` into `bundle`."""
        text = json.dumps(dataclasses.asdict(self), indent=2)
        (bundle / MANIFEST).write_text(text + "\n", encoding="utf-8")

    @classmethod
    def read(cls, bundle: Path) -> Self:
        """Read a bundle's manifest, ignoring fields that a later release added."""
        if not (bundle / MANIFEST).is_file():
            if bundle.is_file():
                hint = "unpack it first" if bundle.suffix == ".zip" else "give the folder"
                raise invalid_bundle(bundle, f"it is a file, and a bundle is a folder; {hint}")
            reason = f"it has no {MANIFEST}" if bundle.is_dir() else "there is no such folder"
            raise invalid_bundle(bundle, reason)
        try:
            data = json.loads((bundle / MANIFEST).read_text(encoding="utf-8"))
            if data["format_version"] > FORMAT_VERSION:
                found = f"it has format {data['format_version']}"
                reason = f"{found}, and this release reads {FORMAT_VERSION}; upgrade graphkiln"
                raise invalid_bundle(bundle, reason)
            if data["format_version"] == 1:
                data = _from_format_1(data)
            data |= vars(top := _entry_from_json(data))
            data["faster"] = [_entry_from_json(each) for each in data["faster"]]
            data["fallback"] = _from_json(SessionSpec, data["fallback"])
            if data.get("interface") is not None:
                data["interface"] = _from_json(Interface, data["interface"])
            manifest = _from_json(cls, data)
            specs = [spec for each in (top, *manifest.faster) for spec in each.all_specs]
            paths = [p for s in (manifest.fallback, *specs) for p in (s.model, s.library or "")]
            paths += (*manifest.stages, *manifest.files)
            if any(path.anchor or ".." in path.parts for path in map(PureWindowsPath, paths)):
                raise invalid_bundle(bundle, f"{MANIFEST} names a file outside it")
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise invalid_bundle(bundle, f"{MANIFEST} is damaged: {one_line(error)}") from None
        return manifest


def invalid_bundle(bundle: Path, reason: str) -> GraphkilnError:
    """The error for a bundle that cannot be opened."""
    return GraphkilnError(Code.INVALID_BUNDLE, f"cannot open the bundle {str(bundle)!r}: {reason}")


def files_in(folder: Path) -> list[str]:
    """The relative path of every file under `folder`, sorted."""
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())


def digest_of(path: Path) -> str:
    """A file's digest, as manifests and the service spell it."""
    with path.open("rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


def _from_format_1(data: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has no `faster`: what was built for one kind of CPU is at its top level."""
    if data["fingerprint"]["provider"] != CPU_PROVIDER:
        return data | {"faster": []}
    has_session = data["session"]["model"] != PORTABLE
    return data | {"session": data["fallback"], "segments": [], "faster": [data] * has_session}


def _entry_from_json(data: dict[str, Any]) -> Entry:
    segments = [
        _from_json(SegmentSpec, {**each, "session": _from_json(SessionSpec, each["session"])})
        for each in data.get("segments", [])
    ]
    is_segmented = data["session"] is None and segments
    session = None if is_segmented else _from_json(SessionSpec, data["session"])
    return Entry(_from_json(Fingerprint, data["fingerprint"]), session, segments)


def _from_json(kind: type[T], data: dict[str, Any]) -> T:
    known = getattr(kind, "__dataclass_fields__")  # noqa: B009
    return kind(**{name: value for name, value in data.items() if name in known})
