"""Replace a result of several files so that it is whole at every moment, wherever a kill falls.

No system replaces several files at once. So one step puts a complete copy of the new result, the
stand-in, in the old one's place; the files are then replaced unseen; and a second step shows them.

| Result            | Each of the two steps                                                       |
|-------------------|-----------------------------------------------------------------------------|
| bundle            | exchanges the folder with the stand-in                                      |
| bundle, elsewhere | replaces the manifest; the first one points into a stand-in in the folder   |
| model with data   | replaces the model; the first one points at a stand-in for its data file    |

The bundle's folder ends up as the one that it was, since it may be mounted or open somewhere.
Callers hold the result's lock.
"""

import contextlib
import ctypes
import errno
import json
import os
import shutil
import sys
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from graphkiln import scratch
from graphkiln.errors import GraphkilnError
from graphkiln.runtime.manifest import MANIFEST, Manifest, files_in, listed_files, with_paths

_STAND_IN = "stand-in"
# In a manifest that points into a stand-in: the files outside it that are being replaced.
_REPLACING = "replacing"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def own_files(bundle: Path) -> set[str]:
    """The files of the bundle that is already in this folder, if there is one."""
    try:
        listed = listed_files(Manifest.read_all(bundle))
    except GraphkilnError:
        return set()
    further = json.loads((bundle / MANIFEST).read_bytes()).get(_REPLACING, [])
    paths = map(PurePosixPath, further)
    return {MANIFEST, *listed, *(str(p) for p in paths if not p.anchor and ".." not in p.parts)}


def replace_bundle(new: Path, out: Path, staging: Path) -> None:
    """Move the bundle `new` into the folder `out`. `staging` is the scratch folder that has it."""
    old = own_files(out)
    if not _replace_by_exchange(new, out, old, staging):
        _replace_by_manifest(new, out, old, staging)
    for stand_in in scratch.signed_paths(out, _STAND_IN):
        shutil.rmtree(stand_in, ignore_errors=True)


def _replace_by_exchange(new: Path, out: Path, old: set[str], staging: Path) -> bool:
    """Returns False, with nothing changed, if the folder cannot or must not be moved."""
    if sys.platform != "linux":
        return False
    with contextlib.ExitStack() as held:
        try:
            # A file is in both folders at once, by a hard link. A folder cannot be.
            has_folder = any((out / name).is_dir() for name in _other_entries(out, old, staging))
            if has_folder or out.is_mount() or Path.cwd().is_relative_to(out):
                return False
            aside = held.enter_context(scratch.scratch_folder(out.parent)) / _STAND_IN
            shutil.copytree(new, aside)
            for name in (others := _other_entries(out, old, staging)):
                (aside / name).parent.mkdir(parents=True, exist_ok=True)
                os.link(out / name, aside / name, follow_symlinks=False)
            linked = {name: (aside / name).lstat().st_ino for name in others}
            os.chown(aside, out.stat().st_uid, out.stat().st_gid)
            shutil.copystat(out, aside)
            _exchange(aside, out)
        except OSError:
            return False
        moved = aside / new.relative_to(out) if new.is_relative_to(out) else new
        names = set(files_in(moved))
        _move_files(moved, aside, old)
        (moved / MANIFEST).replace(aside / MANIFEST)
        _exchange(aside, out)
        # What another program saved in that moment went into the stand-in.
        for name in _other_entries(aside, names, staging):
            if (aside / name).lstat().st_ino != linked.get(name):
                (aside / name).replace(out / name)
    return True


def _other_entries(folder: Path, own: Collection[str], staging: Path) -> list[str]:
    """What lies among a bundle's files and is not one of them. Other folders are not entered."""
    inner = {str(parent) for name in own for parent in PurePosixPath(name).parents} | {"."}
    paths = [p for name in inner if (folder / name).is_dir() for p in (folder / name).iterdir()]
    names = {path.relative_to(folder).as_posix(): path for path in paths if path != staging.parent}
    return [n for n, p in names.items() if n not in own and (n not in inner or p.is_symlink())]


def _exchange(a: Path, b: Path) -> None:
    if (call := getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)) is None:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    sys.audit("os.rename", a, b, -1, -1)  # As every other rename does.
    if call(_AT_FDCWD, bytes(a), _AT_FDCWD, bytes(b), _RENAME_EXCHANGE):
        raise OSError(code := ctypes.get_errno(), os.strerror(code), str(b))


def _replace_by_manifest(new: Path, out: Path, old: set[str], staging: Path) -> None:
    stand_in, names = scratch.signed_name(_STAND_IN), set(files_in(new)) - {MANIFEST}
    moved = {name: f"{stand_in}/{name}" for name in names}
    fields = with_paths(json.loads((new / MANIFEST).read_bytes()), moved)
    (staging / MANIFEST).write_text(json.dumps(fields | {_REPLACING: sorted(old | names)}))
    shutil.copytree(new, staging / stand_in)
    (staging / stand_in).rename(out / stand_in)
    (staging / MANIFEST).replace(out / MANIFEST)
    _move_files(new, out, old)
    (new / MANIFEST).replace(out / MANIFEST)


def _move_files(new: Path, out: Path, old: set[str]) -> None:
    """Put all files of `new` but its manifest in the place of `old`.

    A program may open a graph by its path, so none ever lies beside the weights of another.
    """
    names = set(files_in(new)) - {MANIFEST}
    weighted = {PurePosixPath(name).parent for name in names if name.endswith(".data")}
    graphs = {n for n in old if n.endswith(".onnx") and PurePosixPath(n).parent in weighted}
    for name in graphs:
        (out / name).unlink(missing_ok=True)
    for name in sorted(names, key=lambda name: name.endswith(".onnx")):
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (new / name).replace(out / name)
    for name in old - names - {MANIFEST}:
        (out / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # A folder that still holds something stays.
            for parent in PurePosixPath(name).parents[:-1]:
                (out / parent).rmdir()


def data_stand_ins(model: Path) -> list[Path]:
    """What a replacement of `model` that was cut off has left. Its data file is then ours."""
    return scratch.signed_paths(model.parent, f"{_STAND_IN} {model.name}")


def replace_model(new: Path, out: Path, staging: Path) -> None:
    """Move the model `new` to `out`, with its data file if it has one."""
    from graphkiln.ir.save import data_path, point_at_data_file

    data = data_path(out)
    if has_data := data_path(new).exists():
        stand_in = out.with_name(scratch.signed_name(f"{_STAND_IN} {out.name}"))
        if out.exists() and data.exists():
            point_at_data_file(first := shutil.copyfile(new, staging / "first"), stand_in.name)
            shutil.copyfile(data_path(new), staging / "data").rename(stand_in)
            first.replace(out)
        else:  # No model reads the data file, so it only has to be marked as ours.
            stand_in.touch()
        point_at_data_file(new, data.name)
        data_path(new).replace(data)
    new.replace(out)
    for stand_in in data_stand_ins(out):
        if not has_data:
            data.unlink(missing_ok=True)
        stand_in.unlink()
