"""A worker in a process of its own. `graphkiln serve` runs this module with the worker's name."""

import secrets
import sys
from collections.abc import Sequence

from graphkiln.errors import Code, GraphkilnError
from graphkiln_workers.backend import open_backend
from graphkiln_workers.process.signals import run_until_signalled
from graphkiln_workers.settings import EMBEDDED_URL, Settings
from graphkiln_workers.worker import work


def new_name() -> str:
    return secrets.token_hex(6)


def run(settings: Settings, name: str, targets: Sequence[str] = ()) -> None:
    url = settings.redis_url
    if url is None or url == EMBEDDED_URL:
        message = "a worker needs the service's Redis: give --redis-url or GRAPHKILN_REDIS_URL"
        raise GraphkilnError(Code.INVALID_SETTINGS, message)

    async def main() -> None:
        async with open_backend(settings, url) as backend:
            await work(backend, settings, name, targets)

    run_until_signalled(main(), settings)


if __name__ == "__main__":
    try:
        run(Settings.load(), sys.argv[1])
    except GraphkilnError as error:
        sys.exit(error.message)
