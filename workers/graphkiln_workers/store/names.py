"""Where things are kept. Every Redis key and blob path starts with a format version and a tenant.

A change after which any that are stored would be misread needs a new `FORMAT`.
"""

import hashlib
import json
import re

FORMAT = "v1"

DEFAULT_TENANT = "default"
# Stands in for the tenant in what serves them all: workers, queues and counters.
EVERYONE = "_all"
# What the store keeps for a tenant. While a file is being written, its name has `#N` added.
_TENANT_FILES = (
    "blobs/sha256/{xx}/{hash}",
    "(results|graphs|tunings)/{xx}/{hash}[.]json",
    "requests/{xx}/{hash}[.][0-9a-f]+[.]json",
    "built/{hash}",
    "incoming/[0-9a-f]{{32}}",
    "parts/{hash}/[0-9]+",
    "(models|keys)/[^/]+[.]json",
    "(accepted|ended)/[0-9a-f]{{32}}[.]json",
    "offers/{hash}[.]json",
)
_OWN_PATH = re.compile(
    f"{FORMAT}/(?![.][.]?/)[^/]+/({'|'.join(_TENANT_FILES)})(#[0-9]+)?".format(
        xx="[0-9a-f]{2}", hash="[0-9a-f]{64}"
    )
)


def is_own_path(path: str) -> bool:
    """Whether we name files so. Any other in the store is somebody else's, and is left alone."""
    return _OWN_PATH.fullmatch(path) is not None


def tenant_of(path: str) -> str:
    return path.split("/")[1]


def kind_of(path: str) -> str:
    """The folder of its tenant that a path is in."""
    return path.split("/")[2]


def redis_key(tenant: str, *parts: str) -> str:
    return ":".join(["graphkiln", FORMAT, tenant, *parts])


def store_path(tenant: str, *parts: str) -> str:
    return "/".join([FORMAT, tenant, *parts])


def hashed(*values: object) -> str:
    """Name some JSON values by their hash, so that no caller's text gets into a key or a path."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
