"""Caps compute and memory through MPS, with a daemon for each card whose policy asks for one."""

import contextlib
import logging
import pathlib
import threading
import time
from collections.abc import Callable, Sequence

from agent import grants, means, mps_daemon
from gpuslice import objects, records

log = logging.getLogger(__name__)

REASON = "MpsRestarted"
ASK_SECONDS = 60.0  # asking costs a process, so in between only a daemon's death is noticed
SILENCE_SECONDS = 15.0  # a restart ends its clients' work, so one missed answer is not enough
LINGER_SECONDS = 5.0  # for a container that was just equipped to show up as a tenant
FIRST_BACKOFF_SECONDS = 2.0
MAX_BACKOFF_SECONDS = 300.0
POLICY_SECONDS = 15.0  # after which new containers no longer wait for the policies to be read


class _Supervisor:
    """Keeps one daemon running."""

    def __init__(self, directory: pathlib.Path, uuid: str, clock: Callable[[], float]) -> None:
        self.daemon = mps_daemon.Daemon(directory / uuid, uuid)
        self.answering = False
        self.in_use = True  # until the tenants are known
        self.promised_until = self.ask_at = clock()
        self._uuid = uuid
        self._clock = clock
        self._shm = directory / "shm"
        self._marker = self.daemon.home / "wanted"
        self.wanted = self._marked = _exists(self._marker)
        self._started = self._served = self.daemon.alive
        self.lost = not self._started  # and its tenants are yet to be told
        self.started_since: set[tuple[str, str]] = set()  # pod UID and container, since the loss
        self._multiuser = True
        self._started_at = self._retry_at = clock()
        self._silent_since: float | None = None
        self.backoff = 0.0
        self._problem = ""

    def step(self) -> None:
        try:
            if self._started:
                self._check()
            elif self._clock() >= self._retry_at:
                self._start(multiuser=True)
        except mps_daemon.Failure as failure:
            self._give_up(str(failure))
        if self._marked != self.wanted:
            self._mark()

    def _mark(self) -> None:
        """Lets the next agent, before it has read the policies, tell a wanted card from a draining one."""
        with contextlib.suppress(OSError):  # starting the daemon reports a bad directory
            if self.wanted:
                self._marker.touch()
            else:
                self._marker.unlink(missing_ok=True)
            self._marked = self.wanted

    def _start(self, multiuser: bool) -> None:
        with contextlib.suppress(OSError):  # as above
            self._shm.mkdir(parents=True, exist_ok=True)
            self._shm.chmod(0o1777)
        self.daemon.start(multiuser)
        self._started, self._multiuser = True, multiuser
        self._started_at = self._silent_since = self.ask_at = self._clock()

    def _check(self) -> None:
        if self.daemon.alive:
            if self._clock() >= self.ask_at:
                self._ask()
        elif self._served:
            raise mps_daemon.Failure(f"its daemon ended; if that recurs, read {self.daemon.logs}")
        elif self._multiuser:
            self._start(multiuser=False)  # an older release does not know the flag
        else:
            # Without the time and process ID that a log line starts with, so that repeats are alike.
            words = self.daemon.last_words().rpartition("] ")[2]
            raise mps_daemon.Failure(
                f"its daemon ended at once ({words}); check that the card and driver support MPS and "
                "that the agent may use the card, or turn MPS off in the card's policy"
            )

    def _ask(self) -> None:
        self.daemon.trim_logs()
        now = self._clock()
        if not self.daemon.answers():
            self.answering = False
            if self._silent_since is None:
                self._silent_since = now
            if now - self._silent_since >= SILENCE_SECONDS:
                raise mps_daemon.Failure(f"its daemon does not answer; read {self.daemon.logs}")
            return
        if not self._served:
            self.daemon.admit_all_users()
            if not self._problem:
                log.info("MPS runs on card %s", self._uuid)
            if not self._multiuser:
                log.warning(
                    "MPS on card %s serves one user ID at a time; run its pods as one user, "
                    "or install a driver with multi-user MPS",
                    self._uuid,
                )
        if now - self._started_at >= ASK_SECONDS:
            self.backoff, self._problem = 0.0, ""
        self.answering = self._served = True
        self._silent_since, self.ask_at = None, now + ASK_SECONDS

    def _give_up(self, problem: str) -> None:
        self.answering = False
        if problem != self._problem:
            log.warning("no MPS on card %s: %s", self._uuid, problem)
        if self._served:
            self.lost, self.started_since = True, set()
        self.daemon.kill()
        self._started = self._served = False
        self._problem, self._retry_at = problem, self._clock() + self.backoff
        self.backoff = min(max(2 * self.backoff, FIRST_BACKOFF_SECONDS), MAX_BACKOFF_SECONDS)


class Mps:
    """`directory` has the same path on the node and here, and its `shm` is this process's /dev/shm.

    `wanted` is the policy's say, or None while the policies are not read.
    """

    level: str = records.MPS

    def __init__(
        self,
        directory: pathlib.Path,
        wanted: Callable[[records.Card], bool | None],
        warn: Callable[[objects.Pod, str, str], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._directory = directory
        self._wanted = wanted
        self._warn = warn
        self._clock = clock
        self._stepping = threading.Lock()
        self._stopped = False
        self._decided: set[str] = set()
        self._decide_by = clock() + POLICY_SECONDS
        self._cards = {uuid: _Supervisor(directory, uuid, clock) for uuid in _left_in(directory)}

    def covers(self, uuid: str) -> bool:
        card = self._cards.get(uuid)
        return card is not None and card.wanted and card.answering

    def starting(self, uuid: str) -> bool:
        card = self._cards.get(uuid)
        if card and card.wanted:
            return not card.answering and card.backoff <= 2 * FIRST_BACKOFF_SECONDS
        return uuid not in self._decided and self._clock() < self._decide_by

    def equip(self, shares: Sequence[records.Share]) -> means.Equipment | None:
        if len(shares) != 1:  # a client reaches one daemon, and sees only that daemon's card
            return None
        share = shares[0]
        if not (card := self._cards.get(share.uuid)) or not self.covers(share.uuid):
            return None
        card.promised_until = self._clock() + LINGER_SECONDS
        pipe = str(card.daemon.pipe)
        variables = {
            mps_daemon.PIPE_VARIABLE: pipe,
            "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": f"0={share.memory_mib}M",
        }
        if share.core:
            variables["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] = str(share.core)
        return means.Equipment(variables, {pipe: pipe, "/dev/shm": str(self._directory / "shm")})

    def before_start(self, grant: grants.Grant) -> None:
        for uuid in _cards_of(grant):
            card = self._cards.get(uuid)
            if card and card.answering:
                if card.daemon.answers():
                    card.started_since.add((grant.uid, grant.container))
                    continue
                card.ask_at = self._clock()
            raise grants.Refusal(
                f"the MPS daemon of card {uuid} does not answer, and the container would run uncapped; "
                "if this lasts, read the log of the gpuslice agent on this node"
            )

    def step(self, cards: Sequence[records.Card], tenants: Sequence[means.Tenant] | None) -> None:
        with self._stepping:
            if not self._stopped:
                self._step(cards, tenants)
        if self._stopped:
            self.stop()

    def stop(self) -> None:
        """Leaves every directory, and each daemon in use: if it outlives this agent, the next adopts it."""
        self._stopped = True
        if not self._stepping.acquire(blocking=False):
            return  # `step` comes back here
        try:
            for card in self._cards.values():
                if not card.in_use:
                    card.answering = False
                    card.daemon.end()
        finally:
            self._stepping.release()

    def _step(self, cards: Sequence[records.Card], tenants: Sequence[means.Tenant] | None) -> None:
        says = {card.uuid: self._wanted(card) for card in cards}
        users: dict[str, list[means.Tenant]] = {}
        for tenant in tenants or ():
            for uuid in _cards_of(tenant.grant):
                users.setdefault(uuid, []).append(tenant)
        for uuid in {*users, *(uuid for uuid, say in says.items() if say)} - self._cards.keys():
            self._cards[uuid] = _Supervisor(self._directory, uuid, self._clock)
        self._decided = {uuid for uuid, say in says.items() if say is False}
        for uuid, card in list(self._cards.items()):
            say = says.get(uuid, False)
            if say is not None:
                card.wanted = say
            card.in_use = tenants is None or uuid in users or self._clock() < card.promised_until
            if say is False and not card.in_use:
                del self._cards[uuid]
                card.daemon.remove()
                continue
            card.step()
            if tenants is not None:
                self._tell(uuid, card, users.get(uuid, ()))

    def _tell(self, uuid: str, card: _Supervisor, users: Sequence[means.Tenant]) -> None:
        for tenant in users if card.lost else ():
            if tenant.running and (tenant.grant.uid, tenant.grant.container) not in card.started_since:
                message = (
                    f"The MPS daemon of card {uuid} was lost and is being restarted. CUDA work in container "
                    f"{tenant.container!r} has failed or runs uncapped; restart the container"
                )
                self._warn(tenant.pod, REASON, message)
        card.lost = False
        card.started_since.clear()


def _cards_of(grant: grants.Grant) -> list[str]:
    return [share.uuid for share in grant.shares] if records.MPS in grant.means else []


def _exists(path: pathlib.Path) -> bool:
    try:
        return path.exists()
    except OSError:
        return False


def _left_in(directory: pathlib.Path) -> list[str]:
    try:
        return [home.name for home in directory.iterdir() if home.name != "shm" and _exists(home / "pipe")]
    except OSError:
        return []
