"""Invariants 2 and 3, under any order of scheduler calls, lost answers, a lagging watch and restarts."""

import collections
import json

import hypothesis
from hypothesis import stateful
from hypothesis import strategies as st

from extender.scheduler import cycle
from gpuslice.api import names, objects, records
from tests import builders
from tests.extender.helpers import World

NODES = (builders.node("a", 1000, 1600), builders.node("b", 800))
SIZES = {"a-0": 1000, "a-1": 1600, "b-0": 800}
ASKS = st.one_of(
    st.builds(builders.ask, mib=st.sampled_from([300, 500, 800]), core=st.sampled_from([0, 30, 60])),
    st.builds(builders.ask, percent=st.sampled_from([50, 100]), core=st.sampled_from([0, 50])),
)


def recount(placements):
    memory, core = collections.Counter(), collections.Counter()
    for placement in placements:
        for shares in placement["containers"].values():
            for share in shares:
                memory[share["uuid"]] += share["memoryMiB"]
                core[share["uuid"]] += share["core"]
    return {uuid: (memory[uuid], core[uuid]) for uuid in memory}


def placements(pods):
    return [json.loads(other.metadata.annotations[names.PLACEMENT]) for other in pods if other.spec.node_name]


class Ledger(stateful.RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.world = World(*NODES)
        self.live = {}  # the API server's truth
        self.seen = {}  # what the watch has delivered
        self.events = collections.deque()
        self.filtered = collections.deque()

    def change(self, uid, pod):
        self.live.pop(uid, None)
        if pod:
            self.live[uid] = pod
        self.events.append((uid, pod))

    @stateful.rule(
        containers=st.lists(st.lists(ASKS, min_size=1, max_size=2), min_size=1, max_size=2),
        soft=st.booleans(),
    )
    def create_and_filter(self, containers, soft):
        pod = builders.pod(containers={f"c{n}": asks for n, asks in enumerate(containers)})
        if soft:
            pod.spec.topology_spread_constraints = [{"whenUnsatisfiable": "ScheduleAnyway"}]
        self.change(pod.metadata.uid, pod)
        self.filter(pod)

    def filter(self, pod):
        if nodes := self.world.filter(pod).nodes:
            self.filtered.append((pod, nodes[-1]))

    @stateful.precondition(lambda self: self.filtered)
    @stateful.rule(outcome=st.sampled_from(["answered", "answered", "answer lost", "request lost"]))
    def bind(self, outcome):
        pod, node = self.filtered.popleft()
        uid = pod.metadata.uid
        try:
            _, choice = self.world.scheduler.begin_bind(uid, node, self.world.now)
        except cycle.Refusal:
            return
        possible = uid in self.live and not self.live[uid].spec.node_name
        if possible and outcome != "request lost":
            self.change(uid, builders.bound(pod, node, choice.placement))
        self.world.scheduler.end_bind(uid, rejected=outcome == "answered" and not possible)
        if outcome != "answered":
            self.filter(pod)

    @stateful.precondition(lambda self: self.live)
    @stateful.rule(pick=st.integers(0, 20))
    def delete(self, pick):
        self.change(list(self.live)[pick % len(self.live)], None)

    @stateful.rule(count=st.integers(1, 6))
    def deliver(self, count):
        for _ in range(min(count, len(self.events))):
            uid, pod = self.events.popleft()
            if pod:
                self.seen[uid] = pod
                self.world.scheduler.put_pod(pod)
            else:
                del self.seen[uid]
                self.world.scheduler.remove_pod(objects.Object(objects.Metadata(uid=uid)))

    @stateful.rule(seconds=st.sampled_from([1, 31, 71]))
    def wait(self, seconds):
        self.world.now += seconds
        for pod in self.world.scheduler.expire(self.world.now):
            self.world.scheduler.settle(pod.metadata.uid, self.live.get(pod.metadata.uid), self.world.now)

    @stateful.rule()
    def restart_changes_nothing(self):
        self.deliver(len(self.events))
        self.wait(100)
        before = self.world.used()
        self.world = World(*NODES)
        for pod in self.live.values():
            self.world.scheduler.put_pod(pod)
        assert self.world.used() == before

    @stateful.invariant()
    def no_card_is_over_committed(self):
        for uuid, (memory, core) in recount(placements(self.live.values())).items():
            assert memory <= SIZES[uuid]
            assert core <= 100

    @stateful.invariant()
    def the_ledger_is_the_live_pods_plus_the_holds(self):
        assumed = self.world.scheduler._reservations.of_kind(cycle.Kind.ASSUMED)
        holds = [reservation.choice.placement for reservation in assumed if reservation.choice]
        expected = recount([*placements(self.seen.values()), *(json.loads(records.encode(h)) for h in holds)])
        assert {uuid: load[:2] for uuid, load in self.world.used().items()} == expected


TestLedger = Ledger.TestCase
TestLedger.settings = hypothesis.settings(max_examples=120, stateful_step_count=40)
