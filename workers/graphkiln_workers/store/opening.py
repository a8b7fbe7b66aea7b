"""Opening the object store: a folder, or a bucket of S3."""

import contextlib
import os
from datetime import timedelta
from pathlib import Path

from obstore.exceptions import BaseError as StoreError
from obstore.store import LocalStore, ObjectStore, S3Store

from graphkiln.errors import Code, GraphkilnError, explaining, explaining_os
from graphkiln_workers.settings import Settings
from graphkiln_workers.store.names import EVERYONE, FORMAT

STORE_FOLDER = "store"


def open_store(settings: Settings) -> tuple[ObjectStore, Path | None]:
    """The store, and its folder if it is one. S3's endpoint and credentials come from `AWS_*`."""
    if settings.store_url is None:
        folder = settings.folder(STORE_FOLDER)
        _claim(folder / FORMAT)
        return LocalStore(folder), folder
    what = "setting store_url (GRAPHKILN_STORE_URL)"
    with explaining(Code.INVALID_SETTINGS, what, StoreError, ValueError):
        store = S3Store.from_url(
            settings.store_url,
            client_options={
                # The default would cut off the download of a large blob after 30 seconds.
                "timeout": timedelta(hours=6),
                "read_timeout": timedelta(seconds=30),
                "connect_timeout": timedelta(seconds=5),
                # With options of our own, obstore no longer reads this variable.
                "allow_http": os.environ.get("AWS_ALLOW_HTTP", "").lower() in ("1", "true", "yes"),
            },
            retry_config={"max_retries": 4, "retry_timeout": timedelta(seconds=20)},
        )
    return store, None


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
