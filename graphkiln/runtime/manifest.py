"""`manifest.json`: what is in a bundle, and how to open its session."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any, Self, TypeVar

from graphkiln.errors import Code, GraphkilnError, one_line
from graphkiln.runtime.host import Fingerprint
from graphkiln.runtime.providers import CPU_PROVIDER

FORMAT_VERSION = 1

MANIFEST = "manifest.json"
PORTABLE = "model.onnx"
REPORT = "report.json"
SESSION_FOLDER = "session/"
SESSION = f"{SESSION_FOLDER}model.onnx"
STAGES = "segments"
DUMPS = "ir"

T = TypeVar("T")


@dataclass(frozen=True)
class SessionSpec:
    """A graph in the bundle, with the ONNX Runtime options that it must be opened with."""

    model: str
    graph_optimization_level: str
    providers: list[str]
    provider_options: list[dict[str, str]]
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
class Manifest:
    """A bundle's table of contents."""

    format_version: int
    compiler: str
    target: str
    fingerprint: Fingerprint
    session: SessionSpec | None
    """For a host that matches the fingerprint. None if only `segments` honour the placement."""
    fallback: SessionSpec
    """For any other host: the portable graph."""
    files: dict[str, str]
    """The digest of every other file, by its path."""
    interface: Interface | None = None
    segments: list[SegmentSpec] = field(default_factory=list)
    """The same computation in several sessions, in dependency order; or else nothing."""
    stages: list[str] = field(default_factory=list)
    """The portable graph as standalone files, in order, if they were asked for."""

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
            data["fingerprint"] = _from_json(Fingerprint, data["fingerprint"])
            data["fallback"] = _from_json(SessionSpec, data["fallback"])
            data["segments"] = [
                _from_json(
                    SegmentSpec, {**each, "session": _from_json(SessionSpec, each["session"])}
                )
                for each in data.get("segments", [])
            ]
            if data["session"] is not None or not data["segments"]:
                data["session"] = _from_json(SessionSpec, data["session"])
            if data.get("interface") is not None:
                data["interface"] = _from_json(Interface, data["interface"])
            manifest = _from_json(cls, data)
            specs = [manifest.session, manifest.fallback, *(s.session for s in manifest.segments)]
            paths = [*(spec.model for spec in specs if spec), *manifest.stages, *manifest.files]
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


def _from_json(kind: type[T], data: dict[str, Any]) -> T:
    known = getattr(kind, "__dataclass_fields__")  # noqa: B009
    return kind(**{name: value for name, value in data.items() if name in known})
