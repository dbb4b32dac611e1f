"""Limits each container to its memory share, through the driver's limit on the container's own cgroup.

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
from agent.model import allocations, limiters, vendor
from agent.vendors.nvidia import limit_calls, limit_probe
from gpuslice.api import objects, records
from gpuslice.server import logs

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
class _Run:
    """One run of a container."""

    grant: allocations.Grant
    since: float
    group: pathlib.Path | None = None
    pod: objects.Pod | None = None  # None while it is only a guess that the group is this container's
    written: set[str] = dataclasses.field(default_factory=set)  # the cards that may have a limit for it
    confirmed: set[str] = dataclasses.field(default_factory=set)
    due: float = 0.0
    warned: bool = False


class DriverLimits:
    level: str = records.DRIVER

    def __init__(
        self,
        library: limit_calls.Library,
        cgroup_root: pathlib.Path,
        warn: vendor.Warn,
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
        self._problems = logs.Problems(log)
        self._cleared_cards: set[str] = set()
        # For calls and `_runs`. Taken for one container at a time, so that a new one has its turn soon.
        self._lock = threading.Lock()
        self._runs: dict[str, _Run] = {}  # by container ID

    def covers(self, uuid: str) -> bool:
        return uuid in self._covered

    def starting(self, uuid: str) -> bool:
        return uuid not in self._probed

    def equip(self, shares: Sequence[records.Share]) -> limiters.Edits | None:
        covered = self._covered
        if not shares or any(share.uuid not in covered for share in shares):
            return None
        # The largest is too low for no card, and the agent then lowers the others.
        most = max(share.memory_mib for share in shares)
        if any(most >= covered[share.uuid] for share in shares):
            return limiters.Edits()  # if the driver refused it, the hook would fail the container's start
        return limiters.Edits({REQUEST_VARIABLE: "0", LIMIT_VARIABLE: str(most)})

    def before_start(self, grant: allocations.Grant) -> None:
        self._watcher.expect(grant)

    def step(self, cards: Sequence[records.Card], tenants: Sequence[limiters.GpuContainer] | None) -> None:
        self._probe(cards)
        running = {user.container_id: user for user in tenants or () if user.running and user.container_id}
        with self._lock:
            for key, container in running.items():
                self._track(key, container)
            runs = list(self._runs.items())
        now = self._clock()
        for key, run in runs:
            if tenants is not None and key not in running and self._has_ended(run, running):
                self._release(key, run)
            elif now >= run.due:
                self._check(key, run)
        if tenants is not None:
            self._clear_leftovers()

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
            problem = f"the driver does not limit memory on card {card.uuid}: {obstacle}"
            self._problems.report(problem if obstacle else None, card.uuid)
            if not obstacle and before != "":
                log.info("the driver limits memory on card %s", card.uuid)
        covered = {uuid: mib for uuid, mib in self._sizes.items() if not self._probed[uuid][1]}
        if covered.keys() - covered_before.keys():
            with self._lock:
                for run in self._runs.values():
                    run.due = 0.0
        self._covered = covered

    def _guess(self, found: cgroup_watcher.Found) -> None:
        run = _Run(found.grant, self._clock(), found.group)
        with self._lock:
            if self._runs.setdefault(found.container_id, run) is run:
                self._apply(run)

    def _track(self, key: str, container: limiters.GpuContainer) -> None:
        run = self._runs.get(key) or self._runs.setdefault(key, _Run(container.grant, self._clock()))
        if run.grant != container.grant:
            run.grant, run.confirmed, run.due = container.grant, set(), 0.0
        elif not run.pod:
            run.due = 0.0
        run.pod = container.pod

    def _wanted(self, run: _Run) -> dict[str, int]:
        """A limit that was allocated or set is kept up even while its card fails the probe."""
        allocated = self.level in run.grant.means or not run.pod
        if not allocated and limiters.sizes_by_whole_card(run.grant, run.pod):
            return {}  # the fraction was of the whole card, and would now be of the limit
        return {
            share.uuid: share.memory_mib
            for share in run.grant.shares
            if allocated or share.uuid in self._covered or share.uuid in run.written
        }

    def _check(self, key: str, run: _Run) -> None:
        now = self._clock()
        if not self._wanted(run) and not run.written:
            run.due = now + RECHECK_SECONDS
            return
        run.group = run.group or self._tree.containers(run.grant.uid).get(key)
        if run.group:
            with self._lock:
                problem = self._apply(run)
        elif now - run.since < GRACE_SECONDS:
            return
        else:
            run.due = now + RETRY_SECONDS
            problem = f"its cgroup is not under {self._tree.root}; mount the node's /sys/fs/cgroup there"
        if problem and run.pod and not run.warned:
            message = f"Container {run.grant.container!r} is not limited to its GPU memory share: {problem}"
            self._warn(run.pod, NOT_SET, message)
        run.warned = bool(problem and run.pod)

    def _apply(self, run: _Run) -> str:
        """Makes the group's limits those of the allocation, and returns what went wrong."""
        assert run.group
        wanted, problems = self._wanted(run), []
        for uuid, mib in wanted.items():
            run.written.add(uuid)
            whole = mib >= self._sizes.get(uuid, mib + 1)
            try:
                self._calls.hold(
                    uuid, run.group, mib, whole=whole, again=uuid in run.confirmed, guess=not run.pod
                )
                run.confirmed.add(uuid)
            except limit_calls.LimitError as error:
                run.confirmed.discard(uuid)
                problems.append(f"on card {uuid}, {error}")
        self._clear(run, run.written - wanted.keys())
        run.due = self._clock() + (RETRY_SECONDS if problems else RECHECK_SECONDS)
        return problems[0] if problems and run.group.is_dir() else ""  # it may just have ended

    def _has_ended(self, run: _Run, running: dict[str, limiters.GpuContainer]) -> bool:
        """A pod deleted by force runs on, and a status lags, so a group with processes keeps its limit."""
        if not run.group or not run.group.is_dir():
            return True
        if run.pod:
            return not cgroup_tree.populated(run.group)
        for key, container in running.items():
            group = self._runs[key].group
            if container.grant == run.grant and group and cgroup_tree.populated(group):
                return True  # it runs elsewhere, so the guess was wrong
        return self._clock() - run.since >= GRACE_SECONDS and not cgroup_tree.populated(run.group)

    def _release(self, key: str, run: _Run) -> None:
        with self._lock:
            self._clear(run, set(run.written))
            if not run.written:
                del self._runs[key]

    def _clear(self, run: _Run, uuids: set[str]) -> None:
        """What fails stays in `written`, to be tried again."""
        for uuid in uuids:
            with contextlib.suppress(limit_calls.LimitError):
                if run.group and run.group.is_dir():
                    self._calls.clear(uuid, run.group)
                run.written.discard(uuid)
                run.confirmed.discard(uuid)

    def _clear_leftovers(self) -> None:
        """Once for each card, clears the limits of containers that ended while no agent ran."""
        if not (uuids := self._covered.keys() - self._cleared_cards):
            return
        self._cleared_cards |= uuids
        for key, group in self._tree.all_containers().items():
            with self._lock:
                if key not in self._runs and not cgroup_tree.populated(group):
                    self._clear(_Run(allocations.NOTHING, 0.0, group), uuids)
