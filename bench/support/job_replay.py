"""Replays training jobs on nodes of 8 cards. Only the replay knows when a job will end."""

import datetime
import heapq
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from extender.scheduler import coscheduling, cycle
from gpuslice.api import names, objects, records
from policies.api import policy_set

CARDS_PER_NODE = 8
_EPOCH = 1_600_000_000
_GRACE_SECONDS = 30  # for which an evicted pod keeps its cards
_TICK_SECONDS = 600  # the extender looks again although nothing has happened
_ARRIVES, _ENDS, _TICK = range(3)


class Job(NamedTuple):
    arrival: int
    duration: int
    cards: int
    namespace: str = "default"

    @property
    def pods(self) -> int:
        return math.ceil(self.cards / CARDS_PER_NODE)

    @property
    def cards_per_pod(self) -> int:
        return min(self.cards, CARDS_PER_NODE)


class Outcome(NamedTuple):
    waits: list[float]  # by job, the seconds from its arrival to the start of the run that it finished
    evictions: int = 0
    lost_card_seconds: float = 0


def whatever_fits(jobs: Sequence[Job], nodes: int) -> Outcome:
    """The baseline, which shares no code with the extender: oldest first, on the fullest nodes that fit."""
    free, waiting, waits = [CARDS_PER_NODE] * nodes, list[int](), [0.0] * len(jobs)
    events = [(job.arrival, True, number, list[int]()) for number, job in enumerate(jobs)]
    heapq.heapify(events)
    while events:
        now, arrives, number, held = heapq.heappop(events)
        waiting += [number] * arrives
        for node in held:
            free[node] += jobs[number].cards_per_pod
        too_large = math.inf
        for number in waiting.copy():
            if (job := jobs[number]).cards >= too_large:
                continue
            roomy = (node for node in range(nodes) if free[node] >= job.cards_per_pod)
            if len(taken := sorted(roomy, key=free.__getitem__)[: job.pods]) < job.pods:
                too_large = job.cards
                continue
            for node in taken:
                free[node] -= job.cards_per_pod
            waiting.remove(number)
            waits[number] = now - job.arrival
            heapq.heappush(events, (now + job.duration, False, number, taken))
    return Outcome(waits)


class _Run(NamedTuple):
    """One try at a job. After an eviction its controller makes new pods, which start from nothing."""

    job: int
    pods: list[objects.Pod]


class Replay:
    """Plays kube-scheduler, the API server and the jobs' controllers around the extender's scheduler."""

    def __init__(
        self, jobs: Sequence[Job], nodes: int, policies: policy_set.PolicySet, *, evictable: bool
    ) -> None:
        self._jobs, self._evictable = jobs, evictable
        self._scheduler = cycle.Scheduler(lambda: policies, _EPOCH)
        self._nodes = [f"node-{number:02}" for number in range(nodes)]
        for name in self._nodes:
            self._scheduler.put_node(_node(name))
        self._events = sorted((job.arrival, _ARRIVES, number) for number, job in enumerate(jobs))
        self._runs: list[_Run] = []
        self._run_of: dict[str, int] = {}  # by a pod's UID
        self._started: dict[int, int] = {}  # by run
        self._evicted: set[int] = set()
        self._binding: dict[int, list[tuple[objects.Pod, str]]] = {}  # by run, the binds that wait
        self._waits, self._lost = [math.nan] * len(jobs), 0
        self._now = self._next_tick = 0
        self._serial = itertools.count(1)

    def run(self) -> Outcome:
        while self._events:
            self._now, kind, number = heapq.heappop(self._events)
            if kind == _ARRIVES:
                self._create(number)
            elif kind == _ENDS:
                self._end(number)
            self._settle()
            running = any(kind != _TICK for _, kind, _ in self._events[:2])
            if (
                self._scheduler.has_waiting_pods()
                and self._now >= self._next_tick
                and (running or kind != _TICK)
            ):
                self._next_tick = self._now + _TICK_SECONDS
                heapq.heappush(self._events, (self._next_tick, _TICK, 0))
        return Outcome(self._waits, len(self._evicted), self._lost)

    def _create(self, number: int) -> None:
        job, run = self._jobs[number], len(self._runs)
        pods = [_pod(job, run, index, self._now, evictable=self._evictable) for index in range(job.pods)]
        self._runs.append(_Run(number, pods))
        for pod in pods:
            self._run_of[pod.metadata.uid] = run
            self._scheduler.put_pod(pod)
        for pod in pods:
            self._schedule(pod)

    def _end(self, run: int) -> None:
        if (started := self._started.pop(run, None)) is None:
            return  # it was evicted earlier
        number, pods = self._runs[run]
        for pod in pods:
            self._scheduler.remove_pod(pod)
        if self._now - started < self._jobs[number].duration:
            self._lost += (self._now - started) * self._jobs[number].cards
            self._create(number)

    def _settle(self) -> None:
        self._wake()
        while self._make_room() | self._wake():
            pass

    def _wake(self) -> bool:
        woken = list(self._scheduler.pods_to_wake(self._now))
        for pod in woken:
            self._schedule(pod)
        return bool(woken)

    def _make_room(self) -> bool:
        scheduler = self._scheduler
        if not (found := scheduler.make_room(self._now, tuple)):
            return False
        for pod, plan in found.plans:
            nomination = records.Nomination(
                *plan.choice, expires=next(self._serial)
            )  # new, and never checked
            assert scheduler.nominate(pod, nomination, plan)
        scheduler.note_evicted(found.victims, self._now)
        for run in {self._run_of[uid] for uid in found.victims} - self._evicted:
            self._evict(run)
        return True

    def _evict(self, run: int) -> None:
        self._evicted.add(run)
        ends = self._now + _GRACE_SECONDS
        for pod in self._runs[run].pods:
            metadata = msgspec.structs.replace(pod.metadata, deletion_timestamp=_timestamp(ends))
            self._scheduler.put_pod(objects.Pod(metadata, pod.spec))
        heapq.heappush(self._events, (ends, _ENDS, run))

    def _schedule(self, pod: objects.Pod) -> None:
        scheduler, run = self._scheduler, self._run_of[pod.metadata.uid]
        if run in self._started:
            return
        if not (nodes := scheduler.filter(pod, self._nodes, self._now).nodes):
            # This keeps it waiting, as kube-scheduler's retries would, which take too long to replay.
            scheduler.put_unschedulable(pod, self._now, by_filter=False)
            return
        scores = scheduler.prioritize(pod, nodes) if len(nodes) > 1 else [0]
        node = nodes[scores.index(max(scores))]
        try:
            bound = [self._bind(pod, node)]
        except coscheduling.Waits:
            self._binding.setdefault(run, []).append((pod, node))
            return
        bound += itertools.starmap(self._bind, self._binding.pop(run, ()))
        number = self._runs[run].job
        assert len(bound) == self._jobs[number].pods, "a gang was bound in part"
        self._runs[run], self._started[run] = _Run(number, bound), self._now
        self._waits[number] = self._now - self._jobs[number].arrival
        heapq.heappush(self._events, (self._now + self._jobs[number].duration, _ENDS, run))

    def _bind(self, pod: objects.Pod, node: str) -> objects.Pod:
        _, choice = self._scheduler.begin_bind(pod.metadata.uid, node, self._now)
        self._scheduler.end_bind(pod.metadata.uid, rejected=False)
        annotations = pod.metadata.annotations | {names.PLACEMENT: records.encode(choice.placement)}
        replace = msgspec.structs.replace
        bound = objects.Pod(replace(pod.metadata, annotations=annotations), replace(pod.spec, node_name=node))
        self._scheduler.put_pod(bound)
        return bound


def _timestamp(seconds: int) -> str:
    return datetime.datetime.fromtimestamp(_EPOCH + seconds, datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _node(name: str) -> objects.Node:
    cards = tuple(records.Card(f"{name}-{n}", "Tesla V100", 32768, True) for n in range(CARDS_PER_NODE))
    annotations = {names.INVENTORY: records.encode(records.Inventory(cards))}
    status = objects.NodeStatus(allocatable={names.SLOT: "4096"})
    return objects.Node(objects.Metadata(name=name, uid=name, annotations=annotations), status=status)


def _pod(job: Job, run: int, index: int, now: int, *, evictable: bool) -> objects.Pod:
    intent = records.Intent({"main": (records.Ask(0, 100, 100),) * job.cards_per_pod})
    annotations = {names.INTENT: records.encode(intent), names.SAFE_TO_EVICT: str(evictable).lower()}
    if job.pods > 1:
        annotations |= {names.GANG: f"run-{run}", names.GANG_SIZE: str(job.pods)}
    name = f"run-{run}-{index}"
    metadata = objects.Metadata(
        name, job.namespace, name, annotations=annotations, creation_timestamp=_timestamp(now)
    )
    container = objects.Container("main", objects.Resources(limits={names.SLOT: "1"}))
    return objects.Pod(metadata, objects.PodSpec(containers=[container]))
