"""A `World` that also wakes waiting pods, lets binds wait for each other, and evicts."""

import math

import msgspec

from extender.preemption import disruption_budgets
from extender.scheduler import coscheduling, cycle
from gpuslice.api import names, objects, records
from tests import builders
from tests.builders import GI, whole
from tests.extender.helpers import World


def queue(name, guarantee=None, more="minRuntime: 0"):
    """For the namespace of that name."""
    promised = f"guarantee: {{cards: {guarantee}}}\n" if guarantee else ""
    return f"kind: Queue\nname: {name}\nmatch: {{namespaces: [{name}]}}\n{promised}{more}"


def nodes(count, cards, **options):
    return [builders.node(f"n{number}", *[24 * GI] * cards, **options) for number in range(count)]


def pod(name, cards=1, *, annotations=None, share=None, **options):
    """`a/x` is in namespace `a`."""
    namespace, _, name = name.rpartition("/")
    asks = [share] if share else [whole()] * cards
    made = builders.pod(*asks, name=name, namespace=namespace or "default", **options)
    made.metadata.annotations.update(annotations or {})
    return made


def pods(name, count, cards=1, **options):
    return [pod(f"{name}-{number}", cards, **options) for number in range(count)]


def gang(name, size, cards=1, **options):
    annotations = {names.GANG: name, names.GANG_SIZE: str(size)}
    return pods(name, size, cards, annotations=annotations, **options)


def budget(namespace, allowed):
    status = {"disruptionsAllowed": allowed}
    body = {"metadata": {"name": "keep", "namespace": namespace}, "spec": {"selector": {}}, "status": status}
    return msgspec.convert(body, disruption_budgets.Budget)


class Teams(World):
    def __init__(self, *nodes, policy=(), budgets=()):
        super().__init__(*nodes, policy=policy)
        self.nodes, self.budgets = nodes, budgets
        self.live, self.said = {}, {}  # by UID
        self.evicted, self.preemptions = [], []
        self.bindings_left = math.inf  # after which the extender is as good as dead
        self._binds = {}

    def create(self, *created):
        for one in created:
            self.live[one.metadata.uid] = one
            self.scheduler.put_pod(one)
            self._schedule(one)
        self.settle()
        return created

    def end(self, *ended):
        for one in ended:
            self._remove(one.metadata.uid)
        self.settle()

    def wait(self, seconds):
        self.now += seconds
        self.scheduler.expire(self.now)
        for one in self._unbound():  # kube-scheduler tries each again
            self._schedule(one)
        self.settle()

    def restart(self):
        self.scheduler, self._binds = cycle.Scheduler(lambda: self.policies), {}
        self.bindings_left = math.inf
        for node in self.nodes:
            self.scheduler.put_node(node)
        for one in self.live.values():
            self.scheduler.put_pod(one)
        self.wait(0)

    def settle(self):
        for _ in range(200):
            if not (self._wake() or self._make_room() or self._wake()):
                return
        raise AssertionError("it never settles")

    def running(self, prefix=""):
        keys = (one.key.removeprefix("default/") for one in self.live.values() if one.spec.node_name)
        return sorted(key for key in keys if key.startswith(prefix))

    def node_of(self, one):
        return self.live[one.metadata.uid].spec.node_name

    def told(self, one):
        self._schedule(one)
        return self.said[one.metadata.uid]

    def _unbound(self):
        return [one for one in self.live.values() if not one.spec.node_name]

    def _wake(self):
        woken = list(self.scheduler.pods_to_wake(self.now))
        for one in woken:
            self._schedule(one)
        return woken

    def _remove(self, uid):
        if one := self.live.pop(uid, None):
            self._binds.pop(uid, None)
            self.scheduler.remove_pod(one)

    def _make_room(self):
        if not (found := self.scheduler.make_room(self.now, lambda: self.budgets)):
            return False
        for one, plan in found.plans:
            assert self.scheduler.nominate(one, records.Nomination(*plan.choice, expires=math.inf), plan)
        self.preemptions.append(found)
        self.scheduler.note_evicted(found.victims, self.now)
        for uid, claim in found.victims.items():
            self.evicted.append(self.live[uid].key.removeprefix("default/"))
            for kept in self.budgets:
                kept.status.disruptions_allowed -= kept.covers(claim)
            self._remove(uid)
        return True

    def _schedule(self, one):
        uid = one.metadata.uid
        if uid in self._binds or uid not in self.live or self.live[uid].spec.node_name:
            return
        verdict = self.filter(one)
        self.said[uid] = "; ".join(sorted(set(verdict.refused.values())))
        if verdict.nodes:
            self._binds[uid] = verdict.nodes[0]
            for other in [uid, *(other for other in self._binds if other != uid)]:
                self._bind(other)

    def _bind(self, uid):
        try:
            _, choice = self.scheduler.begin_bind(uid, self._binds[uid], self.now)
        except coscheduling.Waits:
            return
        except cycle.Refusal:
            del self._binds[uid]
            return
        if self.bindings_left:
            self.bindings_left -= 1
            self.scheduler.end_bind(uid, rejected=False)
            self.live[uid] = builders.bound(self.live[uid], self._binds.pop(uid), choice.placement)
            self.scheduler.put_pod(self.live[uid])


def controlled(*members):
    for member in members:
        member.metadata.owner_references = [objects.Owner("Job", "job", "uid-job", controller=True)]
    return members
