"""Measures the usage of the cards once a second, and passes it to the watchdog and to each limiter."""

import functools
import logging
import threading
import time
from collections.abc import Callable, Sequence

from agent.cgroup import cgroup_paths
from agent.controllers import container_usage, idle_time, resize_checks, watchdog
from agent.model import cards, limiters
from agent.node import kubelet, pod_cache
from agent.node.state import NodeState
from gpuslice.api import usage_reports
from gpuslice.server import logs, loops

log = logging.getLogger(__name__)

STEP_SECONDS = 1.0
_LAPSE_SECONDS = 30.0  # a card that has been measured stays `watched` through a shorter gap
_LIMITER = cgroup_paths.Place()  # stands for a process that belongs to a limiter's own pod


class UsageMonitor:
    """Writes `usage` and `watched_until` of the state."""

    def __init__(
        self,
        meter: cards.Meter | None,
        reading: Callable[[], cards.Reading],
        node_pods: pod_cache.NodePods,
        node: kubelet.Kubelet,
        judge: watchdog.Watchdog,
        state: NodeState | None = None,
    ) -> None:
        self._state = state or NodeState(node_pods)
        self._state.watched_until = {} if meter else None
        self._meter = meter
        self._reading = reading
        self._pods = node_pods
        self._kubelet = node
        self._watchdog = judge
        self._idle = idle_time.Tracker(self._state.policies)
        self._containers: Sequence[limiters.GpuContainer] | None = None
        self._problems = logs.Problems(log)
        self._measured: set[str] = set()
        self._places: dict[int, cgroup_paths.Place | None] = {}
        self._unseen: set[int] = set()
        self._other_pods: list[limiters.InAnotherPod] = []

    @property
    def usage(self) -> usage_reports.Usage:
        return self._state.usage

    def watches(self, uuid: str) -> bool:
        return self._state.is_watched(uuid)

    def start(self, all_means: Sequence[limiters.Limiter], stopped: threading.Event) -> None:
        """Each limiter has a loop of its own, so that a call that hangs in one holds up no other."""
        self._other_pods = [limiter for limiter in all_means if isinstance(limiter, limiters.InAnotherPod)]
        self.measure()
        loops.Loop("watching usage", self._watch, stopped, STEP_SECONDS).start()
        for limiter in all_means:
            step = functools.partial(self._update, limiter)
            loops.Loop(f"limiting at level {limiter.level}", step, stopped, STEP_SECONDS).start()

    def measure(self) -> None:
        reading = self._reading()
        processes = self._meter.processes([card.uuid for card in reading.cards]) if self._meter else {}
        pids = [process.pid for on_card in processes.values() for process in on_card]
        places = self._places = {pid: self._places.get(pid) or self._place(pid) for pid in pids}
        # A process that has just ended is out of sight once. One that stays so is in another PID namespace.
        unseen, before = {pid for pid, place in places.items() if place is None}, self._unseen
        self._unseen = unseen
        unclear = {
            uuid
            for uuid, on_card in processes.items()
            if unseen and {process.pid for process in on_card} & unseen & before
        }
        self._note_unmeasured(reading, processes.keys() - unclear)
        if not self._pods.listed:
            return
        live = self._pods.live()
        try:
            containers = self._containers = container_usage.gpu_containers(live, self._kubelet.entries())
            self._problems.report(None)
        except kubelet.KubeletError as error:
            self._problems.report(f"usage is compared with the pods' placements for now: {error}")
            containers, self._containers = container_usage.gpu_containers(live, ()), None
        visible = {uuid: on_card for uuid, on_card in processes.items() if uuid not in unclear}
        found = container_usage.measure(
            visible, lambda pid: None if places[pid] is _LIMITER else places[pid], live, containers
        )
        for use in (*found.containers, *found.strays):
            for pid in use.pids if use.used_mib > use.granted_mib else ():
                places.pop(pid, None)  # PIDs are reused, so check these again before blaming a pod
        elsewhere = {card.uuid for card in reading.left_out}  # another plugin says who may use those
        theirs = {(card.uuid, other.pod) for card in reading.cards for other in card.others}
        strays = tuple(
            use for use in found.strays if use.uuid not in elsewhere and (use.uuid, use.pod) not in theirs
        )
        uses = self._idle.step(found.containers, {pod.metadata.uid: pod for pod in live}, time.time())
        resizes = resize_checks.of(live, containers, uses) if self._containers is not None else ()
        self._state.usage = usage_reports.Usage(found.cards, uses, strays, resizes)

    def _place(self, pid: int) -> cgroup_paths.Place | None:
        if any(limiter.owns(pid) for limiter in self._other_pods):
            return _LIMITER
        return cgroup_paths.of_process(pid)

    def _watch(self) -> None:
        self.measure()
        live = {pod.metadata.uid: pod for pod in self._pods.live()}
        self._watchdog.step(self.usage, live, time.monotonic())

    def _update(self, limiter: limiters.Limiter) -> None:
        limiter.step([card for card in self._reading().cards if not card.mig], self._containers)

    def _note_unmeasured(self, reading: cards.Reading, answered: set[str]) -> None:
        before, now = self._state.watched_until, time.monotonic()
        if before is None:
            return
        unmeasured = {card.uuid for card in reading.cards} - answered
        for uuid in unmeasured - before.keys():
            log.warning(
                "card %s is not watched: the driver lists no usage, or processes that are not this node's",
                uuid,
            )
        self._state.watched_until = {
            uuid: before.get(uuid, now + _LAPSE_SECONDS * (uuid in self._measured)) for uuid in unmeasured
        }
        self._measured = answered
