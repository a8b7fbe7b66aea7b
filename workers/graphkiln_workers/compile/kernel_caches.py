"""A kernel cache for each tenant, so that no compile writes what another tenant's links in.

The user's own cache, which an image fills, is out of reach of compiles. A tenant's takes copies of
what that has, and keeps what the tenant's compiles add.
"""

import contextlib
import shutil
from pathlib import Path

from graphkiln.scratch import scratch_folder
from graphkiln_workers.process.children import usual_cache_home
from graphkiln_workers.store.names import hashed

# The C compiler's parsed sources are most of its cache, and serve only to build the rest.
_NOT_COPIED = "z", "tmp"


def home_for(tenant: str, cache_home: Path) -> Path:
    """The `XDG_CACHE_HOME` of the tenant's compiles, which lies in the worker's `cache_home`."""
    home = cache_home / "graphkiln" / "tenants" / hashed(tenant)
    (own := home / "graphkiln").mkdir(mode=0o700, parents=True, exist_ok=True)
    with contextlib.suppress(OSError, RuntimeError):  # What is missing is compiled.
        _top_up(own, usual_cache_home() / "graphkiln")
    return home


def _top_up(own: Path, shared: Path) -> None:
    present = {path.name for path in own.iterdir()}
    missing = [
        path
        for path in shared.iterdir()
        if path.name not in present and (path.suffix == ".o" or path.name == "zig")
    ]
    if missing:
        # Out of the reach of the tenant's compiles on other workers, which see each entry whole.
        with scratch_folder(own.parents[1]) as scratch:
            for path in sorted(missing):
                if path.is_dir():
                    ignore = shutil.ignore_patterns(*_NOT_COPIED)
                    shutil.copytree(path, scratch / path.name, ignore=ignore)
                else:
                    shutil.copyfile(path, scratch / path.name)
                (scratch / path.name).rename(own / path.name)
