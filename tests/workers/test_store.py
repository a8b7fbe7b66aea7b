"""The store as a program that ends sees it."""

import subprocess
import sys

from tests.service.harness import environment

# The store's thread wakes the loop, and then keeps asking for the interpreter for a while.
LINGERING = """
import asyncio.selector_events as events, threading, time
wake = events.BaseSelectorEventLoop._write_to_self
def linger(loop):
    wake(loop)
    for _ in range(300):
        time.sleep(0.001)
events.BaseSelectorEventLoop._write_to_self = linger
from graphkiln_cli.__main__ import main
main()
"""


def test_a_command_ends_well_though_the_store_has_not_let_go(tmp_path):
    line = [sys.executable, "-c", LINGERING, "keys", "add", "team", "--data-dir", tmp_path]
    assert subprocess.run(line, env=environment()).returncode == 0
