"""Once a second: measures the cards, lets the watchdog judge, and lets each means catch up."""

import functools
import logging
import threading
import time
from collections.abc import Callable, Sequence

from agent.cgroup import cgroup_paths
from agent.controllers import container_usage, watchdog
from agent.model import cards, limiters
from agent.node import kubelet, pod_cache
from gpuslice.api import usage_reports

log = logging.getLogger(__name__)

STEP_SECONDS = 1.0
_LAPSE_SECONDS = 30.0  # a card that has been measured stays `watched` through a shorter silence
_OURS = cgroup_paths.Place()


class Enforcer:
    def __init__(
        self,
        meter: cards.Meter | None,
        reading: Callable[[], cards.Reading],
        node_pods: pod_cache.NodePods,
        node: kubelet.Kubelet,
        judge: watchdog.Watchdog,
    ) -> None:
        self.usage = usage_reports.Usage()
        self._meter = meter
        self._reading = reading
        self._pods = node_pods
        self._kubelet = node
        self._watchdog = judge
        self._tenants: Sequence[limiters.Tenant] | None = None
        self._unwatched_from: dict[str, float] = {}
        self._measured: set[str] = set()
        self._places: dict[int, cgroup_paths.Place | None] = {}
        self._unseen: set[int] = set()
        self._other_pods: list[limiters.InAnotherPod] = []

    def watches(self, uuid: str) -> bool:
        since = self._unwatched_from.get(uuid)
        return self._meter is not None and (since is None or time.monotonic() < since)

    def start(self, all_means: Sequence[limiters.Means], stopped: threading.Event) -> None:
        """Each has a thread of its own, so that a call that hangs in one holds up no other."""
        self._other_pods = [each for each in all_means if isinstance(each, limiters.InAnotherPod)]
        self.measure()
        steps = {each.level: functools.partial(self._follow, each) for each in all_means}
        for name, step in {"watchdog": self._watch, **steps}.items():
            threading.Thread(target=_repeat, args=(step, stopped), name=name, daemon=True).start()

    def measure(self) -> None:
        reading = self._reading()
        processes = self._meter.processes([card.uuid for card in reading.cards]) if self._meter else {}
        pids = [each.pid for on_card in processes.values() for each in on_card]
        places = self._places = {pid: self._places.get(pid) or self._place(pid) for pid in pids}
        # A process that has just ended is out of sight once. One that stays so is in another PID namespace.
        unseen, before = {pid for pid, place in places.items() if place is None}, self._unseen
        self._unseen = unseen
        blind = {
            uuid for uuid, its in processes.items() if unseen and {each.pid for each in its} & unseen & before
        }
        self._note_silence(reading, processes.keys() - blind)
        if not self._pods.listed:
            return
        live = self._pods.live()
        try:
            holders = self._tenants = container_usage.tenants(live, self._kubelet.entries())
        except kubelet.KubeletError as error:
            if self._tenants is not None:
                log.warning("usage is judged by the placements: %s", error)
            holders, self._tenants = container_usage.tenants(live, ()), None
        visible = {uuid: its for uuid, its in processes.items() if uuid not in blind}
        found = container_usage.measure(
            visible, lambda pid: None if places[pid] is _OURS else places[pid], live, holders
        )
        for use in (*found.containers, *found.strays):
            for pid in use.pids if use.used_mib > use.granted_mib else ():
                places.pop(pid, None)  # a PID can be used again, so an offender's are read anew each time
        elsewhere = {each.uuid for each in reading.left_out}  # another plugin says who may use those
        strays = tuple(each for each in found.strays if each.uuid not in elsewhere)
        self.usage = usage_reports.Usage(found.cards, found.containers, strays)

    def _place(self, pid: int) -> cgroup_paths.Place | None:
        return _OURS if any(each.owns(pid) for each in self._other_pods) else cgroup_paths.of_process(pid)

    def _watch(self) -> None:
        self.measure()
        live = {pod.metadata.uid: pod for pod in self._pods.live()}
        self._watchdog.step(self.usage, live, time.monotonic())

    def _follow(self, which: limiters.Means) -> None:
        which.step(self._reading().cards, self._tenants)

    def _note_silence(self, reading: cards.Reading, answered: set[str]) -> None:
        now = time.monotonic()
        silent = {card.uuid for card in reading.cards} - answered
        for uuid in silent - self._unwatched_from.keys() if self._meter else ():
            log.warning(
                "card %s is not watched: the driver lists no usage, or processes that are not this node's",
                uuid,
            )
        self._unwatched_from = {
            uuid: self._unwatched_from.get(uuid, now + _LAPSE_SECONDS * (uuid in self._measured))
            for uuid in silent
        }
        self._measured = answered


def _repeat(step: Callable[[], None], stopped: threading.Event) -> None:
    while not stopped.is_set():
        try:
            step()
        except Exception:
            log.exception("a step of %s failed", threading.current_thread().name)
        stopped.wait(STEP_SECONDS)
