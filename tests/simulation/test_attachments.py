"""A policy preview judges an attached card as the extender does."""

import json

import msgspec
import pytest

from cli.simulation import edits, previews
from gpuslice import kube, names, records
from policies import schema
from tests import builders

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
    return {(each.pod.removeprefix("team/"), each.effect) for each in found}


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


class Api:
    """Lists pods by the two selectors that a preview may use."""

    def __init__(self, *pods):
        self._pods = pods

    def read(self, path, kind, query=None):
        if "/configmaps/" in path:
            raise kube.ApiError(404, "not found")
        pods = self._pods
        if "fieldSelector" in query:
            pods = [each for each in pods if each.get("status", {}).get("phase") != "Failed"]
        if "labelSelector" in query:
            pods = [each for each in pods if query["labelSelector"] in each["metadata"].get("labels", {})]
        spaces = [{"metadata": {"name": names.NAMESPACE}}]
        items = {"namespaces": spaces, "nodes": msgspec.to_builtins(NODES), "pods": pods, "configmaps": []}
        page = {"metadata": {"resourceVersion": "1"}, "items": items[path.rpartition("/")[2]]}
        return msgspec.json.decode(json.dumps(page), type=kind)


@pytest.mark.parametrize(("finalizers", "waits"), [([names.IN_USE], True), ([], False)])
def test_a_finished_holder_counts_while_its_card_is_in_use(finalizers, waits):
    api = Api(TARGET, holder("Failed", finalizers), asking("new", 4096))
    edit = schema.PlacementPolicy(name="p", quota=schema.Quota(memory=8192))
    found = edits.effects(previews.read(api, names.NAMESPACE), [edit])
    assert [each.effect for each in found] == ["policy"] + ["waits"] * waits
    assert {each.pod for each in found} == {"team/new"}
