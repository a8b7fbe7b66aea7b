"""The check on file paths that come from the other side of a connection."""

import re
from collections.abc import Iterable

_MAX_NAME_BYTES = 255
_MAX_PATH_BYTES = 512


def find_fault(paths: Iterable[str]) -> str | None:
    """Say why these files cannot all be written inside one folder, or return None if they can."""
    files: set[str] = set()
    folders: set[str] = set()
    for path in paths:
        if reason := _fault(path):
            return f"the path {path[:200]!r} {reason}"
        if path in files:
            return f"the path {path!r} is given twice"
        files.add(path)
        folders.update(path[: slash.start()] for slash in re.finditer("/", path))
    if clashes := files & folders:
        return f"the path {min(clashes)!r} is both a file and a folder"
    return None


def _fault(path: str) -> str | None:
    names = path.split("/")
    if re.search(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", path):
        return "has a control character or is not valid text"
    if "\\" in path:
        return "has a backslash: separate folders with '/'"
    if re.match(r"/|[A-Za-z]:", path):
        return "is absolute: it must be relative to the model's folder"
    if ".." in names:
        return "leaves the model's folder"
    if "" in names or "." in names:
        return "has an empty or '.' part"
    if len(path.encode()) > _MAX_PATH_BYTES:
        return f"is longer than {_MAX_PATH_BYTES} bytes"
    if any(len(name.encode()) > _MAX_NAME_BYTES for name in names):
        return f"has a name longer than {_MAX_NAME_BYTES} bytes"
    return None
