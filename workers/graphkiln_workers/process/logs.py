"""The log: a line of JSON for each record, with the id of the request that caused it."""

import json
import logging
import re
import sys
from contextvars import ContextVar
from datetime import UTC, datetime

from graphkiln_workers.jobs.queue import tidy_log

request_id: ContextVar[str] = ContextVar("request_id", default="")

# Nothing of ours logs these. A library's message, or a caller's text in an error, might.
_SECRETS = re.compile(r"(?<=\bgk_[0-9a-f]{12}_)[\w-]+|(?<=://)[^/\s@]*(?=@)|(?<=password=)[^&\s]+")


class _Formatter(logging.Formatter):
    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        message = _SECRETS.sub("***", super().format(record))
        fields = {"request_id": request_id.get()} if request_id.get() else {}
        fields |= getattr(record, "fields", {})
        if self._as_json:
            return json.dumps(
                {"time": time, "level": record.levelname, "message": message, **fields}
            )
        return " ".join([time, record.levelname, message, *(f"{k}={v}" for k, v in fields.items())])


def start_logging(style: str | None) -> None:
    """Log to standard error, as `json` or `text`; by default as text only on a terminal."""
    handler = logging.StreamHandler()
    handler.addFilter(tidy_log)
    handler.setFormatter(_Formatter(as_json=style == "json" if style else not sys.stderr.isatty()))
    logging.basicConfig(handlers=[handler])
    for package in ("graphkiln_workers", "graphkiln_service"):
        logging.getLogger(package).setLevel(logging.INFO)
