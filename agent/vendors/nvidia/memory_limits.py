"""Holds each container to its memory share through the driver's limit on the container's own cgroup.

A limit on the pod's group would not do: where the driver does the counting, limits do not nest.
Nothing is saved. The driver has the limits, and a group's limits end with the group.
"""

import contextlib
import dataclasses
import logging
import pathlib
import threading
import time
from collections.abc import Callable, Sequence

from agent.cgroup import cgroup_tree, cgroup_watcher
from agent.model import allocations, limiters
from agent.vendors.nvidia import limit_calls, limit_probe
from gpuslice.api import objects, records

log = logging.getLogger(__name__)

# The NVIDIA Container Toolkit's hook reads these, in MiB, and gives each of the cards the same limit.
REQUEST_VARIABLE = "NVIDIA_GPU_MEMORY_REQUEST"
LIMIT_VARIABLE = "NVIDIA_GPU_MEMORY_LIMIT"
NOT_SET = "LimitNotSet"

PROBE_SECONDS = 60.0
RECHECK_SECONDS = 30.0
RETRY_SECONDS = 5.0
GRACE_SECONDS = 15.0  # for the pod's status and the cgroups to agree


@dataclasses.dataclass
class _Held:
    """One run of a container."""

    grant: allocations.Grant
    since: float
    group: pathlib.Path | None = None
    pod: objects.Pod | None = None  # None while it is only a guess that the group is the grant's
    touched: set[str] = dataclasses.field(default_factory=set)  # the cards that may have a limit for it
    confirmed: set[str] = dataclasses.field(default_factory=set)
    due: float = 0.0
    warned: bool = False


class DriverLimits:
    level: str = records.DRIVER

    def __init__(
        self,
        library: limit_calls.Library,
        cgroup_root: pathlib.Path,
        warn: Callable[[objects.Pod, str, str], object],
        *,
        patience: float = 4.0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._calls = limit_calls.Calls(library, patience)
        self._tree = cgroup_tree.Tree(cgroup_root)
        self._warn = warn
        self._clock = clock
        self._watcher = cgroup_watcher.Watcher(self._tree, self._guess, clock)
        self._covered: dict[str, int] = {}  # each card's MiB; replaced whole, so that readers need no lock
        self._sizes: dict[str, int] = {}
        self._probed: dict[str, tuple[float, str]] = {}  # when, and the obstacle
        self._swept: set[str] = set()
        # For calls and `_held`. Taken for one container at a time, so that a new one has its turn soon.
        self._lock = threading.Lock()
        self._held: dict[str, _Held] = {}  # by container ID

    def covers(self, uuid: str) -> bool:
        return uuid in self._covered

    def starting(self, uuid: str) -> bool:
        return uuid not in self._probed

    def equip(self, shares: Sequence[records.Share]) -> limiters.Equipment | None:
        covered = self._covered
        if not shares or any(share.uuid not in covered for share in shares):
            return None
        # The largest is too low for no card, and the agent then lowers the others.
        most = max(share.memory_mib for share in shares)
        if any(most >= covered[share.uuid] for share in shares):
            return limiters.Equipment()  # if the driver refused it, the hook would fail the container's start
        return limiters.Equipment({REQUEST_VARIABLE: "0", LIMIT_VARIABLE: str(most)})

    def before_start(self, grant: allocations.Grant) -> None:
        self._watcher.expect(grant)

    def step(self, cards: Sequence[records.Card], tenants: Sequence[limiters.Tenant] | None) -> None:
        self._probe(cards)
        running = {each.container_id: each for each in tenants or () if each.running and each.container_id}
        with self._lock:
            for key, tenant in running.items():
                self._claim(key, tenant)
            everything = list(self._held.items())
        now = self._clock()
        for key, held in everything:
            if tenants is not None and key not in running and self._over(held, running):
                self._release(key, held)
            elif now >= held.due:
                self._tend(key, held)
        if tenants is not None:
            self._sweep()

    def stop(self) -> None:
        self._watcher.stop()

    def _probe(self, cards: Sequence[records.Card]) -> None:
        self._sizes = {card.uuid: card.memory_mib for card in cards}
        covered_before = self._covered
        for card in cards:
            at, before = self._probed.get(card.uuid, (None, None))
            with self._lock:
                fresh = at is not None and self._clock() - at < PROBE_SECONDS
                if fresh and (before or not self._calls.hangs(card.uuid)):
                    continue
                obstacle = limit_probe.obstacle(self._calls, self._tree, card)
            if not obstacle:  # before it stops `starting`
                self._covered = {**self._covered, card.uuid: card.memory_mib}
            self._probed[card.uuid] = self._clock(), obstacle
            if obstacle and obstacle != before:
                log.warning("the driver does not limit memory on card %s: %s", card.uuid, obstacle)
            elif obstacle != before:
                log.info("the driver limits memory on card %s", card.uuid)
        covered = {uuid: mib for uuid, mib in self._sizes.items() if not self._probed[uuid][1]}
        if covered.keys() - covered_before.keys():
            with self._lock:
                for held in self._held.values():
                    held.due = 0.0
        self._covered = covered

    def _guess(self, found: cgroup_watcher.Found) -> None:
        held = _Held(found.grant, self._clock(), found.group)
        with self._lock:
            if self._held.setdefault(found.container_id, held) is held:
                self._apply(held)

    def _claim(self, key: str, tenant: limiters.Tenant) -> None:
        held = self._held.get(key) or self._held.setdefault(key, _Held(tenant.grant, self._clock()))
        if held.grant != tenant.grant:
            held.grant, held.confirmed, held.due = tenant.grant, set(), 0.0
        elif not held.pod:
            held.due = 0.0
        held.pod = tenant.pod

    def _wanted(self, held: _Held) -> dict[str, int]:
        """A limit that was promised or set is kept up even while its card fails the probe."""
        promised = self.level in held.grant.means or not held.pod
        if not promised and limiters.has_fraction(dict(held.grant.variables)):
            return {}  # the fraction was of the whole card, and would now be of the limit
        return {
            share.uuid: share.memory_mib
            for share in held.grant.shares
            if promised or share.uuid in self._covered or share.uuid in held.touched
        }

    def _tend(self, key: str, held: _Held) -> None:
        now = self._clock()
        if not self._wanted(held) and not held.touched:
            held.due = now + RECHECK_SECONDS
            return
        held.group = held.group or self._tree.containers(held.grant.uid).get(key)
        if held.group:
            with self._lock:
                problem = self._apply(held)
        elif now - held.since < GRACE_SECONDS:
            return
        else:
            held.due = now + RETRY_SECONDS
            problem = f"its cgroup is not under {self._tree.root}; mount the node's /sys/fs/cgroup there"
        if problem and held.pod and not held.warned:
            message = f"container {held.grant.container!r} is not held to its GPU memory share: {problem}"
            self._warn(held.pod, NOT_SET, message)
        held.warned = bool(problem and held.pod)

    def _apply(self, held: _Held) -> str:
        """Makes the group's limits those of the grant, and returns what went wrong."""
        assert held.group
        wanted, problems = self._wanted(held), []
        for uuid, mib in wanted.items():
            held.touched.add(uuid)
            whole = mib >= self._sizes.get(uuid, mib + 1)
            try:
                self._calls.hold(
                    uuid, held.group, mib, whole=whole, again=uuid in held.confirmed, guess=not held.pod
                )
                held.confirmed.add(uuid)
            except limit_calls.LimitError as error:
                held.confirmed.discard(uuid)
                problems.append(f"on card {uuid}, {error}")
        self._clear(held, held.touched - wanted.keys())
        held.due = self._clock() + (RETRY_SECONDS if problems else RECHECK_SECONDS)
        return problems[0] if problems and held.group.is_dir() else ""  # it may just have ended

    def _over(self, held: _Held, running: dict[str, limiters.Tenant]) -> bool:
        """A pod deleted by force runs on, and a status lags, so a group with processes keeps its limit."""
        if not held.group or not held.group.is_dir():
            return True
        if held.pod:
            return not cgroup_tree.populated(held.group)
        for key, tenant in running.items():
            group = self._held[key].group
            if tenant.grant == held.grant and group and cgroup_tree.populated(group):
                return True  # it runs elsewhere, so the guess was wrong
        return self._clock() - held.since >= GRACE_SECONDS and not cgroup_tree.populated(held.group)

    def _release(self, key: str, held: _Held) -> None:
        with self._lock:
            self._clear(held, set(held.touched))
            if not held.touched:
                del self._held[key]

    def _clear(self, held: _Held, uuids: set[str]) -> None:
        """What fails stays in `touched`, to be tried again."""
        for uuid in uuids:
            with contextlib.suppress(limit_calls.LimitError):
                if held.group and held.group.is_dir():
                    self._calls.clear(uuid, held.group)
                held.touched.discard(uuid)
                held.confirmed.discard(uuid)

    def _sweep(self) -> None:
        """Once for each card: the groups of containers that ended while no agent ran."""
        if not (uuids := self._covered.keys() - self._swept):
            return
        self._swept |= uuids
        for key, group in self._tree.all_containers().items():
            with self._lock:
                if key not in self._held and not cgroup_tree.populated(group):
                    self._clear(_Held(allocations.NOTHING, 0.0, group), uuids)
