"""How a run's tables get into the manual."""

import pytest

from benchmarks import measure
from benchmarks.page import fill

PAGE = """Before.

<!-- make bench: Speed: one -->
| Old |
| --- |
| 1 |

| Written by hand |
"""


def test_a_printed_table_replaces_the_one_under_its_comment(monkeypatch):
    monkeypatch.setattr(measure, "PRINTED", {})
    measure.print_table("Speed: one", ["Model", "Ratio"], [[r"a\1", 1.5]])
    table = "| Model | Ratio |\n| --- | --- |\n| a\\1 | 1.5 |\n"
    assert fill(PAGE, measure.PRINTED) == PAGE.replace("| Old |\n| --- |\n| 1 |\n", table)


@pytest.mark.parametrize(
    ("tables", "odd"), [({}, "Speed: one"), ({"Speed: one": "", "Memory": ""}, "Memory")]
)
def test_no_table_is_left_stale_or_dropped(tables, odd):
    with pytest.raises(ValueError, match=odd):
        fill(PAGE, tables)
