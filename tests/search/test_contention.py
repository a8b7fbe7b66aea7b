"""Other processes are made to share one core with this one. No test depends on its speed."""

import concurrent.futures
import hashlib
import sys
import time

import pytest

from graphkiln.search import contention
from graphkiln.search.timing import Length, Timer, rounds
from tests import crowding

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts the waits")
LENGTH = Length(range(5, 5), 0, 0.005)
BYTES = bytes(1 << 20)


@pytest.fixture
def crowded():
    with crowding.crowded([0], rivals=3):
        yield


def work(seconds=0.01):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        hashlib.sha256(BYTES[:4096])


def test_time_spent_waiting_for_a_core_is_not_counted(crowded):
    started = time.perf_counter()
    counted = contention.seconds_of(work, 10)
    assert 0.1 <= counted < (time.perf_counter() - started) / 2
    assert contention.is_busy()


def test_a_race_of_one_thread_holds_up(crowded):
    race = rounds([lambda: work(0.02), work], LENGTH)
    assert race.is_judged
    assert race.speed_up == pytest.approx(2, rel=0.25)


def test_a_race_of_several_threads_is_repeated_on_one_and_not_judged(crowded):
    opened = []
    with concurrent.futures.ThreadPoolExecutor(2) as pool:

        def runner(threads=None):
            opened.append(threads)
            return work if threads == 1 else lambda: list(pool.map(work, [0.005] * 2))

        race = Timer().once(runner, runner, LENGTH)
    assert (race.is_judged, opened) == (False, [None, None, 1, 1])


def test_runs_that_are_too_short_to_share_are_judged_on_one_thread(crowded):
    with concurrent.futures.ThreadPoolExecutor(2) as pool:

        def runner(threads=None):
            return (
                (lambda: work(1e-5)) if threads == 1 else lambda: list(pool.map(work, [0.005] * 2))
            )

        assert Timer().once(runner, runner, LENGTH).is_judged


def test_a_search_that_had_to_guess_is_remembered(crowded):
    timer = Timer()
    assert not timer.has_guessed
    timer.check_load()
    assert timer.has_guessed
