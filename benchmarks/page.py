"""Put the tables of a run into the manual's page of benchmarks."""

import re
from collections.abc import Mapping

_PLACE = re.compile(r"^(<!-- make bench: (.+) -->\n)(?:\|.*\n)*", re.MULTILINE)


def fill(page: str, tables: Mapping[str, str]) -> str:
    """Replace the table under each comment that names one.

    The page and the run must have the same tables, so that no figure of an earlier run stays.
    """
    places = {title for _, title in _PLACE.findall(page)}
    if odd := sorted(places ^ tables.keys()):
        raise ValueError(f"the page and the run do not both have these tables: {odd}")
    return _PLACE.sub(lambda place: place[1] + tables[place[2]], page)
