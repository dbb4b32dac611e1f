import time

import pytest

from extender.cache import reservations
from extender.serve import evictor
from gpuslice.api import names
from gpuslice.k8s import kube
from tests import fake_api
from tests.builders import GI, ask, bound, node, pod, whole
from tests.extender.helpers import World

PODS, BUDGETS = "/api/v1/pods", "/apis/policy/v1/poddisruptionbudgets"


class Stage(World):
    def __init__(self, *nodes, policy=(), **tenants):
        """Each tenant is (card, GiB, priority)."""
        super().__init__(*nodes, policy=policy)
        self.api, self.annotations = fake_api.Server(), {}
        self.api.after = self._check
        self.preemptor = evictor.Preemptor(self.api.client, self.scheduler, "test")
        self.live = {}
        for name, (uuid, size, priority) in tenants.items():
            tenant = pod(
                ask(int(size * GI), uuids=(uuid,)), name=name, priority=priority, labels={"app": name[0]}
            )
            self.live[name] = bound(tenant, *self.place(tenant))
        self.api.put(PODS, *self.live.values())

    def _check(self, request):
        if request.verb == "patch":
            self.annotations |= request.body["metadata"]["annotations"]
        elif request.path.endswith("/eviction"):
            assert names.NOMINATION in self.annotations
        elif request.path.endswith("/events"):
            assert request.body["reason"] == "Preempted"

    @property
    def evicted(self):
        """A pod that was evicted twice is named twice."""
        sent = [request.body for request in self.api.sent(path="*/eviction")]
        return sorted(
            request["metadata"]["name"] for request in sent if not request["deleteOptions"]["dryRun"]
        )

    def preempt(self, asked):
        self.api.put(PODS, asked)
        self.refusal(asked)
        self.preemptor.consider(asked, self.names)
        self.preemptor.step(asked.metadata.uid)
        return self.evicted


def budget(app, allowed):
    selector = {"matchExpressions": [{"key": "app", "operator": "In", "values": [app]}]}
    return {
        "metadata": {"name": app, "namespace": "default"},
        "spec": {"selector": selector},
        "status": {"disruptionsAllowed": allowed},
    }


TWO = node("n", 8 * GI, 8 * GI)


@pytest.mark.parametrize(
    ("tenants", "victims"),
    [
        ({"a": ("n-0", 4, 1), "b": ("n-1", 4, 0)}, ["b"]),
        ({"a1": ("n-0", 3, 0), "a2": ("n-0", 3, 0), "b": ("n-1", 4, 0), "c": ("n-1", 1, 0)}, ["b"]),
        ({"a1": ("n-0", 3, 0), "a2": ("n-0", 3, 0), "b": ("n-1", 4, 5)}, ["a1", "a2"]),
        ({"a": ("n-0", 4, 10), "b": ("n-1", 4, 11)}, []),
        ({"a": ("n-0", 4, 10), "small": ("n-0", 1, 0), "b": ("n-1", 4, 10)}, []),
    ],
    ids=[
        "fragmented: the lowest",
        "the fewest",
        "lowest before fewest",
        "none is lower",
        "it would not help",
    ],
)
def test_victims(tenants, victims):
    assert Stage(TWO, **tenants).preempt(pod(ask(6 * GI), priority=10)) == victims


def test_the_best_node_is_chosen():
    stage = Stage(node("m", 8 * GI), node("n", 8 * GI), a1=("m-0", 4, 0), a2=("m-0", 4, 0), b=("n-0", 8, 0))
    assert stage.preempt(pod(whole(), priority=1)) == ["b"]


def test_among_very_many_tenants_none_goes_that_could_stay():
    stage = Stage(node("n", 8 * GI), **{f"t{n}": ("n-0", 0.25, 0) for n in range(32)})
    assert len(stage.preempt(pod(ask(4 * GI), priority=1))) == 16


def test_never_and_over_quota_evict_nobody():
    asked = pod(ask(8 * GI), priority=1)
    assert Stage(node("n", 8 * GI), policy="quota: {memory: 4Gi}", a=("n-0", 4, 0)).preempt(asked) == []
    asked.spec.preemption_policy = "Never"
    assert Stage(node("n", 8 * GI), a=("n-0", 4, 0)).preempt(asked) == []


@pytest.mark.parametrize(("allowed", "victims"), [(2, ["a1", "a2"]), (1, ["b"]), (0, ["b"])])
def test_a_disruption_budget_is_kept(allowed, victims):
    stage = Stage(TWO, a1=("n-0", 3, 0), a2=("n-0", 3, 0), b=("n-1", 4, 5))
    stage.api.put(BUDGETS, budget("a", allowed))
    assert stage.preempt(pod(ask(6 * GI), priority=10)) == victims


def test_nobody_goes_if_the_api_server_protects_one_of_the_victims():
    stage = Stage(node("n", 8 * GI), a=("n-0", 4, 0), b=("n-0", 4, 0))
    stage.api.fail(429, path="*/b/eviction")
    with pytest.raises(kube.ApiError):
        stage.preempt(pod(whole(), priority=1))
    assert stage.evicted == []


@pytest.mark.parametrize("restart", [False, True])
def test_the_freed_room_is_kept_for_the_pod_that_asked(restart):
    tenants = {"a": ("n-0", 4, 0), "b": ("n-1", 4, 1)}
    stage = Stage(TWO, **tenants)
    asked = pod(ask(6 * GI), name="asked", priority=10)
    assert stage.preempt(asked) == ["a"]
    if restart:
        asked.metadata.annotations |= stage.annotations
        stage = Stage(TWO, **tenants)
        stage.scheduler.put_pod(asked)
    assert stage.preempt(asked) == ([] if restart else ["a"])
    stage.scheduler.remove_pod(stage.live["a"])
    assert stage.filter(pod(ask(5 * GI))).nodes == []
    assert stage.woken() == ["asked"]
    assert stage.cards_for(asked) == ["n-0"]
    assert stage.used()["n-0"].memory_mib == 6 * GI


def test_a_nomination_expires_and_does_not_come_back_with_the_watch():
    stage = Stage(node("n", 8 * GI), a=("n-0", 4, 0))
    asked = pod(whole(), priority=1)
    stage.preempt(asked)
    stage.scheduler.remove_pod(stage.live["a"])
    stage.scheduler.expire(time.time() + 30 + evictor.SPARE_SECONDS + 1, reservations.Kind.NOMINATED)
    asked.metadata.annotations |= stage.annotations
    stage.scheduler.put_pod(asked)
    assert stage.used() == {}


def test_a_pod_that_is_ending_anyway_is_waited_for():
    stage = Stage(TWO, a=("n-0", 4, 0), b=("n-1", 4, 5))
    stage.live["b"].metadata.deletion_timestamp = "2030-01-01T00:00:00Z"
    stage.scheduler.put_pod(stage.live["b"])
    assert stage.preempt(pod(ask(6 * GI), priority=10)) == []
    assert "n-1" in stage.annotations[names.NOMINATION]


def test_the_schedulers_own_victims_are_completed_and_its_choice_is_held():
    stage = Stage(node("m", 8 * GI), node("n", 8 * GI), high=("m-0", 4, 99), a=("n-0", 4, 0))
    asked = pod(whole(), priority=1)
    amended = stage.preemptor.amend(asked, {"m": ["cpu-hog"], "n": ["cpu-hog-2"]})
    assert amended == {"n": ["cpu-hog-2", stage.live["a"].metadata.uid]}
    asked.status.nominated_node_name = "n"
    stage.api.put(PODS, asked)
    stage.preemptor.notice(asked)
    stage.preemptor.step(asked.metadata.uid)
    stage.scheduler.remove_pod(stage.live["a"])
    assert (stage.evicted, stage.filter(pod(ask(5 * GI))).nodes) == ([], [])


def test_nobody_goes_for_a_pod_whose_chosen_cards_would_pass_its_quota():
    cards = node("n", 24 * GI, 24 * GI)
    stage = Stage(cards, policy="quota: {memory: 30Gi}\nmatch: {namespaces: [team]}", a=("n-0", 20, 0))
    containers = {"init": [ask(20 * GI, uuids=("n-0",))], "main": [ask(20 * GI, uuids=("n-1",))]}
    assert (
        stage.preempt(pod(containers=containers, roles={"init": "init"}, namespace="team", priority=9)) == []
    )


def test_nobody_goes_if_room_was_made_since_the_refusal():
    stage = Stage(node("m", 8 * GI), node("n", 8 * GI), x=("m-0", 8, 0), y=("n-0", 8, 0))
    asked = pod(whole(), priority=1)
    stage.api.put(PODS, asked)
    stage.refusal(asked)
    stage.preemptor.consider(asked, stage.names)
    stage.scheduler.remove_pod(stage.live["x"])
    stage.preemptor.step(asked.metadata.uid)
    assert stage.evicted == []


def test_the_schedulers_victims_and_ours_share_one_budget():
    stage = Stage(node("n", 8 * GI), a1=("n-0", 4, 0), a2=("n-0", 4, 0))
    stage.api.put(BUDGETS, budget("a", 1))
    assert stage.preemptor.amend(pod(whole(), priority=1), {"n": [stage.live["a1"].metadata.uid]}) == {}


def test_a_higher_pod_takes_over_the_room_kept_for_a_lower_one():
    stage = Stage(node("n", 8 * GI), x=("n-0", 8, 0))
    middle, high = pod(whole(), priority=5), pod(whole(), priority=9)
    stage.preempt(middle)
    stage.scheduler.remove_pod(stage.live["x"])
    assert stage.preempt(high) == ["x"]
    assert (stage.filter(middle).nodes, stage.filter(high).nodes) == ([], ["n"])
