"""A built session as a value: its files, how to open them, and what building them found out."""

import functools
import hashlib
import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from graphkiln.backend.native.printer import Source
from graphkiln.backend.native.summary import Summary
from graphkiln.ir.digest import structure_digest
from graphkiln.report import BudgetRecord
from graphkiln.rewrite.trace import Trace
from graphkiln.runtime.manifest import SESSION_FOLDER, SessionSpec, digest_of


class OwnFolder:
    """A new folder in `work`, which is deleted when nothing refers to this object any more."""

    def __init__(self, work: Path) -> None:
        self.path = Path(tempfile.mkdtemp(dir=work))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


def add_library(folder: Path, file: Path) -> str:
    """Copy a shared library into an artifact's folder, and return its path there.

    It is named by its contents, since a process loads each path only once.
    """
    name = f"{SESSION_FOLDER}kernels-{digest_of(file)[-16:]}{file.suffix}"
    (folder / SESSION_FOLDER).mkdir(exist_ok=True)
    shutil.copyfile(file, folder / name)
    return name


@dataclass(frozen=True)
class Artifact:
    """Sessions that run in order; usually one, of the whole model.

    Its graphs, weights and libraries lie in `folder` at the paths that they will have in a bundle.
    """

    home: OwnFolder
    specs: Sequence[SessionSpec]
    sources: Sequence[int] = ()
    """For each spec, the index of the graph that it is made from."""
    trace: Trace = field(default_factory=Trace)
    """The rules that fired."""
    kernels: Summary = field(default_factory=Summary)
    """Our own kernels in it, and why the other nodes have none."""
    kernel_sources: Sequence[Source] = ()
    """Those kernels. The folder has their library for this host alone."""
    budgets: Sequence[BudgetRecord] = ()
    lowest_budget: int | None = None
    """If the memory budget is not met: the lowest that would be."""
    dumps: Mapping[str, str] = field(default_factory=dict)
    """Texts for `dump_ir`, by file name."""
    seconds: Mapping[str, float] = field(default_factory=dict)
    """The time of each build step."""

    @property
    def folder(self) -> Path:
        """What the paths in `specs` are relative to."""
        return self.home.path

    @property
    def graphs(self) -> list[Path]:
        """The file of each spec."""
        return [self.folder / spec.model for spec in self.specs]

    @functools.cached_property
    def key(self) -> str:
        """Equal for artifacts of one model that do the same work in the same way.

        It covers the graphs with their attributes, the libraries, and the options that act on load.
        Large weights follow from the model and from these, so they count by type and shape alone.
        """
        parts: list[object] = []
        for spec, graph in zip(self.specs, self.graphs, strict=True):
            library = spec.library and digest_of(self.folder / spec.library)
            parts += spec, library, structure_digest(graph, lambda _: True)
        return hashlib.sha256(repr(parts).encode()).hexdigest()
