"""Where things are kept. Every Redis key and blob path starts with a format version and a tenant.

A change to the layout or the contents of any of them needs a new `FORMAT`.
"""

import hashlib
import json

FORMAT = "v1"

DEFAULT_TENANT = "default"
# Stands in for the tenant in what serves them all: workers, queues and counters.
EVERYONE = "_all"


def redis_key(tenant: str, *parts: str) -> str:
    return ":".join(["graphkiln", FORMAT, tenant, *parts])


def store_path(tenant: str, *parts: str) -> str:
    return "/".join([FORMAT, tenant, *parts])


def hashed(*values: object) -> str:
    """Name some JSON values by their hash, so that no caller's text gets into a key or a path."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
