"""`why` on made-up clusters. Each patch is judged again through the webhook and the real scheduling cycle."""

import copy
import itertools

import hypothesis
import msgspec
import pytest
from hypothesis import strategies

from cli.diagnose import answers, facts, printer
from gpuslice.api import names, records
from tests import builders
from tests.builders import GI, card
from tests.extender.helpers import World, policies
from tests.webhook import helpers as webhook
from tests.webhook.helpers import container

_serial = itertools.count()
REFUSED = {
    "conditions": [{"type": "PodScheduled", "status": "False", "message": "0/1 nodes. preemption: no"}]
}


def node(*cards, name="node-1", cpu="8", inventory=None, labels=None, **spec):
    plain = msgspec.to_builtins(
        builders.node(name, *cards, labels=labels, allocatable={"cpu": cpu, "pods": "99"})
    )
    if inventory:
        plain["metadata"]["annotations"][names.INVENTORY] = records.encode(inventory)
    return msgspec.convert(plain | {"spec": spec}, facts.Node)


def merge(base, patch):
    """The part of a strategic merge that `why` uses."""
    if isinstance(patch, list) and "name" in patch[0]:
        edits = {item["name"]: item for item in patch}
        return [merge(item, edits.get(item["name"], {})) for item in base]
    if not isinstance(patch, dict):
        return patch
    merged = {**base, **{key: merge(base.get(key) or {}, item) for key, item in patch.items()}}
    return {key: item for key, item in merged.items() if item is not None}


class Cluster:
    def __init__(self, *nodes, policy=()):
        self.nodes, self.pods, self.world = nodes, [], World(*nodes, policy=policy)

    def admit(self, manifest, name="sample", namespace="team"):
        admitted = webhook.admit(copy.deepcopy(manifest), self.world.policies)
        admitted["metadata"] |= {"name": name, "namespace": namespace, "uid": f"uid-why-{next(_serial)}"}
        return msgspec.convert(admitted, facts.Pod)

    def run(self, name, namespace="team", **amounts):
        pod = self.admit(webhook.pod(container(**amounts)), name, namespace)
        choice = self.world.place(pod)
        self.pods.append(msgspec.convert(msgspec.to_builtins(builders.bound(pod, *choice)), facts.Pod))
        return self.pods[-1]

    def why(self, manifest):
        return answers.answer(
            facts.Facts(self.admit(manifest), REFUSED, self.nodes, self.pods, self.world.policies)
        )

    def check(self, manifest):
        """The text of each plan. Those that only edit the pod are tried."""
        found = self.why(manifest)
        for plan in found.plans:
            if all(change.patch for change in plan.changes):
                edited = manifest
                for change in plan.changes:
                    edited = merge(edited, change.patch)
                assert "has room on" in self.why(edited).summary, plan
                pod = self.admit(edited)
                assert self.world.filter(pod).nodes, plan
                self.world.scheduler.remove_pod(pod)
        return [" + ".join(change.text for change in plan.changes) for plan in found.plans]


def fragmented():
    cluster = Cluster(node(24 * GI, 24 * GI), policy="strategy: spread")
    for name, memory in (("c", "12Gi"), ("a", "6Gi"), ("b", "4Gi")):
        cluster.run(name, memory=memory)
    return cluster


def test_a_fragmented_node_is_told_in_figures_and_names():
    cluster, manifest = fragmented(), webhook.pod(container(memory="20Gi"))
    assert (
        "needs 20Gi, but node-1's best card has 14Gi free and is used by a and b"
        in cluster.why(manifest).summary
    )
    assert cluster.check(manifest) == [
        "give container 'app' the limit gpuslice.io/memory: 14Gi",
        "wait for team/a to end",
        "give container 'app' the limit gpuslice.io/cards: 2",
    ]


def test_the_event_names_no_pod_of_another_namespace():
    cluster = Cluster(node(24 * GI))
    for name, namespace in (("mine", "team"), ("secret", "other"), ("hidden", "other")):
        cluster.run(name, namespace, memory="4Gi")
    pod = cluster.admit(webhook.pod(container(memory="20Gi")))
    (told,) = cluster.world.scheduler.explain(pod, cluster.world.filter(pod).refused).values()
    assert told.endswith("has 12Gi free and is used by mine and 2 pods of other namespaces)")
    assert "other/hidden" in cluster.why(webhook.pod(container(memory="20Gi"))).summary


def on(*cards, policy=(), **fields):
    return Cluster(node(*cards, **fields), policy=policy)


def asks(**amounts):
    return webhook.pod(container(**amounts))


WHOLE = asks(cards=1)
SPLIT = webhook.pod(container("a"), container("b"), request="memory=40Gi", split="a=1,b=1")
PAIR = webhook.pod(container("a", memory="1Gi"), container("b", memory="1Gi"))
ALIAS = "kind: Settings\naliases: [{resource: example.com/t4, models: [T4]}]"
WITH_INIT = webhook.pod(container(cards=1, other={"cpu": "2"}), init=[container("load", other={"cpu": "8"})])
PINNED = WHOLE | {"spec": WHOLE["spec"] | {"nodeName": "bare"}}
BARE = {"metadata": {"name": "bare"}, "status": {"allocatable": {"pods": "9"}}}
T4 = card("GPU-t4", 16 * GI, "Tesla T4")
TAINT = [{"key": "gpu", "value": "yes", "effect": "NoSchedule"}]
LEFT = records.Inventory((), left_out=(records.LeftOut("GPU-x", "A10", "another device plugin serves it"),))


@pytest.mark.parametrize(
    ("cluster", "manifest", "cause", "change"),
    [
        (on(T4), asks(memory="99Gi"), "largest suitable card has 16Gi", "memory: 16Gi"),
        (on(T4), asks(cards=2), "needs 2 cards, but node-1 has 1", "cards: 1"),
        (on(T4), webhook.pod(container(cards=1), models="H100"), "has Tesla T4 16Gi", "models: 'H100'"),
        (on(T4, policy="require: {models: [L4]}"), WHOLE, "model", "`require`"),
        (on(T4, policy="quota: {memory: 1Gi}"), asks(memory="9Gi"), "quota", "quota.memory to 9Gi"),
        (on(T4, policy="quota: {core: 40}"), asks(memory="1Gi", core=50), "quota", "core: 40"),
        (on(card("GPU-b", healthy=False, problem="Xid 79")), WHOLE, "Xid 79", "repair card GPU-b"),
        (on(inventory=records.Inventory((T4,), draining=True)), WHOLE, "stopped", "agent of node-1"),
        (Cluster(msgspec.convert(BARE, facts.Node)), WHOLE, "no gpuslice agent", "run the agent on bare"),
        (on(inventory=LEFT), WHOLE, "another device plugin", "offer card GPU-x"),
        (on(T4, cpu="1500m"), asks(cards=1, other={"cpu": "4"}), "needs 4 of cpu", "cpu: 1500m"),
        (on(T4, taints=TAINT), WHOLE, "taint gpu=yes:NoSchedule", "tolerate the taint gpu"),
        (on(T4, unschedulable=True), WHOLE, "cordoned", "uncordon node-1"),
        (on(T4), asks(other={"nvidia.com/gpu": "1"}), "nvidia.com", "cards: 1 in place of nvidia.com/gpu"),
        (on(T4), asks(other={"aliyun.com/gpu-mem": "20"}), "needs 20Gi", "in place of aliyun.com/gpu-mem"),
        (on(T4), SPLIT, "needs 20Gi", "remove the annotation gpuslice.io/request"),
        (on(T4, taints=TAINT), asks(memory="20Gi"), "taint", "gpu + give container"),
        (on(T4, policy="defaults: {core: 60}"), asks(memory="20Gi", core=0), "needs 20Gi", "memory: 16Gi"),
        (on(*(card(name, healthy=False) for name in "ab")), asks(cards=2), "unhealthy", "; repair card b"),
        (on(T4, policy="containers: apart"), PAIR, "2 cards to keep its containers apart", "containers: any"),
        (on(T4, policy=ALIAS), asks(other={"example.com/t4": "2"}), "needs 2 cards", "models: T4"),
        (on(T4, cpu="4"), WITH_INIT, "needs 8 of cpu", "let container 'load' request cpu: 4"),
        (Cluster(node(T4), msgspec.convert(BARE, facts.Node)), PINNED, "no gpuslice agent", "its nodeName"),
    ],
)
def test_each_cause_is_named_with_a_change(cluster, manifest, cause, change):
    assert cause in cluster.why(manifest).summary
    assert change in cluster.check(manifest)[0]


def test_waiting_ranks_before_a_cut_to_next_to_nothing():
    cluster = on(24 * GI)
    for name in "abcd":
        cluster.run(name, memory="6143Mi")
    assert cluster.check(asks(memory="20Gi")) == ["wait for team/a, team/b, team/c and team/d to end"]


def test_a_whole_card_is_not_said_to_be_short_of_overcommitted_memory():
    cluster = on(24 * GI, policy="kind: CardPolicy\novercommit: {memory: 2, core: 2}")
    cluster.run("a", memory="1Gi")
    assert (
        "needs a whole card, but node-1's best card has 1Gi allocated and is used by a"
        in cluster.why(WHOLE).summary
    )


def test_two_edits_of_a_request_are_told_as_one():
    assert on(24 * GI).check(asks(memory="60Gi", cards=2))[0] == (
        "give container 'app' the limits gpuslice.io/memory: 24Gi, gpuslice.io/cards: 1"
    )


def test_the_quota_counts_what_the_namespace_has_on_other_nodes():
    cluster = Cluster(node(T4), node(24 * GI, name="node-2"), policy="quota: {memory: 24Gi}")
    cluster.run("first", memory="20Gi")
    assert cluster.check(webhook.pod(container(memory="5Gi")))[:2] == [
        "give container 'app' the limit gpuslice.io/memory: 4Gi",
        "in PlacementPolicy 'policy-0', raise quota.memory to 25Gi",
    ]


amounts = strategies.fixed_dictionaries(
    {"memory": strategies.sampled_from(["2Gi", "9Gi", "20Gi", "30Gi"])},
    optional={"core": strategies.sampled_from([30, 80]), "cards": strategies.integers(1, 3)},
)


@hypothesis.settings(max_examples=40, derandomize=True, deadline=None)
@hypothesis.given(strategies.lists(amounts, max_size=5), strategies.lists(amounts, min_size=1, max_size=2))
def test_why_agrees_with_the_extender_and_its_changes_work(tenants, wanted):
    cluster = Cluster(node(24 * GI, T4), node(24 * GI, name="node-2"))
    for number, tenant in enumerate(tenants):
        trial = cluster.admit(webhook.pod(container(**tenant)))
        fits = cluster.world.filter(trial).nodes
        cluster.world.scheduler.remove_pod(trial)
        if fits:
            cluster.run(f"tenant-{number}", **tenant)
    manifest = webhook.pod(*(container(f"c{n}", **amounts) for n, amounts in enumerate(wanted)))
    cluster.check(manifest)
    assert ("has room" in cluster.why(manifest).summary) == bool(
        cluster.world.filter(cluster.admit(manifest)).nodes
    )


def test_a_running_pod_is_told_where_it_is_and_under_which_policy():
    cluster = Cluster(node(T4), policy="name: old")
    pod = cluster.run("web", memory="4Gi", core=30)
    pod.status.phase = "Running"
    status = {"conditions": [{"type": "Ready", "status": "True"}]}
    printed = "\n".join(
        printer.lines(answers.answer(facts.Facts(pod, status, cluster.nodes, [], policies("name: new"))))
    )
    assert "Pod team/web is running on node-1\n" in printed
    assert "container 'app' has 4Gi and 30% of compute of GPU-t4 (Tesla T4)" in printed
    assert "old when it was placed; now new" in printed


def test_with_few_rights_it_gives_the_request_the_schedulers_words_and_what_is_missing():
    pod = Cluster().admit(webhook.pod(container(memory="4Gi"), models="A10\x1b[2J"))
    printed = "\n".join(printer.lines(answers.answer(facts.Facts(pod, REFUSED, missing=["list nodes"]))))
    for wanted in ("1 card with 4Gi", "A10\\x1b[2J", "says:\n  0/1 nodes.\n", "right to:\n  list nodes"):
        assert wanted in printed
