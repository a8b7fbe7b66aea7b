"""Join the bundles of a folder's graphs into one.

ONNX Runtime only finds weights beside their graph, so all graphs of one kind lie in one folder,
with one data file. And they get one native library, since an application may give them all the
same options, which take only one.
"""

import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path, PurePosixPath

from graphkiln.backend.artifact import add_library
from graphkiln.backend.native import toolchain
from graphkiln.backend.native.printer import Source, print_library
from graphkiln.ir.sharing import SharedData, read_located
from graphkiln.runtime.manifest import ANSWERS, DUMPS, PORTABLE, Manifest, digest_of

_DATA = "weights.data"


class Merger:
    """Fills the folder `out`."""

    def __init__(self, out: Path) -> None:
        self._out = out
        self._manifests: list[Manifest] = []
        self._data: dict[PurePosixPath, SharedData] = {}
        self._kernels: dict[str, Source] = {}

    def add(self, bundle: Path, name: str, source_path: str, kernels: Iterable[Source]) -> None:
        """Take in the bundle of one graph, which is used up."""
        manifest, moved = Manifest.read(bundle), {}
        for old in manifest.files:
            path = PurePosixPath(old)
            if path.suffix == ".onnx":
                new = path.with_name(
                    f"{name}.onnx" if path.name == PORTABLE else f"{name}.{path.name}"
                )
                data = self._data.setdefault(
                    new.parent, SharedData(self._out / new.with_name(_DATA))
                )
                data.write(read_located(bundle / old), new.name)
            elif old == ANSWERS or path.parts[0] == DUMPS:
                inner = [f"{name}.npz"] if old == ANSWERS else [name, *path.parts[1:]]
                new = PurePosixPath("answers" if old == ANSWERS else DUMPS, *inner)
                (self._out / new).parent.mkdir(parents=True, exist_ok=True)
                (bundle / old).rename(self._out / new)
            else:
                continue
            moved[old] = str(new)
        self._kernels |= {each.name: each for each in kernels}
        files = dict.fromkeys(moved.values(), "")
        own = replace(manifest.with_paths(moved), name=name, source_path=source_path, files=files)
        self._manifests.append(own)

    def finish(self) -> list[Manifest]:
        """Build the libraries, and give each graph's manifest."""
        isas = {e.fingerprint.isa for m in self._manifests for e in m.faster if e.libraries}
        libraries = {isa: self._library(isa) for isa in sorted(isas)}
        shared = [
            p.relative_to(self._out).as_posix()
            for d in self._data.values()
            if (p := d.path).exists()
        ]
        digests = {path: digest_of(self._out / path) for path in (*shared, *libraries.values())}
        finished = []
        for manifest in self._manifests:
            own = {
                old: libraries[e.fingerprint.isa] for e in manifest.faster for old in e.libraries
            }
            files = {path: digest_of(self._out / path) for path in manifest.files} | digests
            finished.append(replace(manifest.with_paths(own), files=files, shared_data=shared))
        return finished

    def _library(self, isa: str) -> str:
        code = print_library(list(self._kernels.values()))
        with tempfile.TemporaryDirectory(dir=self._out) as work:
            built = toolchain.build_library(code, toolchain.INSTRUCTION_SETS[isa], Path(work))
            return add_library(self._out, built)
