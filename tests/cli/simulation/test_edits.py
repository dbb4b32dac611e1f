import copy

import pytest

from cli.simulation import edits
from gpuslice.api import names, records
from tests import builders
from tests.extender import helpers

NODES = [builders.node("a", 24576), builders.node("b", builders.card("b-0", model="NVIDIA L4"))]


def pod(name, mib, card=None):
    resources = {names.MEMORY: f"{mib}Mi", names.SLOT: "1"}
    annotations = {names.INTENT: records.encode(records.Intent({"main": (builders.ask(mib),)}))}
    spec = {
        "schedulerName": names.SCHEDULER,
        "containers": [{"name": "main", "resources": {"limits": resources, "requests": resources}}],
    }
    if card:
        annotations[names.PLACEMENT] = records.encode(
            records.Placement({"main": (records.Share(card, mib),)})
        )
        spec["nodeName"] = card[0]
    metadata = {"name": name, "namespace": "team", "uid": name, "annotations": annotations}
    return {"metadata": metadata, "spec": spec}


def effects(edit, *pods, stored=()):
    snapshot = edits.Snapshot(helpers.policies(*stored).all, {"team": {"tier": "low"}}, NODES, pods)
    untouched = copy.deepcopy(pods)
    found = edits.effects(snapshot, helpers.policies(edit).all)
    assert pods == untouched
    return {(effect.pod.removeprefix("team/"), effect.effect): effect.detail for effect in found}


def test_a_limit_refuses_only_the_pods_above_it():
    edit = "name: low\nmatch: {namespaceLabels: {tier: low}}\nlimits: {memory: 4Gi}"
    found = effects(edit, pod("big", 8192, "a-0"), pod("small", 1024, "a-0"))
    assert found.keys() == {("big", "policy"), ("small", "policy"), ("big", "refused")}
    assert found["small", "policy"] == "from (none) to low"


def test_a_withdrawn_card_moves_its_pods_or_makes_them_wait():
    pods = pod("big", 16384, "a-0"), pod("small", 1024, "a-0"), pod("other", 16384, "b-0")
    found = effects("kind: CardPolicy\nwithdraw: [a-0]", *pods)
    assert found.keys() == {("big", "waits"), ("small", "moves")}
    assert found["small", "moves"] == "node b, b-0"


def test_a_raised_quota_lets_only_as_many_run_as_it_has_room_for():
    pods = pod("running", 4096, "a-0"), pod("first", 4096), pod("second", 4096)
    found = effects("name: q\nquota: {memory: 8Gi}", *pods, stored=["name: q\nquota: {memory: 4Gi}"])
    assert found.keys() == {("first", "runs")}


def test_opting_in_changes_the_scheduler_of_a_pod_without_a_gpu():
    plain = {**pod("web", 1), "spec": {"containers": [{"name": "main"}], "nodeName": "a"}}
    plain["metadata"]["annotations"] = {}
    assert effects("cpuOnlyPods: true", plain)["web", "scheduler"] == names.SCHEDULER


@pytest.mark.parametrize("edit", ["name: q\nrequire: {models: [L4]}", "match: {namespaces: [elsewhere]}"])
def test_what_is_already_so_is_not_blamed_on_the_edit(edit):
    assert effects(edit, pod("old", 4096, "a-0"), stored=["name: q\nrequire: {models: [L4]}"]) == {}


def test_a_queue_shows_whose_pods_it_takes_which_could_be_evicted_and_which_would_wait():
    pods = pod("first", 12288, "a-0"), pod("second", 12288, "a-0")
    owner = "kind: Queue\nname: owner\nmatch: {namespaces: [other]}\nguarantee: {cards: 1}"
    low = "kind: Queue\nname: low\nmatch: {namespaceLabels: {tier: low}}\n"
    assert effects(low + "guarantee: {cards: 1}", *pods, stored=[owner]) == {
        (name, "queue"): "from (none) to low" for name in ("first", "second")
    }
    found = effects(low + "guarantee: {cards: 0.5}", *pods, stored=[owner, low + "guarantee: {cards: 1}"])
    assert found["first", "borrows"] == "queue 'low' would borrow 0.5 cards"
    assert "over the limit" in effects(low + "limit: {cards: 0.5}", *pods, stored=[low])["first", "waits"]
