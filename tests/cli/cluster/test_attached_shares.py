"""Attached shares in `pods`, `nodes`, `top` and `why`, on a fake API server."""

import datetime
import json
from unittest import mock

import pytest

from gpuslice.api import names, records
from tests.cli.get import test_get
from tests.cli.get.test_get import NODES, PODS, REFUSAL, pod, rows, run

PIN = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n1"]}]}


@pytest.fixture
def api(monkeypatch):
    book = pod("book", 1)
    book["metadata"] |= {"annotations": {names.ATTACHABLE: "true"}, "labels": {"app": "lab"}}
    book["spec"]["containers"] = [{"name": "lab"}]
    made = test_get.serve(monkeypatch, book)
    made.put(NODES, test_get.node("n2"))
    for name in ("n1", "n2"):
        made.patch(f"{NODES}/{name}", {"status": {"allocatable": {"pods": "9"}}})
    return made


def holder(name, mib, to=("book", "lab"), *, waiting="", ended=False, in_use=True):
    made = pod(name, mib, waiting=waiting)
    intent = records.Intent({"main": (records.Ask(mib),)}, attach=records.Attachment(to[0], *to))
    state = (
        records.Attached("revoked", users=(records.User(7, "python"),))
        if ended
        else records.Attached("attached")
    )
    made["metadata"]["annotations"] |= {
        names.INTENT: records.encode(intent),
        names.ATTACHED: records.encode(state),
    }
    made["metadata"] |= {
        "labels": {names.HOLDER: to[0]},
        "finalizers": [names.IN_USE] * (in_use and not waiting),
    }
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [PIN]}}
    made["spec"]["affinity"] = {"nodeAffinity": required}
    if ended:
        made["status"] = {"phase": "Failed", "message": "past its deadline"}
    return made


def test_shares_add_up_under_the_target_until_they_are_released(api):
    api.put(
        PODS,
        holder("a", 2048),
        holder("b", 1024, ended=True),
        holder("c", 512, ended=True, in_use=False),
    )
    (row,) = rows("pods", "--no-headers")
    assert row.startswith("book Running lab n1 0 3Gi 20%")
    assert row.endswith("2Gi attached, 1Gi being released")
    assert "3Gi/8Gi" in rows("nodes")[1]
    assert "team/book (3Gi, 2Gi attached, 1Gi being released)" in rows("nodes")[1]
    assert json.loads(run("pods", "book", "-o", "json").stdout)["items"][0]["shares"][0]["holders"] == [
        "a",
        "b",
    ]


def test_use_is_held_against_the_sum_with_the_targets_own_share(api):
    api.put(PODS, pod("small", 1024), holder("a", 3072, ("small", "main")))
    (row,) = rows("top", "pod", "small", "--no-headers")
    assert row.startswith("small main n1 0 3Gi 4Gi")
    assert row.endswith("% 3Gi attached")


def test_a_target_is_found_by_name_and_labels_with_its_waiting_holder(api):
    api.put(
        PODS,
        holder("a", 1024),
        holder("b", 9999, waiting=REFUSAL),
        holder("c", 512, ("gone", "x")),
    )
    waiting, attached = rows("pods", "book", "--no-headers")
    assert waiting.startswith("b Waiting")
    assert "for book: asks" in waiting
    assert attached.endswith(" attached")
    assert rows("pods", "-l", "app=lab", "--no-headers") == [waiting, attached]
    assert rows("pods", "-l", "app=other") == []
    assert rows("pods", "c")[1].startswith("gone Running x")


def test_why_tells_a_target_of_each_holder(api, monkeypatch):
    now = datetime.datetime.now(datetime.UTC)
    stopped_clock = mock.Mock(**{"datetime.now.return_value": now})
    monkeypatch.setattr("cli.diagnose.attached.datetime", stopped_clock)
    assert "Attached shares:\n  none;" in run("why", "book").stdout
    timed = holder("a", 2048)
    timed["spec"]["activeDeadlineSeconds"] = 7230
    timed["status"]["startTime"] = (now - datetime.timedelta(minutes=30)).isoformat()
    api.put(PODS, timed, holder("b", 1024, ended=True), holder("c", 9999, waiting=REFUSAL))
    api.put(PODS, holder("d", 512, ended=True, in_use=False))
    a, b, c, d = json.loads(run("why", "book", "-o", "json").stdout)["attached"]
    assert a.startswith("holder a, for container 'lab': 2Gi and 10% of compute of n1-0")
    assert a.endswith("attached; 1h30m left")
    assert b.endswith("being released; kept open by python (pid 7)")
    assert f"waits: {REFUSAL}" in c
    assert d.endswith("has failed and holds nothing: past its deadline")


def test_why_keeps_a_holder_to_its_node_and_counts_a_lingering_one(api):
    cards = (records.Card("n1-0", "A10", 8192, True),)
    inventory = records.encode(records.Inventory(cards, attaches=True))
    api.patch(f"{NODES}/n1", {"metadata": {"annotations": {names.INVENTORY: inventory}}})
    api.put(PODS, holder("old", 6144, ended=True), holder("new", 4096, waiting=REFUSAL))
    printed = run("why", "new").stdout
    assert "Attach pod for:\n  container 'lab' of pod book" in printed
    assert "2Gi free" in printed
    assert "Wait for team/old to end" in printed
    assert not any(word in printed for word in ("n2", "nodeName", "affinity", "kubectl delete"))
