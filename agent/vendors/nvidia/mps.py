"""Caps compute and memory through MPS. The agent asks for daemons, and the node's MPS pod runs them."""

import logging
import pathlib
import time
from collections.abc import Callable, Sequence

from agent.cgroup import cgroup_paths
from agent.model import allocations, limiters, vendor
from agent.node import files
from agent.vendors.nvidia import card_health, mps_daemon, mps_files
from gpuslice.api import records
from gpuslice.server import logs

REASON = "MpsRestarted"
LINGER_SECONDS = 5.0  # for a container that was just allocated to show in the kubelet's checkpoint
POLICY_SECONDS = 15.0  # after which new containers no longer wait for the policies to be read
POD_SECONDS = 15.0  # the same for an MPS pod that is starting or being replaced

_NO_POD = (
    "no gpuslice-mps pod runs on this node; install the chart with mps.enabled=true, "
    "or ask `kubectl describe` why that pod does not start"
)
_SILENT = "its daemon does not answer; if this lasts, read the log of the node's gpuslice-mps pod"
_UNKNOWN = "?"


class _Card:
    """The request for one card's daemon, and what has come of it."""

    def __init__(self, home: pathlib.Path, now: float) -> None:
        self.daemon = mps_daemon.Daemon(home, home.name)
        self.needed_until = now
        self.silent = False  # it missed a question of ours, which the MPS pod may not know yet
        self.started_under: dict[tuple[str, str], str] = {}  # a daemon's identity by pod UID and container
        self._needed, self._wanted = home / mps_files.NEEDED, home / "wanted"
        # These two are saved for the next agent: whether a policy wants MPS, and the containers' daemon.
        self.wanted = mps_files.exists(self._wanted)
        self.serving = self._saved()
        self.status = _status(home)
        self.problem = ""  # of the agent's own

    def request(self) -> None:
        try:
            self.daemon.home.mkdir(parents=True, exist_ok=True)
            if not mps_files.exists(self._needed) or self._saved() != self.serving:
                files.write_atomically(self._needed, self.serving.encode())
            if not self.wanted:
                self._wanted.unlink(missing_ok=True)
            elif not mps_files.exists(self._wanted):
                self._wanted.touch()
            self.problem = ""
        except OSError as error:
            self.problem = f"{error}; mount the MPS directory into the agent's pod, writable"

    def withdraw(self) -> None:
        """The MPS pod ends a daemon that runs, and then removes the directory itself."""
        try:
            self._wanted.unlink(missing_ok=True)
            self._needed.unlink(missing_ok=True)
        except OSError:
            return
        if not (daemon := mps_daemon.Daemon(self.daemon.home, self.daemon.home.name)).alive:
            daemon.remove()

    def _saved(self) -> str:
        try:
            return self._needed.read_text()
        except OSError:
            return _UNKNOWN


class Mps:
    """`directory` has the same path on the node, here and in the MPS pod.

    `wanted` tells whether a card's policy wants MPS, and gives None while the policies are not read.
    """

    level: str = records.MPS

    def __init__(
        self,
        directory: pathlib.Path,
        wanted: Callable[[records.Card], bool | None],
        warn: vendor.Warn,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._directory = directory
        self._wanted = wanted
        self._warn = warn
        self._clock = clock
        self._problems = logs.Problems(logging.getLogger(__name__))
        self._stopped = False
        self._decided: set[str] = set()
        self._decide_by = clock() + POLICY_SECONDS
        self._pod_runs = mps_files.pod_runs(directory)
        self._pod_due = clock() + POD_SECONDS
        left = mps_files.cards_with(directory, "pipe") | mps_files.cards_with(directory, mps_files.NEEDED)
        self._cards = {uuid: _Card(directory / uuid, clock()) for uuid in left}

    def covers(self, uuid: str) -> bool:
        card = self._cards.get(uuid)
        return card is not None and card.wanted and not self._obstacle(card)

    def starting(self, uuid: str) -> bool:
        card = self._cards.get(uuid)
        if card and card.wanted:
            may_start = not card.status.failing if self._pod_runs else self._clock() < self._pod_due
            return may_start and not card.problem and bool(self._obstacle(card))
        return uuid not in self._decided and self._clock() < self._decide_by

    def obstacle(self, shares: Sequence[records.Share]) -> str:
        card = self._cards.get(shares[0].uuid) if len(shares) == 1 else None
        return self._obstacle(card) if card and card.wanted else ""

    def shares_exclusive(self, left_out: records.LeftOut) -> bool:
        """The one process that the card admits can be the MPS server."""
        return left_out.reason == card_health.exclusive(left_out.uuid)

    def equip(self, shares: Sequence[records.Share]) -> limiters.Edits | None:
        if len(shares) != 1:  # a client reaches one daemon, and sees only that daemon's card
            return None
        share = shares[0]
        if not (card := self._cards.get(share.uuid)) or not self.covers(share.uuid):
            return None
        card.needed_until = self._clock() + LINGER_SECONDS
        pipe = str(card.daemon.pipe)
        variables = {
            mps_daemon.PIPE_VARIABLE: pipe,
            "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": f"0={share.memory_mib}M",
        }
        if share.core:
            variables["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] = str(share.core)
        return limiters.Edits(variables, {pipe: pipe, "/dev/shm": str(self._directory / mps_files.SHM)})

    def before_start(self, grant: allocations.Grant) -> None:
        for uuid in _cards_of(grant):
            card, status = self._cards.get(uuid), _status(self._directory / uuid)
            if card and status.answering:
                card.silent = not card.daemon.answers()
                if not card.silent:
                    card.started_under[grant.uid, grant.container] = status.daemon
                    continue
            why = (status.problem or _SILENT) if mps_files.pod_runs(self._directory) else _NO_POD
            raise allocations.Refusal(
                f"MPS is down on card {uuid}, and the container would run uncapped: {why}"
            )

    def owns(self, pid: int) -> bool:
        """Any process can take a server's name, but not a place in the container of a daemon."""
        if not (cgroup_paths.read(pid, "comm") or b"").startswith(b"nvidia-cuda-mps"):
            return False
        daemons = (mps_daemon.pid_of(card.status.daemon) for card in list(self._cards.values()))
        place = cgroup_paths.of_process(pid)
        return place is not None and place in map(cgroup_paths.of_process, filter(None, daemons))

    def step(self, cards: Sequence[records.Card], tenants: Sequence[limiters.GpuContainer] | None) -> None:
        if self._stopped:
            return
        # A daemon would shut another tool's pods out of the card.
        by_policy = {card.uuid: not card.others and self._wanted(card) for card in cards}
        clients: dict[str, list[limiters.GpuContainer]] = {}
        for client in tenants or ():
            for uuid in _cards_of(client.grant):
                clients.setdefault(uuid, []).append(client)
        now = self._clock()
        for uuid in {*clients, *(uuid for uuid, wanted in by_policy.items() if wanted)} - self._cards.keys():
            self._cards[uuid] = _Card(self._directory / uuid, now)
        self._decided = {uuid for uuid, wanted in by_policy.items() if wanted is False}
        self._pod_runs = mps_files.pod_runs(self._directory)
        if self._pod_runs:
            self._pod_due = now + POD_SECONDS
        for uuid, card in list(self._cards.items()):
            wanted = by_policy.get(uuid, False)
            if wanted is not None:
                card.wanted = wanted
            if wanted is False and not (tenants is None or uuid in clients or now < card.needed_until):
                del self._cards[uuid]
                card.withdraw()
                self._problems.report(None, uuid)
                continue
            card.request()
            card.status = _status(card.daemon.home)
            card.silent = card.silent and card.status.answering and not card.daemon.answers()
            if not self.starting(uuid):
                obstacle = self._obstacle(card)
                self._problems.report(f"no MPS on card {uuid}: {obstacle}" if obstacle else None, uuid)
            if tenants is not None:
                self._warn_of_restart(uuid, card, clients.get(uuid, ()))

    def stop(self) -> None:
        """The requests stand, so the daemons and their clients notice nothing."""
        self._stopped = True

    def _obstacle(self, card: _Card) -> str:
        if card.problem or not self._pod_runs:
            return card.problem or _NO_POD
        return "" if card.status.answering and not card.silent else card.status.problem or _SILENT

    def _warn_of_restart(self, uuid: str, card: _Card, clients: Sequence[limiters.GpuContainer]) -> None:
        """A daemon that came or went while no agent ran is noticed too."""
        current = card.status.daemon
        for client in clients if card.serving not in ("", current) else ():
            if client.running and card.started_under.get((client.grant.uid, client.container)) != current:
                message = (
                    f"The MPS daemon of card {uuid} was lost and is being restarted. CUDA work in container "
                    f"{client.container!r} has failed or runs uncapped; restart the container"
                )
                self._warn(client.pod, REASON, message)
        card.started_under.clear()
        if card.serving != current:
            card.serving = current
            card.request()


def _status(home: pathlib.Path) -> mps_files.Status:
    """An MPS pod that was killed leaves its last status behind."""
    status = mps_files.status(home)
    return mps_files.Status() if status.daemon and not mps_daemon.pid_of(status.daemon) else status


def _cards_of(grant: allocations.Grant) -> list[str]:
    return [share.uuid for share in grant.shares] if records.MPS in grant.means else []
