"""What the exports share that are bundles themselves."""

import contextlib
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from graphkiln.errors import Code, GraphkilnError, explaining_os
from graphkiln.files import output
from graphkiln.options import Options
from graphkiln.runtime.manifest import FORMAT_VERSION, MANIFEST, Manifest, listed_files
from graphkiln.tools.inspection import check_digests


@dataclass(frozen=True)
class Exported:
    """Where an export is, and what its user must know."""

    folder: Path
    notes: list[str]


@contextlib.contextmanager
def installed(bundle: Path, out: Path) -> Iterator[tuple[list[Manifest], Path]]:
    """Yield the manifests of a bundle that is whole, and an empty folder that becomes `out`."""
    manifests = [replace(m, format_version=FORMAT_VERSION) for m in Manifest.read_all(bundle)]
    if (out / MANIFEST).exists() and out.samefile(bundle):
        message = f"cannot write {str(out)!r}: it is the bundle itself; choose another folder"
        raise GraphkilnError(Code.INVALID_OUTPUT, message)
    check_digests(bundle, listed_files(manifests))
    with (
        output.installed(out, Options()) as folder,
        explaining_os(Code.INVALID_OUTPUT, f"cannot write {str(out)!r}"),
    ):
        yield manifests, folder


def copy_files(bundle: Path, folder: Path, places: Mapping[str, str]) -> None:
    """Copy files of `bundle` to their new places in `folder`."""
    for old, new in places.items():
        (folder / new).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(bundle / old, folder / new)
