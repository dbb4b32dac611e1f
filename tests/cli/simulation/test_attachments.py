"""A policy preview judges an attached card as the extender does."""

import pytest

from cli.simulation import edits, previews
from gpuslice.api import names, records
from policies.api import schema
from tests import builders, fake_api

NODES = [builders.node("a", 24576), builders.node("b", 24576)]
TEAM = schema.PodMatch(pod_labels={"app": "train"})
TARGET = {
    "metadata": {"name": "target", "namespace": "team", "uid": "target", "labels": {"app": "train"}},
    "spec": {"containers": [{"name": "main"}], "nodeName": "a"},
}


def asking(name, mib, attach=None):
    limits = {names.MEMORY: f"{mib}Mi", names.SLOT: "1"}
    intent = records.Intent({"main": (builders.ask(mib),)}, attach=attach)
    annotations = {names.INTENT: records.encode(intent)}
    container = {"name": "main", "resources": {"limits": limits, "requests": limits}}
    return {
        "metadata": {"name": name, "namespace": "team", "uid": name, "annotations": annotations},
        "spec": {"schedulerName": names.SCHEDULER, "containers": [container]},
    }


def holder(phase="Running", finalizers=(names.IN_USE,)):
    pod = asking("holder", 8192, records.Attachment("target", "target", "main", {"app": "train"}))
    placement = records.Placement({"main": (records.Share("a-0", 8192),)})
    pod["metadata"] |= {"labels": {names.HOLDER: "target"}, "finalizers": list(finalizers)}
    pod["metadata"]["annotations"] |= {names.ATTACH_TO: "target", names.PLACEMENT: records.encode(placement)}
    pod["spec"]["nodeName"] = "a"
    return pod | {"status": {"phase": phase}}


def effects(edit, *pods):
    found = edits.effects(edits.Snapshot([], {}, NODES, pods), [edit])
    return {(effect.pod.removeprefix("team/"), effect.effect) for effect in found}


@pytest.mark.parametrize(
    ("rule", "effect"),
    [({"limits": schema.Limits(memory=4096)}, "refused"), ({"quota": schema.Quota(memory=4096)}, "waits")],
)
def test_a_holder_comes_under_the_policy_of_its_target(rule, effect):
    edit = schema.PlacementPolicy(name="p", match=TEAM, **rule)
    assert effects(edit, TARGET, holder()) == {("holder", "policy"), ("holder", effect)}


def test_a_holder_cannot_move_away_from_its_target():
    edit = schema.CardPolicy(name="p", withdraw=("a-0",))
    assert effects(edit, TARGET, holder()) == {("holder", "waits")}


def test_a_pod_that_waits_for_the_driver_keeps_its_scheduler():
    container = {"name": "main", "resources": {"limits": {names.DRIVER: "1"}}}
    target = {
        "metadata": TARGET["metadata"] | {"annotations": {names.ATTACHABLE: "true"}},
        "spec": {"containers": [container], "schedulerName": "default-scheduler"},
    }
    assert effects(schema.PlacementPolicy(name="p", cpu_only_pods=True), target) == {("target", "policy")}


@pytest.mark.parametrize(("finalizers", "waits"), [([names.IN_USE], True), ([], False)])
def test_a_finished_holder_counts_while_its_card_is_in_use(finalizers, waits):
    api = fake_api.Server()
    api.put("/api/v1/namespaces", {"metadata": {"name": names.NAMESPACE}})
    api.put("/api/v1/nodes", *NODES)
    api.put("/api/v1/pods", TARGET, holder("Failed", finalizers), asking("new", 4096))
    edit = schema.PlacementPolicy(name="p", quota=schema.Quota(memory=8192))
    found = edits.effects(previews.read(api.client, names.NAMESPACE), [edit])
    assert [effect.effect for effect in found] == ["policy"] + ["waits"] * waits
    assert {effect.pod for effect in found} == {"team/new"}
