"""What a compilation's id and a hosted model's name look like."""

import re

from graphkiln.errors import invalid_request


def is_id(text: str) -> bool:
    return re.fullmatch("[0-9a-f]{32}", text) is not None


def is_name(text: str) -> bool:
    return re.fullmatch(r"\w[\w.-]{0,127}", text, re.ASCII) is not None and not is_id(text)


def check_name(text: str) -> None:
    if not is_name(text):
        rule = "up to 128 letters, digits, '_', '.' and '-', and not like a compilation's id"
        raise invalid_request(f"a name is {rule}; not {text[:200]!r}")
