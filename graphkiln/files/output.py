"""Put a result where it was asked for: whole or not at all, and over no other file."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from graphkiln.errors import Code, GraphkilnError, explaining_os, invalid_options
from graphkiln.options import Options
from graphkiln.pattern_format.files import load as load_patterns
from graphkiln.runtime.manifest import (
    DUMPS,
    MANIFEST,
    PORTABLE,
    REPORT,
    SESSION,
    Manifest,
    files_in,
)


def with_patterns_read(values: Mapping[str, Any]) -> dict[str, Any]:
    """Options hold no paths, so files of patterns are read on the caller's side."""
    given = values.get("patterns", ())
    given = [given] if isinstance(given, str | os.PathLike) else given
    if not isinstance(given, list | tuple):
        return dict(values)
    lists = (
        load_patterns(each) if isinstance(each, str | os.PathLike) else [each] for each in given
    )
    return {**values, "patterns": [pattern for each in lists for pattern in each]}


def options_for(out: Path, values: Mapping[str, Any]) -> Options:
    """Parse options. An output path that ends in `.onnx` asks for the portable graph alone."""
    emit = "graph" if out.suffix.lower() == ".onnx" else "bundle"
    if out.suffix.lower() == ".zip":
        raise _refuse(out, "a bundle is a folder; leave out the .zip")
    options = Options.parse({"emit": emit, **with_patterns_read(values)})
    if options.emit != emit:
        need = "must end" if options.emit == "graph" else "must not end"
        raise invalid_options(f"with emit={options.emit!r} the output path {need} in .onnx")
    return options


@contextlib.contextmanager
def installed(out: Path, options: Options, source: Path | None = None) -> Iterator[Path]:
    """Yield an empty folder for a result, and move that to `out` if no error is raised."""
    is_graph = options.emit == "graph"
    with explaining_os(Code.INVALID_OUTPUT, f"cannot write {str(out)!r}"):
        place = out.resolve()
        if is_graph:
            _check_graph_path(out, source)
        else:
            _check_bundle_path(out, source, [MANIFEST, PORTABLE, REPORT, SESSION])
        # On the same file system, so that the last step only renames.
        near = next(folder for folder in (place, *place.parents) if folder.is_dir())
        scratch = Path(tempfile.mkdtemp(prefix=".graphkiln-", dir=near))
    try:
        folder = scratch / "result"
        folder.mkdir()
        yield folder
        with explaining_os(Code.INVALID_OUTPUT, f"cannot write {str(out)!r}"):
            place.parent.mkdir(parents=True, exist_ok=True)
            if is_graph:
                _install_graph(folder, place, source)
            else:
                _check_bundle_path(out, source, files_in(folder))
                _install_bundle(folder, place)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _refuse(out: Path, reason: str) -> GraphkilnError:
    return GraphkilnError(Code.INVALID_OUTPUT, f"cannot write {str(out)!r}: {reason}")


def _is_source(path: Path, source: Path | None) -> bool:
    return source is not None and path.exists() and source.exists() and path.samefile(source)


def _check_graph_path(out: Path, source: Path | None) -> None:
    if out.is_dir():
        raise _refuse(out, "it is a folder")
    if _is_source(out, source):
        raise _refuse(out, "it is the model itself; choose another path")


def _own_files(bundle: Path) -> set[str]:
    """The files of the bundle that is already in this folder, if there is one."""
    try:
        return {MANIFEST, *Manifest.read(bundle).files}
    except GraphkilnError:
        return set()


def _check_bundle_path(out: Path, source: Path | None, files: list[str]) -> None:
    if out.exists() and not out.is_dir():
        raise _refuse(out, "it is a file, and a bundle is a folder")
    own = _own_files(out)
    for name in (*files, *own):
        if _is_source(out / name, source):
            raise _refuse(out, f"its {name} is the model itself; choose another folder")
        if name not in own and (out / name).exists():
            raise _refuse(out, f"it holds a {name} that is not part of a bundle")


def _install_bundle(folder: Path, out: Path) -> None:
    if not out.exists():
        folder.rename(out)
        return
    # The folder itself stays: it may be a mount, or hold files that the user put beside the bundle.
    new = files_in(folder)
    for name in new:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
    for name in sorted(_own_files(out), key=lambda name: name != MANIFEST):
        (out / name).unlink(missing_ok=True)
    for name in sorted(new, key=lambda name: name == MANIFEST):
        (folder / name).replace(out / name)


def _is_data_of(model: Path | None, data: Path) -> bool:
    from graphkiln.ir.external import data_files

    try:
        return model is not None and any(map(data.samefile, data_files(model).values()))
    except GraphkilnError:
        return False


def _install_graph(folder: Path, out: Path, source: Path | None) -> None:
    from graphkiln.ir.save import data_path, point_at_data_file

    model = folder / PORTABLE
    if data_path(model).exists():
        if data_path(out).exists():
            if _is_data_of(source, data_path(out)):
                raise _refuse(data_path(out), "the model itself needs it; choose another path")
            if not _is_data_of(out, data_path(out)):
                raise _refuse(data_path(out), f"it exists, and is not the data of {out.name}")
        point_at_data_file(model, data_path(out).name)
        data_path(model).replace(data_path(out))
    if (folder / DUMPS).exists():
        dumps = out.with_name(f"{out.name}.{DUMPS}")
        dumps.mkdir(exist_ok=True)
        for dump in (folder / DUMPS).iterdir():
            dump.replace(dumps / dump.name)
    model.replace(out)
