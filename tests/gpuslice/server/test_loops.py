"""A loop outlives its errors, and one that has stopped working fails the liveness probe."""

import logging
import queue
import threading
import time
import urllib.error
import urllib.request

import pytest

from gpuslice import errors
from gpuslice.server import addresses, healthz, loops


@pytest.fixture(autouse=True)
def own_loops(monkeypatch):
    monkeypatch.setattr(loops, "_started", set())


class Script:
    """A step that raises what it is given. Once `run` returns, the next step has begun and hangs."""

    def __init__(self):
        self.stopped = threading.Event()
        self.outcomes, self.begun = queue.SimpleQueue(), threading.Semaphore(0)
        self.loop = loops.Loop("counting", self.step, self.stopped, every=0).start()
        self.begun.acquire()

    def step(self):
        self.begun.release()
        if error := self.outcomes.get():
            raise error

    def run(self, *outcomes):
        """Gives a time at which the loop counts as dead, unless one of these steps showed it alive."""
        deadline = time.monotonic() + loops.DEAD_AFTER_SECONDS
        for outcome in outcomes:
            self.outcomes.put(outcome)
            self.begun.acquire()
        return deadline


@pytest.fixture
def script():
    script = Script()
    yield script
    script.stopped.set()
    script.outcomes.put(None)


def test_a_problem_is_logged_when_it_appears_and_not_at_each_step(script, caplog):
    script.run(
        errors.UserError("forbidden"), errors.UserError("forbidden"), None, errors.UserError("forbidden")
    )
    logged = [record.message for record in caplog.records if record.message.startswith("counting")]
    assert logged == ["counting failed, and will be tried again: forbidden"] * 2


def test_a_bug_is_logged_with_its_traceback_and_the_loop_goes_on(script, caplog):
    assert loops.liveness_failure(script.run(KeyError("card"), None)) is None
    (record,) = (record for record in caplog.records if record.message.startswith("counting"))
    assert (record.levelno, record.exc_info[0]) == (logging.ERROR, KeyError)


def test_an_outage_of_the_api_server_is_no_reason_for_a_restart(script):
    assert loops.liveness_failure(script.run(errors.UserError("no answer"))) is None


@pytest.mark.parametrize("outcomes", [[], [KeyError("card")]], ids=["hangs", "keeps meeting a bug"])
def test_a_loop_that_does_no_work_for_too_long_is_dead(script, outcomes):
    deadline = script.run(*outcomes)
    assert loops.liveness_failure() is None
    assert loops.liveness_failure(deadline) == "these loops have stopped working: counting"


def test_a_stopped_loop_is_not_dead(script):
    script.stopped.set()
    assert loops.liveness_failure(script.run()) is None


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_loop_whose_thread_has_ended_fails_the_liveness_probe(script):
    server = healthz.serve(addresses.Address("127.0.0.1", 0), lambda: None)
    url = f"http://127.0.0.1:{server.server_address[1]}/healthz"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert direct.open(url).read() == b"ok\n"

    script.outcomes.put(SystemExit())
    script.loop._thread.join()
    with pytest.raises(urllib.error.HTTPError) as refused:
        direct.open(url)
    assert (refused.value.code, refused.value.read()) == (
        503,
        b"these loops have stopped working: counting\n",
    )
    server.shutdown()
