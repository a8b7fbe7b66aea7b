"""`manifest.json`: what is in a bundle, and how to open its sessions.

A program in any language may open the top-level `session` and check nothing but its provider. For
a CPU that is therefore the portable graph. What was built for one kind of CPU is under `faster`.
"""

import dataclasses
import hashlib
import json
import posixpath
import reprlib
import typing
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, Literal, Self, TypeVar

from graphkiln.errors import Code, GraphkilnError, invalid_options, one_line
from graphkiln.runtime import host
from graphkiln.runtime.host import ANY_ISA, Fingerprint, lacks
from graphkiln.runtime.providers import CPU_PROVIDER

FORMAT_VERSION = 2

MANIFEST = "manifest.json"
PORTABLE = "model.onnx"
REPORT = "report.json"
ANSWERS = "answers.npz"
CARRIED = "files"
SESSION_FOLDER = "session/"
SESSION = f"{SESSION_FOLDER}model.onnx"
STAGES = "segments"
DUMPS = "ir"
SESSION_DUMPS = f"{DUMPS}/session"

UNOPTIMISED = "ORT_DISABLE_ALL"
_LEVELS = (UNOPTIMISED, *(f"ORT_ENABLE_{each}" for each in ("BASIC", "EXTENDED", "LAYOUT", "ALL")))

INTERLOCK = "graphkiln.host: "
"""The start of the names of the nodes that make a session graph fail on the wrong CPU."""

UNSIGNED_WEIGHTS = "session.x64quantprecision"
"""The configuration entry that keeps integer kernels exact on an x86 without VNNI."""

# The fields that hold names which may look like those of the bundle's files.
_NAME_FIELDS = "interface", "inputs", "outputs", "name", "source_path"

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
    allowed_optimizers: list[str] | None = None
    """No other may run, also where `disabled_optimizers` cannot name it. None sets no limit."""
    vnni_optimizers: list[str] = field(default_factory=list)
    """Those of `disabled_optimizers` that may run on any CPU but an x86 without VNNI."""

    def with_config(self, entries: Mapping[str, str]) -> Self:
        """The same options, with further configuration entries."""
        return dataclasses.replace(self, config={**self.config, **entries})

    def on_cpu(self) -> Self:
        """The same options, without a device."""
        return dataclasses.replace(self, providers=[CPU_PROVIDER], provider_options=[{}])

    def unoptimised(self) -> Self:
        """The same options, without any of ONNX Runtime's optimisers."""
        return dataclasses.replace(self, graph_optimization_level=UNOPTIMISED)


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
    other_isas: list[str] = field(default_factory=list)
    """Further kinds of CPU that it suits, besides that of the fingerprint."""
    oldest_onnxruntime: str | None = None
    """It suits every version from this on. If None, only that of the fingerprint."""

    @property
    def isas(self) -> list[str]:
        """All the kinds of CPU that it suits."""
        return [self.fingerprint.isa, *self.other_isas]

    @property
    def is_for_other_cpus(self) -> bool:
        """Whether it is for some kinds of CPU, of which this host's is none."""
        is_for_cpu = self.fingerprint.provider == CPU_PROVIDER
        return is_for_cpu and {ANY_ISA, host.host_isa()}.isdisjoint(self.isas)

    @property
    def all_specs(self) -> list[SessionSpec]:
        """Those of the session and of the segments."""
        return [*filter(None, [self.session]), *(each.session for each in self.segments)]

    @property
    def libraries(self) -> set[str]:
        """The native libraries that it needs."""
        return {spec.library for spec in self.all_specs if spec.library is not None}

    def differences(self) -> list[str]:
        """Why it does not suit this host, as far as that shows before it is opened."""
        isa = host.host_isa() if host.host_isa() in self.other_isas else self.fingerprint.isa
        found = dataclasses.replace(self.fingerprint, isa=isa).differences(self.oldest_onnxruntime)
        return found or lacking_features(self.all_specs)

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
    """What was built for particular CPUs. Of those that suit one host, the best comes first."""
    suits_any_cpu: bool = False
    """Whether the portable graph is all that was asked for on a host that no library is for."""
    fallback: SessionSpec
    """The portable graph on any CPU."""
    files: dict[str, str]
    """The digest of every other file, by its path."""
    interface: Interface | None = None
    stages: list[str] = field(default_factory=list)
    """The portable graph as standalone files, in order, if they were asked for."""
    answers: str = ANSWERS
    """The file for `graphkiln check`, if `files` has it."""
    name: str | None = None
    """That of the graph, in a bundle of several."""
    shared_data: list[str] = field(default_factory=list)
    """Data files, each of which serves all the graphs beside it."""
    source_path: str | None = None
    """Where the original lay in its folder."""
    carried: list[str] = field(default_factory=list)
    """The other files of that folder."""
    is_slim: bool = False
    """Whether the portable graph is left out, so that only `entries` can be opened."""
    is_pretrained: bool = False
    """Whether each graph is both: the session with its library, and the portable graph without."""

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
        is_whole = self.session is not None or self.is_for_cpu
        return "whole" if is_whole else "segments"

    def portable(self, bundle: Path) -> Path:
        """The portable graph's file. Raises for an export."""
        if self.is_slim:
            raise invalid_bundle(
                bundle, "it is slim, and this needs the full bundle's portable graph"
            )
        if self.is_pretrained:
            raise invalid_bundle(
                bundle, "it is an export, and this needs the bundle that it is from"
            )
        return bundle / self.fallback.model

    def portable_specs(self, mode: Mode) -> list[SessionSpec]:
        """The graphs to open, in order, on a host that none of `entries` suits."""
        if mode != "segments" or not self.stages:
            return [self.fallback]
        if self.is_for_cpu and self.segments:
            return [segment.session for segment in self.segments]
        # What is sound for the whole graph need not be for its parts.
        return [dataclasses.replace(self.fallback.unoptimised(), model=f) for f in self.stages]

    def files_of(self, specs: Iterable[SessionSpec]) -> list[str]:
        """The graphs of `specs`, the data files that are named after them, and their libraries."""
        stems = tuple(path for spec in specs for path in (spec.model, spec.library) if path)
        folders = set(map(posixpath.dirname, stems))
        shared = [path for path in self.shared_data if posixpath.dirname(path) in folders]
        return [path for path in self.files if path.startswith(stems) or path in shared]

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
        entries = [each for each in self.entries if not each.is_for_other_cpus]
        is_sure = any(
            vars(each.fingerprint) in fingerprints
            and not (each.libraries or lacking_features(each.all_specs))
            for each in entries
        )
        mode = self.default_mode
        specs = [s for each in entries for s in each.specs(mode, is_staged=bool(self.stages))]
        # Segments share the data file of the graph that they were cut from, which lies beside them.
        folders = {posixpath.dirname(spec.model) for spec in specs if mode == "segments"}
        shared = [p for p in self.files if p.endswith(".data") and posixpath.dirname(p) in folders]
        portable = [] if is_sure else self.files_of(self.portable_specs(mode))
        return list(dict.fromkeys([*self.files_of(specs), *shared, *portable]))

    def with_paths(self, moved: Mapping[str, str]) -> Self:
        """The manifest for when some of its files have other paths."""
        return self._parsed(with_paths(dataclasses.asdict(self), moved))

    def write(self, bundle: Path) -> None:
        """Write `manifest.json` into `bundle`."""
        write_manifests(bundle, [self])

    @classmethod
    def read(cls, bundle: Path, model: str | None = None) -> Self:
        """Read that of a bundle's only graph, or of the one called `model`."""
        manifests = cls.read_all(bundle)
        if model is None and len(manifests) == 1:
            return manifests[0]
        named = {
            each.name or PurePosixPath(each.source_path or PORTABLE).stem: each
            for each in manifests
        }
        if (found := named.get(str(model).removesuffix(".onnx"))) is not None and model is not None:
            return found
        fault = f"has {len(named)} graphs" if model is None else f"has no graph {model!r}"
        listed = ", ".join(map(repr, named))
        raise invalid_options(
            f"the bundle {str(bundle)!r} {fault}: give `model` as one of {listed}"
        )

    @classmethod
    def read_all(cls, bundle: Path) -> list[Self]:
        """Read that of each of a bundle's graphs, ignoring fields that a later release added."""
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
            manifests = [cls._parsed(each) for each in data.get("models") or [data]]
            paths = (PureWindowsPath(path) for each in manifests for path in each._paths())
            if any(path.anchor or ".." in path.parts for path in paths):
                raise invalid_bundle(bundle, f"{MANIFEST} names a file outside it")
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise invalid_bundle(bundle, f"{MANIFEST} is damaged: {one_line(error)}") from None
        return manifests

    @classmethod
    def _parsed(cls, data: dict[str, Any]) -> Self:
        is_bare = data.get("is_slim") and data["session"] is None
        top = _entry_from_json(data | {"session": data["fallback"]} if is_bare else data)
        data = data | vars(top) | ({"session": None} if is_bare else {})
        data["faster"] = [_entry_from_json(each) for each in data["faster"]]
        data["fallback"] = _from_json(SessionSpec, data["fallback"])
        if data.get("interface") is not None:
            data["interface"] = _from_json(Interface, data["interface"])
        manifest = _from_json(cls, data)
        for spec in manifest._specs():
            _check_spec(spec)
        return manifest

    def _specs(self) -> list[SessionSpec]:
        entries = Entry(self.fingerprint, self.session, self.segments), *self.faster
        return [self.fallback, *(spec for each in entries for spec in each.all_specs)]

    def _paths(self) -> list[str]:
        own = (path for spec in self._specs() for path in (spec.model, spec.library or ""))
        return [
            *own,
            *self.stages,
            *self.files,
            *self.carried,
            self.answers,
            self.source_path or "",
        ]


def listed_files(manifests: Iterable[Manifest]) -> dict[str, str]:
    """The digest of each file of a bundle, but for its manifest."""
    return dict(sorted(pair for each in manifests for pair in each.files.items()))


def write_manifests(bundle: Path, manifests: Sequence[Manifest]) -> None:
    """Write `manifest.json` for a bundle's graphs."""
    data, *others = each = [dataclasses.asdict(manifest) for manifest in manifests]
    if others:
        common = {key: data[key] for key in ("format_version", "compiler", "target", "fingerprint")}
        data = common | {"models": each, "files": listed_files(manifests)}
    (bundle / MANIFEST).write_text(json.dumps(data, indent=2) + "\n", encoding="utf-8")


def with_paths(value: Any, moved: Mapping[str, str]) -> Any:
    """A manifest's JSON, with new paths for the files that have `moved`."""
    if isinstance(value, dict):
        return {
            moved.get(key, key): each if key in _NAME_FIELDS else with_paths(each, moved)
            for key, each in value.items()
        }
    if isinstance(value, list):
        return [with_paths(each, moved) for each in value]
    return moved.get(value, value)


def lacking_features(specs: Iterable[SessionSpec]) -> list[str]:
    """What `specs` need of the CPU, beyond a fingerprint, and do not find in this one."""
    needs = sorted({need for spec in specs for need in spec.needs})
    return [f"it needs {need}, which this CPU lacks" for need in needs if lacks(need)]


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
    """Format 1 has no `faster`: what was built for one kind of CPU is at its top level.

    Nor does it say which optimisers are sound for its portable graph, so none may run on that.
    """
    data = data | {"fallback": data["fallback"] | {"graph_optimization_level": UNOPTIMISED}}
    if data["fingerprint"]["provider"] != CPU_PROVIDER:
        return data | {"faster": []}
    has_session = data["session"]["model"] != PORTABLE
    # The optimisers of a later version would do what no compile has verified.
    is_finished = data["session"].get("graph_optimization_level", UNOPTIMISED) == UNOPTIMISED
    entry = data | {
        "oldest_onnxruntime": data["fingerprint"]["onnxruntime"] if is_finished else None
    }
    return data | {"session": data["fallback"], "segments": [], "faster": [entry] * has_session}


def _entry_from_json(data: dict[str, Any]) -> Entry:
    segments = [
        _from_json(SegmentSpec, {**each, "session": _from_json(SessionSpec, each["session"])})
        for each in data.get("segments", [])
    ]
    is_segmented = data["session"] is None and segments
    session = None if is_segmented else _from_json(SessionSpec, data["session"])
    fingerprint = _from_json(Fingerprint, data["fingerprint"])
    parts = {"fingerprint": fingerprint, "session": session, "segments": segments}
    return _from_json(Entry, data | parts)


def _from_json(kind: type[T], data: dict[str, Any]) -> T:
    types = typing.get_type_hints(kind)
    given = {name: value for name, value in data.items() if name in types}
    for name, value in given.items():
        if not _is_instance(value, types[name]):
            raise ValueError(f"{name} cannot be {reprlib.repr(value)}")
    return kind(**given)


def _is_instance(value: Any, kind: Any) -> bool:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is list:
        return type(value) is list and all(_is_instance(each, parts[0]) for each in value)
    if origin is dict:
        return type(value) is dict and all(_is_instance(v, parts[1]) for v in value.values())
    return any(_is_instance(value, part) for part in parts) if parts else type(value) is kind


def _check_spec(spec: SessionSpec) -> None:
    """Raise `ValueError` for what has the right type, and yet cannot be opened."""
    faults = {
        "graph_optimization_level": spec.graph_optimization_level not in _LEVELS,
        "providers": not spec.providers,
        "provider_options": len(spec.provider_options) != len(spec.providers),
        "threads": not 0 <= (spec.threads or 0) < 2**31,
        "reserve_bytes": spec.reserve_bytes < 0,
    }
    for name in filter(faults.get, faults):
        raise ValueError(f"{name} cannot be {reprlib.repr(getattr(spec, name))}")
