"""The watchdog, on a clock of its own: one step is one second."""

import pytest

from agent.controllers import watchdog
from agent.node import events
from gpuslice.api import usage_reports
from gpuslice.k8s import kube
from policies.api import policy_set
from tests import fake_api
from tests.agent import helpers
from tests.extender.helpers import policies

EVICT = "enforce: evict\ngrace: 5s\nname: strict"


class Node:
    def __init__(self, *policy, pod=None):
        self.policies = policies(*policy)
        self.pod = pod or helpers.pod("hog", main=1000)
        self.now, self.events, self.evictions, self.api = 0, [], [], fake_api.Server()
        self.api.put("/api/v1/pods", self.pod)
        self.api.before = self._note
        client = self.api.client
        self._watchdog = watchdog.Watchdog(client, events.Reporter(client, "node-1"), lambda: self.policies)

    def _note(self, request):
        if request.path.endswith("/eviction"):
            self.evictions.append(self.now)
        else:
            about = "{kind} {name}".format(**request.body["involvedObject"])
            self.events.append((self.now, request.body["reason"], request.body["message"], about))

    def use(self, *mibs, granted=1000, owned=True):
        owner = (self.pod.key, self.pod.metadata.uid, "main") if owned else ("", "", "")
        for mib in mibs:
            found = usage_reports.Usage(
                ("GPU-a",), (usage_reports.Use("GPU-a", *owner, granted, 0, mib, 0, (77,)),)
            )
            self._watchdog.step(found, {self.pod.metadata.uid: self.pod}, self.now)
            self.now += 1
        return [event[:2] for event in self.events]


def test_by_default_an_offender_is_reported_once_and_stays():
    node = Node()
    assert (node.use(*[2048] * 600), node.evictions) == ([(2, "OverShare")], [])
    assert "Container main uses 2Gi of card GPU-a, and was granted 1000Mi" in node.events[0][2]


def test_the_report_is_repeated_before_its_event_expires():
    assert [when for when, _ in Node().use(*[2048] * 3600)] == [2, 1802]


def test_it_is_evicted_once_after_the_grace():
    node = Node(EVICT)
    assert (node.use(*[2048] * 20), node.evictions) == ([(2, "OverShare"), (5, "EvictedOverShare")], [5])
    assert "policy 'strict' evicts after 5s" in node.events[0][2]


def test_short_spikes_are_left_alone():
    node = Node(EVICT)
    assert (node.use(*[9000, 9000, 500, 500, 500] * 20), node.evictions) == ([], [])


def test_a_short_dip_buys_no_new_grace():
    node = Node(EVICT)
    node.use(*[9000, 9000, 9000, 9000, 500] * 4)
    assert node.evictions == [7]


@pytest.mark.parametrize(
    ("tolerance", "most"),
    [("", 1050), ("tolerance: 0", 1000), ("tolerance: 12.5 %", 1125), ("tolerance: 1Gi", 2024)],
)
def test_the_tolerance_is_exact(tolerance, most):
    assert Node(f"{EVICT}\n{tolerance}").use(*[most] * 10) == []
    assert Node(f"{EVICT}\n{tolerance}").use(*[most + 1] * 10)[-1] == (5, "EvictedOverShare")


def test_an_edit_of_the_policy_applies_to_running_pods():
    node = Node(EVICT)
    node.use(*[2048] * 4)
    node.policies = policies("enforce: report")
    node.use(*[2048] * 20)
    assert node.evictions == []
    node.policies = policies(EVICT)
    node.use(2048)
    assert node.evictions == [24]


def test_a_disruption_budget_is_named_once_and_asked_again():
    node = Node(EVICT)
    node.api.fail(429, path="*/eviction", message="Cannot evict pod")
    assert node.use(*[2048] * 30) == [(2, "OverShare"), (5, "EvictionBlocked")]
    assert "A disruption budget protects the pod" in node.events[1][2]
    node.api.recover()
    assert (node.use(*[2048] * 30)[2:], node.evictions) == ([(35, "EvictedOverShare")], [5, 15, 25, 35])


def test_a_pod_whose_policy_cannot_be_told_is_not_evicted():
    def away(_):
        raise kube.ApiError(0, "no answer")

    node = Node()
    both = policies(EVICT, "priority: 1\nmatch: {namespaceLabels: {lenient: 'yes'}}")
    node.policies = policy_set.PolicySet(both.all, {}, away)
    assert (node.use(*[2048] * 20), node.evictions) == ([(2, "OverShare")], [])


def test_a_tenant_on_another_card_has_no_tolerance():
    node = Node(f"{EVICT}\ntolerance: 1Gi")
    assert node.use(*[100] * 6, granted=0) == [(2, "CardNotGranted"), (5, "EvictedOverShare")]


def test_a_pod_without_a_share_is_only_reported_and_an_exempt_one_not_at_all():
    plain = helpers.pod("web", main=None)
    assert Node(EVICT, pod=plain).use(*[100] * 20, granted=0) == [(2, "CardNotGranted")]
    assert (
        Node("kind: Settings\nexempt: [{namespaces: [default]}]", pod=plain).use(*[100] * 9, granted=0) == []
    )


def test_processes_of_no_pod_are_reported_on_the_node():
    node = Node(EVICT)
    assert node.use(*[100] * 60, granted=0, owned=False) == [(30, "CardNotGranted")]
    assert (node.events[0][3], "PID 77" in node.events[0][2], node.evictions) == ("Node node-1", True, [])
