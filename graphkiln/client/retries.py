"""Try again, with growing pauses, what may well work a moment later."""

import math
import random
import time
from collections.abc import Callable
from typing import TypeVar

from graphkiln.client.transport import Link
from graphkiln.errors import Code, GraphkilnError

T = TypeVar("T")

_PASSING = (Code.UNAVAILABLE, Code.RATE_LIMITED, Code.QUEUE_FULL)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 3.0
# Without a timeout. A service that has never answered is more likely a wrong address than away.
_OUTAGE_SECONDS, _FIRST_CONTACT_SECONDS = 60.0, 2.0


def retrying(link: Link, action: Callable[[], T], progress: Callable[[], object] = int) -> T:
    """Run `action` until it works. An outage is over whenever `progress` changes."""
    pause, since, done = _FIRST_PAUSE, None, progress()
    while True:
        try:
            return action()
        except GraphkilnError as error:
            if error.code not in _PASSING:
                raise
            now = time.monotonic()
            if since is None or progress() != done:
                pause, since, done = _FIRST_PAUSE, now, progress()
            patience = _OUTAGE_SECONDS if link.has_answered else _FIRST_CONTACT_SECONDS
            if link.deadline == math.inf and now - since > patience:
                raise
            # Random, so that callers who were cut off together do not come back together.
            time.sleep(max(min(pause * random.uniform(0.5, 1), link.deadline - now), 0))
            if time.monotonic() >= link.deadline:
                message = f"the timeout has passed; the last error: {error.message}"
                raise GraphkilnError(Code.DEADLINE_EXCEEDED, message) from None
            pause = min(2 * pause, _LONGEST_PAUSE)
