"""The one way to run a loop: on a thread of its own, tried again after an error, and watched for liveness."""

import logging
import threading
import time
from collections.abc import Callable

import tenacity

from gpuslice import errors
from gpuslice.server import logs

log = logging.getLogger(__name__)

# Far longer than any call's timeout, as a restart that cures nothing would only cost pods.
DEAD_AFTER_SECONDS = 300
_BACKOFF = tenacity.wait_exponential(multiplier=0.25, max=2) + tenacity.wait_random(0, 0.25)
_WHEN_OVERLOADED = tenacity.wait_random_exponential(multiplier=1, max=30)
_LONGEST_RETRY_AFTER = 120

_started: set["Loop"] = set()


class Loop:
    """Calls `step` at once and then `every` so many seconds after it returns, until `stopped` is set.

    A `UserError`, such as a refusal by the API server, is logged when it changes. The loop still counts as
    alive, since restarting the process would not help. Any other exception is a bug.
    """

    def __init__(self, name: str, step: Callable[[], object], stopped: threading.Event, every: float) -> None:
        self.name = name
        self.stopped = stopped
        self._step = step
        self._every = every
        self._problems = logs.Problems(log)
        self._worked_at = time.monotonic()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> "Loop":
        self._thread.start()
        _started.add(self)
        return self

    def is_dead(self, now: float) -> bool:
        """Whether its thread has ended, or its step has hung or met a bug for too long."""
        silent = now - self._worked_at > self._every + DEAD_AFTER_SECONDS
        return (silent or not self._thread.is_alive()) and not self.stopped.is_set()

    def _run(self) -> None:
        retrying = tenacity.Retrying(wait=backoff, sleep=self._pause)
        while not self.stopped.is_set():
            retrying(self._attempt)
            self._pause(0)
        _started.discard(self)

    def _pause(self, at_least: float) -> None:
        self.stopped.wait(max(at_least, self._every))

    def _attempt(self) -> None:
        if self.stopped.is_set():
            return
        try:
            self._step()
        except errors.UserError as error:
            self._worked_at = time.monotonic()
            self._problems.report(f"{self.name} failed, and will be tried again: {error}")
            raise
        except Exception as error:
            self._problems.report(f"{self.name} met a bug, and will be tried again: {error!r}", error=error)
            raise
        self._worked_at = time.monotonic()
        self._problems.report(None)


def backoff(attempts: tenacity.RetryCallState) -> float:
    """A server that asks for a pause gets it, and a random time more, so that its clients spread out."""
    asked = getattr(attempts.outcome and attempts.outcome.exception(), "retry_after", 0)
    return min(asked, _LONGEST_RETRY_AFTER) + _WHEN_OVERLOADED(attempts) if asked else _BACKOFF(attempts)


def liveness_failure(now: float | None = None) -> str | None:
    """Why this process should be restarted, or None while all its loops are alive."""
    dead = sorted(loop.name for loop in _started.copy() if loop.is_dead(now or time.monotonic()))
    return f"these loops have stopped working: {', '.join(dead)}" if dead else None
