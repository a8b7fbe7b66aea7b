"""A built session as a value: its files, how to open them, and what building them found out."""

import functools
import hashlib
import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from graphkiln.backend.native.summary import Summary
from graphkiln.ir.digest import structure_digest
from graphkiln.report import BudgetRecord
from graphkiln.rewrite.trace import Trace
from graphkiln.runtime.manifest import UNOPTIMISED, SessionSpec, digest_of


class OwnFolder:
    """A new folder in `work`, which is deleted when nothing refers to this object any more."""

    def __init__(self, work: Path) -> None:
        self.path = Path(tempfile.mkdtemp(dir=work))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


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
            if spec.graph_optimization_level == UNOPTIMISED:
                spec = replace(spec, disabled_optimizers=[])
            library = spec.library and digest_of(self.folder / spec.library)
            parts += spec, library, structure_digest(graph, lambda _: True)
        return hashlib.sha256(repr(parts).encode()).hexdigest()
