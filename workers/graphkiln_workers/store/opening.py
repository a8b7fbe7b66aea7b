"""Opening the object store: a folder, or a bucket of S3."""

import atexit
import contextlib
import os
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from obstore.exceptions import BaseError as StoreError
from obstore.store import LocalStore, ObjectStore, S3Store

from graphkiln.errors import Code, GraphkilnError, explaining, explaining_os
from graphkiln_workers.settings import Settings
from graphkiln_workers.store.names import EVERYONE, FORMAT
from graphkiln_workers.store.redis_client import IDLE_SECONDS

if TYPE_CHECKING:
    from obstore.store import ClientConfig

STORE_FOLDER = "store"
_SILENCE = timedelta(seconds=30)
# The wait for an answer includes sending the request, so uploads need a longer one.
_PIECE = timedelta(minutes=20)
_EXIT_CHECKS = 200
_PROXY = "proxy_url", "proxy_ca_certificate", "proxy_excludes"


class Opened(NamedTuple):
    """The arguments of a `BlobStore`."""

    store: ObjectStore
    folder: Path | None = None
    for_uploads: ObjectStore | None = None


def open_store(settings: Settings) -> Opened:
    """S3's endpoint and credentials come from `AWS_*`."""
    if settings.store_url is None:
        folder = settings.folder(STORE_FOLDER)
        _claim(folder / FORMAT)
        return Opened(LocalStore(folder), folder)
    if os.environ.get("AWS_PROFILE") and not os.environ.get("AWS_ACCESS_KEY_ID"):
        # Going on would use the host's own role, which is not the one that was asked for.
        advice = 'unset it, or first run: eval "$(aws configure export-credentials --format env)"'
        raise GraphkilnError(Code.INVALID_SETTINGS, f"AWS_PROFILE is not read: {advice}")
    return Opened(_bucket(settings.store_url, _SILENCE), None, _bucket(settings.store_url, _PIECE))


def _bucket(url: str, read_timeout: timedelta) -> S3Store:
    options: dict[str, Any] = {
        # The default would cut off the download of a large blob after 30 seconds.
        "timeout": timedelta(days=7),
        "read_timeout": read_timeout,
        "pool_idle_timeout": timedelta(seconds=IDLE_SECONDS),
        "connect_timeout": timedelta(seconds=5),
        # With options of our own, obstore no longer reads these from the environment.
        "allow_http": os.environ.get("AWS_ALLOW_HTTP", "").lower() in ("1", "true", "yes"),
        **{name: text for name in _PROXY if (text := os.environ.get(f"AWS_{name.upper()}"))},
    }
    what = "setting store_url (GRAPHKILN_STORE_URL)"
    with explaining(Code.INVALID_SETTINGS, what, StoreError, ValueError):
        return S3Store.from_url(
            url,
            client_options=cast("ClientConfig", options),
            retry_config={"max_retries": 4, "retry_timeout": timedelta(seconds=20)},
        )


@atexit.register
def _wait_for_callbacks() -> None:
    """obstore's threads call into Python, and one that is still there at the end aborts us."""
    for _ in range(_EXIT_CHECKS):
        if sys._current_frames().keys() <= {thread.ident for thread in threading.enumerate()}:
            return
        time.sleep(0.005)


def _claim(root: Path) -> None:
    """Make the folder that holds the whole store private. Those above it may be the user's."""
    with explaining_os(Code.INVALID_SETTINGS, f"cannot keep a private store in {str(root)!r}"):
        root.mkdir(mode=0o700, exist_ok=True)
        if any(root.iterdir()) and not any([*root.glob(EVERYONE), *root.glob("*/blobs/sha256")]):
            message = f"{str(root)!r} holds files that are not ours: choose another --data-dir"
            raise GraphkilnError(Code.INVALID_SETTINGS, message)
        # Only its owner can close it, and may have chosen to share it with our group.
        status = root.stat()
        if status.st_mode & (0o077 if status.st_uid == os.geteuid() else 0o007):
            root.chmod(0o700)


def explaining_store() -> contextlib.AbstractContextManager[None]:
    """For the operator, who unlike a caller may see the store's own error."""
    return explaining(Code.UNAVAILABLE, "cannot use the store", StoreError, OSError)
