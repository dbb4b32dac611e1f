"""Runs in the MPS pod, and keeps a daemon running on each card for which the agent asks.

It runs on every GPU node and mostly has nothing to do, so it loads neither NVML nor a Kubernetes client.
"""

import contextlib
import logging
import pathlib
import threading
import time
from collections.abc import Callable

import msgspec

from agent.node import files
from agent.vendors.nvidia import mps_daemon, mps_files
from gpuslice.server import loops

log = logging.getLogger(__name__)

STEP_SECONDS = 0.25
ASK_SECONDS = 60.0  # asking costs a process, so in between only a daemon's death is noticed
SILENCE_SECONDS = 15.0  # a restart ends its clients' work, so one missed answer is not enough
FIRST_BACKOFF_SECONDS = 2.0
MAX_BACKOFF_SECONDS = 300.0

_FLAGS = (*mps_daemon.MULTIUSER_FLAGS, "")  # tried in turn: a daemon ends at once on one that it lacks
_DRIVER_CHANGED = (
    "the driver, or this container's access to it, has changed since the MPS pod started; it restarts "
    "once its daemons have no clients, or at once if you delete the node's gpuslice-mps pod"
)


class _Supervisor:
    """Keeps one daemon running."""

    def __init__(self, home: pathlib.Path, clock: Callable[[], float]) -> None:
        self.daemon = mps_daemon.Daemon(home, home.name)
        self._uuid = home.name
        self._clock = clock
        self._answering = False
        # One may run already, if an earlier process ended and no container runtime has killed its children.
        self._started = self._has_answered = self.daemon.alive
        self._attempt = 0
        self._started_at = self._retry_at = self._ask_at = clock()
        self._silent_since: float | None = None
        self._backoff = 0.0
        self._problem = ""

    @property
    def status(self) -> mps_files.Status:
        return mps_files.Status(
            self.daemon.identity if self._has_answered else "",
            self._answering,
            "" if self._answering else self._problem,
            self._backoff > 2 * FIRST_BACKOFF_SECONDS,
        )

    def step(self) -> None:
        try:
            if self._started:
                self._check()
            elif self._clock() >= self._retry_at:
                self._start(0)
        except mps_daemon.Failure as failure:
            self._retry_later(str(failure))

    def _start(self, attempt: int) -> None:
        self.daemon.start(bool(_FLAGS[attempt]), _FLAGS[attempt])
        self._started, self._attempt = True, attempt
        self._started_at = self._silent_since = self._ask_at = self._clock()

    def _check(self) -> None:
        if self.daemon.alive:
            if self._clock() >= self._ask_at:
                self._ask()
        elif self._has_answered:
            raise mps_daemon.Failure(f"its daemon ended; if that recurs, read {self.daemon.logs}")
        elif _FLAGS[self._attempt]:
            self._start(self._attempt + 1)
        else:
            # Without the time and process ID that a log line starts with, so that repeats are alike.
            last_line = self.daemon.last_words().rpartition("] ")[2]
            raise mps_daemon.Failure(
                f"its daemon ended at once ({last_line}); check that the card and driver support MPS and "
                "that the MPS pod may use the card, or turn MPS off in the card's policy"
            )

    def _ask(self) -> None:
        self.daemon.trim_logs()
        now = self._clock()
        if not self.daemon.answers():
            self._answering = False
            if self._silent_since is None:
                self._silent_since = now
            if now - self._silent_since >= SILENCE_SECONDS:
                raise mps_daemon.Failure(f"its daemon does not answer; read {self.daemon.logs}")
            return
        if not self._has_answered:
            self.daemon.admit_all_users()
            if not self._problem:
                log.info("MPS runs on card %s", self._uuid)
            if not _FLAGS[self._attempt]:
                log.warning(
                    "MPS on card %s serves one user ID at a time; run its pods as one user, "
                    "or install a driver with multi-user MPS (555 or later)",
                    self._uuid,
                )
        if now - self._started_at >= ASK_SECONDS:
            self._backoff, self._problem = 0.0, ""
        self._answering = self._has_answered = True
        self._silent_since, self._ask_at = None, now + ASK_SECONDS

    def _retry_later(self, problem: str) -> None:
        if problem != self._problem:
            log.warning("no MPS on card %s: %s", self._uuid, problem)
        self.daemon.kill()
        self._answering = self._started = self._has_answered = False
        self._problem, self._retry_at = problem, self._clock() + self._backoff
        self._backoff = min(max(2 * self._backoff, FIRST_BACKOFF_SECONDS), MAX_BACKOFF_SECONDS)


def driver_state(root: pathlib.Path = pathlib.Path("/")) -> object:
    """What a container gets only when it starts: the libraries of one driver version, and its devices."""
    version = ""
    with contextlib.suppress(OSError):
        version = (root / "sys/module/nvidia/version").read_text()
    return version, files.can_open_driver(root)


class Service:
    """`directory` has the same path on the node and here, and its `shm` is this process's /dev/shm."""

    def __init__(
        self,
        directory: pathlib.Path,
        clock: Callable[[], float] = time.monotonic,
        driver: Callable[[], object] = driver_state,
    ) -> None:
        self._directory = directory
        self._clock = clock
        self._driver, self._driver_at_start = driver, driver()
        self._count_clients_at = clock()
        self._cards: dict[str, _Supervisor] = {}

    def step(self) -> bool:
        """False once the container should be started anew."""
        needed = mps_files.cards_with(self._directory, mps_files.NEEDED)
        for uuid in self._cards.keys() - needed:
            self._end_daemon(uuid)
        for uuid in needed - self._cards.keys():
            self._cards[uuid] = _Supervisor(self._directory / uuid, self._clock)
        driver_changed = self._driver() != self._driver_at_start
        for card in self._cards.values():
            if driver_changed:  # a daemon would answer, and then fail to start its server
                _publish(card, mps_files.Status(card.status.daemon, problem=_DRIVER_CHANGED, failing=True))
            else:
                card.step()
                _publish(card, card.status)
        if not driver_changed or self._clock() < self._count_clients_at:
            return True
        self._count_clients_at = self._clock() + SILENCE_SECONDS
        return any(card.daemon.has_clients() for card in self._cards.values())

    def stop(self) -> None:
        """Leaves the directories, which containers have mounted."""
        endings = [threading.Thread(target=card.daemon.end) for card in self._cards.values()]
        for card, ending in zip(self._cards.values(), endings, strict=True):
            _publish(card, mps_files.Status())
            ending.start()
        for ending in endings:
            ending.join()

    def _end_daemon(self, uuid: str) -> None:
        card = self._cards[uuid]
        # In this order, so that an agent that asks again just now is not promised a daemon that is ending.
        _publish(card, mps_files.Status())
        if not mps_files.exists(card.daemon.home / mps_files.NEEDED):
            del self._cards[uuid]
            card.daemon.remove()
            log.info("MPS has ended on card %s", uuid)


def run(directory: pathlib.Path, stopped: threading.Event) -> None:
    """The agent tells by the lock that there is an MPS pod."""
    with files.wait_for_lock(directory / mps_files.LOCK, stopped, "MPS pod"):
        service, busy = Service(directory), threading.Lock()

        def step() -> None:
            with busy:
                if not stopped.is_set() and not service.step():
                    log.warning("ending, so that a new container gets the driver as it is now")
                    stopped.set()

        log.info("waiting for the agent to ask for MPS in %s", directory)
        loops.Loop("running MPS daemons", step, stopped, STEP_SECONDS).start()
        stopped.wait()
        with busy:
            service.stop()


def _publish(card: _Supervisor, status: mps_files.Status) -> None:
    home = card.daemon.home
    if mps_files.status(home) != status:
        with contextlib.suppress(OSError):  # starting the daemon reports a bad directory
            files.write_atomically(home / mps_files.STATUS, msgspec.json.encode(status))
