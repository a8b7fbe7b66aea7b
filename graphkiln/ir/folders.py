"""What a model's folder holds: its graphs, and the other files that an application loads."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from graphkiln.ir import carried, foreign
from graphkiln.ir.external import data_files
from graphkiln.ir.read import TEXT_SUFFIXES, invalid

_USUAL_NAME = "model.onnx"
_OTHER_SUFFIXES = (".safetensors", ".pt", ".pth", ".pt2", ".bin", ".pb", ".h5", ".keras", ".tflite")
# How exporters and hubs name the same graph in another precision, or after an optimiser.
_VARIANT = re.compile(
    r"([._-](quant(ized|ised)?|q?u?int(4|8|16)|b?fp?(16|32)|q[248](f16)?|bnb4|O[1-4]|opt|optimi[sz]ed"
    r"|w[48]a(8|16)|static|dynamic|sim|slim|simplified|avx2|avx512|vnni|arm64))+$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Folder:
    """A lone file counts as a folder with one graph and nothing else."""

    root: Path
    given: Path
    """What errors call it."""
    graphs: Mapping[str, Path]
    """By the name that `load_session` knows each by."""
    carried: Sequence[Path] = ()
    warnings: Sequence[str] = field(default_factory=list)

    @classmethod
    def of_file(cls, path: Path) -> "Folder":
        """That of a model's file."""
        return cls(path.parent, path, {path.stem: path})

    @classmethod
    def read(cls, root: Path, given: Path) -> "Folder":
        """Find its graphs and its other files.

        A folder with one graph and no configuration may be anything, such as a working directory,
        so none of its other files is taken.
        """
        files = list(_files(root, with_bundles=False))
        if not any(file.suffix.lower() == ".onnx" for file in files):
            files = list(_files(root, with_bundles=True))
        graphs = _named(_graphs(files, root, given), given)
        own = list(graphs.values())
        others = [
            file
            for file in files
            if file.suffix.lower() == ".onnx"
            and _without_variant(file).name not in {_without_variant(graph).name for graph in own}
        ]
        warnings = [f"not compiled: {carried.listed(others, root)}"] if others else []
        names = {file.name for file in files if file.parent == root}
        if len(own) == 1 and names.isdisjoint(carried.CONFIGURATIONS):
            return cls(root, given, graphs)
        taken, left = carried.choose(files, root, own)
        return cls(root, given, graphs, taken, warnings + left)

    @property
    def first(self) -> Path:
        """The first graph."""
        return next(iter(self.graphs.values()))

    @property
    def is_plain(self) -> bool:
        """Whether it is no more than one graph."""
        return len(self.graphs) == 1 and not self.carried

    def place(self, file: Path) -> str:
        """The path of one of its files within it."""
        return file.relative_to(self.root).as_posix()

    def sole(self) -> Path:
        """Its graph, for a use that takes only one."""
        if len(self.graphs) > 1:
            raise _several(list(self.graphs.values()), self.root, self.given)
        return self.first

    def files(self) -> dict[str, Path]:
        """All that a compile reads, by place."""
        found = {self.place(file): file for file in (*self.graphs.values(), *self.carried)}
        for graph in self.graphs.values():
            found |= {self.place(graph.parent / p): file for p, file in data_files(graph).items()}
        return found


def _files(folder: Path, *, with_bundles: bool) -> Iterator[Path]:
    """Without hidden ones. A link to a folder counts as a file. Bundles are earlier results."""
    for parent, folders, names in os.walk(folder):
        visible = (name for name in folders if not name.startswith((".", "__MACOSX")))
        folders[:] = sorted(
            name for name in visible if with_bundles or not _is_bundle(Path(parent, name))
        )
        links = [name for name in folders if Path(parent, name).is_symlink()]
        yield from (Path(parent, n) for n in sorted(names + links) if not n.startswith("."))


def _is_bundle(folder: Path) -> bool:
    with contextlib.suppress(OSError), (folder / "manifest.json").open("rb") as file:
        return b'"format_version"' in file.read(64)
    return False


def _graphs(files: list[Path], root: Path, given: Path) -> list[Path]:
    """Of those nearest the top: the ones with the usual name, or else all but the variants."""
    found = [file for file in files if file.suffix.lower() == ".onnx"]
    found = found or [file for file in files if file.suffix.lower() in TEXT_SUFFIXES]
    if not found:
        for file in files:
            if (
                file.suffix in _OTHER_SUFFIXES
                and file.is_file()
                and (hint := foreign.explain(file))
            ):
                raise invalid(given, f"it holds no .onnx file, but {file.name}: {hint}")
        raise invalid(given, "it holds no .onnx file")
    depth = min(len(file.parts) for file in found)
    found = [file for file in found if len(file.parts) == depth]
    kinds: dict[Path, list[Path]] = {}
    for file in [file for file in found if file.name == _USUAL_NAME] or found:
        kinds.setdefault(_without_variant(file), []).append(file)
    parts = []
    for plain, variants in kinds.items():
        named = [file for file in variants if file.stem == plain.name] or variants
        if len(chosen := [file for file in named if file.parent == plain.parent] or named) > 1:
            raise _several(chosen, root, given)
        parts += chosen
    return parts


def _without_variant(file: Path) -> Path:
    """A folder may be named after the variant too, as in `fp16/model.onnx`."""
    folder = file.parent.parent / _VARIANT.sub("", f"_{file.parent.name}")[1:]
    return folder / (_VARIANT.sub("", file.stem) or file.stem)


def _several(graphs: list[Path], root: Path, given: Path) -> Exception:
    listed = ", ".join(repr(file.relative_to(root).as_posix()) for file in graphs[:8])
    return invalid(given, f"it holds {len(graphs)} models; give one of them: {listed}")


def _named(graphs: list[Path], given: Path) -> dict[str, Path]:
    """By their files' names; or, if they lie apart as `unet/model.onnx` does, their folders'."""
    common, named = Path(os.path.commonpath([each.parent for each in graphs])), dict[str, Path]()
    for graph in graphs:
        *folders, stem = graph.relative_to(common).with_suffix("").parts
        name = ".".join(folders if folders and graph.name == _USUAL_NAME else [*folders, stem])
        if named.setdefault(name, graph) != graph:
            raise invalid(given, f"two of its graphs would both be called {name!r}; rename one")
    return named
