"""Calls to a driver that may hang."""

import threading

from agent.vendors.nvidia import hang_guard
from tests.agent import helpers


def test_an_error_is_the_outcome_of_its_own_key_alone():
    outcomes = hang_guard.Guard("test").call_all(lambda number: 6 // number, [2, 0, 2], timeout=60)
    assert (list(outcomes), outcomes[2], type(outcomes[0])) == ([2, 0], 3, ZeroDivisionError)


def test_a_call_that_hangs_is_neither_repeated_nor_waited_for_until_it_has_returned():
    guard, release, repeats = hang_guard.Guard("test"), threading.Event(), []
    try:
        assert isinstance(guard.call(release.wait, "a", timeout=0), hang_guard.HangError)
        assert isinstance(guard.call(lambda: repeats.append(1), "a", timeout=3600), hang_guard.HangError)
        assert (guard.call(lambda: "other", "b", timeout=60), repeats) == ("other", [])
    finally:
        release.set()
    helpers.until(lambda: not guard.hangs("a"))
    assert guard.call(lambda: "fresh", "a", timeout=60) == "fresh"
