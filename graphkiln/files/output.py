"""Put a result where it was asked for: whole or not at all, and over no other file."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from graphkiln import scratch
from graphkiln.errors import Code, GraphkilnError, explaining_os, invalid_options
from graphkiln.files import replacing
from graphkiln.options import Options
from graphkiln.pattern_format.files import load as load_patterns
from graphkiln.runtime.manifest import DUMPS, MANIFEST, PORTABLE, REPORT, SESSION, files_in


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
    """Yield an empty folder for a result, and move that to `out` if no error is raised.

    Of several processes that write to one place, the last to finish has its result there.
    """
    is_graph, what = options.emit == "graph", f"cannot write {str(out)!r}"
    with contextlib.ExitStack() as held:
        with explaining_os(Code.INVALID_OUTPUT, what), contextlib.ExitStack() as turn:
            place = out.resolve()
            # On the same file system, so that the last steps only rename.
            near = next(folder for folder in (place, *place.parents) if folder.is_dir())
            if is_graph:
                _check_graph_path(out, source)
            elif near == place:
                turn.enter_context(scratch.lock(place, MANIFEST))
                _check_bundle_path(out, source, [MANIFEST, PORTABLE, REPORT, SESSION])
            elif place.is_file():
                raise _refuse(out, "it is a file, and a bundle is a folder")
            for parent in near.parents:  # An earlier run may have found fewer of the folders.
                scratch.sweep(parent)
            staging = held.enter_context(scratch.scratch_folder(near))
            (folder := staging / "result").mkdir()
        yield folder
        with explaining_os(Code.INVALID_OUTPUT, what):
            place.parent.mkdir(parents=True, exist_ok=True)
            if is_graph:
                with scratch.lock(place.parent, place.name):
                    _install_graph(folder, place, source)
            elif not _install_as_new(folder, place):
                with scratch.lock(place, MANIFEST):
                    _check_bundle_path(out, source, files_in(folder))
                    replacing.replace_bundle(folder, place, staging)


def _refuse(out: Path, reason: str) -> GraphkilnError:
    return GraphkilnError(Code.INVALID_OUTPUT, f"cannot write {str(out)!r}: {reason}")


def _is_source(path: Path, source: Path | None) -> bool:
    return source is not None and path.exists() and source.exists() and path.samefile(source)


def _check_graph_path(out: Path, source: Path | None) -> None:
    if out.is_dir():
        raise _refuse(out, "it is a folder")
    if _is_source(out, source):
        raise _refuse(out, "it is the model itself; choose another path")


def _check_bundle_path(out: Path, source: Path | None, files: list[str]) -> None:
    own = replacing.own_files(out)
    for name in (*files, *own):
        if _is_source(out / name, source):
            raise _refuse(out, f"its {name} is the model itself; choose another folder")
        if name not in own and os.path.lexists(out / name):
            raise _refuse(out, f"it holds a {name} that is not part of a bundle")


def _install_as_new(folder: Path, out: Path) -> bool:
    """Returns False if `out` is there already, perhaps since a moment ago."""
    if out.exists():
        return False
    try:
        folder.rename(out)
    except OSError:
        if not out.is_dir():
            raise
        return False
    return True


def _is_data_of(model: Path | None, data: Path) -> bool:
    from graphkiln.ir.external import data_files

    try:
        return model is not None and any(map(data.samefile, data_files(model).values()))
    except GraphkilnError:
        return False


def _install_graph(folder: Path, out: Path, source: Path | None) -> None:
    from graphkiln.ir.save import data_path

    model, data = folder / PORTABLE, data_path(out)
    was_cut_off = bool(replacing.data_stand_ins(out))
    if data.exists() and (data_path(model).exists() or was_cut_off):
        if _is_data_of(source, data):
            raise _refuse(data, "the model itself needs it; choose another path")
        if not was_cut_off and not _is_data_of(out, data):
            raise _refuse(data, f"it exists, and is not the data of {out.name}")
    if (folder / DUMPS).exists():
        dumps = out.with_name(f"{out.name}.{DUMPS}")
        dumps.mkdir(exist_ok=True)
        for dump in (folder / DUMPS).iterdir():
            dump.replace(dumps / dump.name)
    replacing.replace_model(model, out, folder.parent)
