"""`gpuslice defrag` and the whole extender, over the fake API server."""

import datetime

import pytest

from cli.maintenance import defrag
from gpuslice.api import defrag_requests, names
from tests import builders
from tests.builders import GI, ask, whole
from tests.extender import served, teams
from tests.extender.controllers import upkeep

LONG_AGO = "2020-01-01T00:00:00Z"


def fragmented(*waiting, cards=4, settings="", budget=None, policy=""):
    api = upkeep.server(
        builders.node("n", *[24 * GI] * cards), policy=f"Settings\n{settings}" if settings else policy
    )
    for card in range(cards):
        upkeep.running(api, upkeep.owned(builders.pod(ask(10 * GI), name=f"web-{card}")), f"n-{card}")
    if budget is not None:
        api.put(upkeep.BUDGETS, teams.budget("default", budget))

    def stamp(request):
        if request.verb == "create" and request.path == served.POLICIES:
            request.body["metadata"].setdefault(
                "creationTimestamp", datetime.datetime.now(datetime.UTC).isoformat()
            )

    api.before = stamp
    api.extender = served.Served(api)
    for name in waiting:
        pod = builders.pod(whole(), name=name)
        pod.metadata.creation_timestamp = LONG_AGO
        api.put(served.PODS, pod)
        assert api.extender.filter(pod)["NodeNames"] == []
    return api


def run(api, pod="", **options):
    request = defrag_requests.Request(pod and upkeep.read(api, pod).metadata.uid, **options)
    outcomes = defrag.ask(api.client, "system", request)
    assert defrag_requests.NAME not in [its["metadata"]["name"] for its in api.items(served.POLICIES)]
    return {outcome.name: outcome.problem or [move.pod for move in outcome.moves] for outcome in outcomes}


def test_a_dry_run_names_the_moves_that_the_command_then_makes():
    api = fragmented("a", "b", "c")
    planned = run(api, dry_run=True)
    assert (upkeep.evicted(api), len(api.extender.in_ledger())) == ([], 4)
    assert "no 4 or fewer pods" in planned["default/c"]

    assert run(api) == planned
    moved = [pod.removeprefix("default/") for name in "ab" for pod in planned[f"default/{name}"]]
    assert upkeep.evicted(api) == moved == [name for name, _ in upkeep.told(api, "Defragmented")]
    assert len(set(moved)) == 2
    assert "so that default/a fits" in upkeep.told(api, "Defragmented")[0][1]
    assert sum("replacement" in name for name in api.extender.in_ledger()) == 2


def test_it_acts_only_for_the_pod_that_is_named_and_only_once():
    api = fragmented("a", "b")
    assert run(api, "b").keys() == {"default/b"}
    assert run(api, "b") == run(api, "web-0") == {}
    assert len(upkeep.evicted(api)) == 1


@pytest.mark.parametrize("dry_run", [False, True])
def test_the_rate_limit_binds_the_command(dry_run):
    api = fragmented("a", "b", settings="maxEvictionsPerHour: 1")
    assert "maxEvictionsPerHour: 1" in run(api, dry_run=dry_run)["default/b"]
    assert len(upkeep.evicted(api)) == (not dry_run)


@pytest.mark.parametrize("allowed", [0, 1])
def test_a_budget_is_named_and_holds_across_plans(allowed):
    api = fragmented("a", "b", budget=allowed)
    assert "PodDisruptionBudget default/keep" in run(api)["default/b"]
    assert len(upkeep.evicted(api)) == allowed


def test_a_refused_eviction_leaves_nothing_held_and_costs_none_of_the_rate():
    api = fragmented("a", settings="maxEvictionsPerHour: 1")
    before = api.before

    def refuse(request):
        before(request)
        if request.path.endswith("/eviction") and not request.body["deleteOptions"]["dryRun"]:
            raise upkeep.fake_api.Refusal(429, "the budget has changed")

    api.before = refuse
    assert run(api) == {"default/a": "the budget has changed"}
    assert len(api.extender.in_ledger()) == 4
    api.before = before
    assert len(run(api)["default/a"]) == 1


def test_nothing_moves_unasked_until_the_settings_say_so():
    api = fragmented("a", settings="defragment: false")
    assert run(api, dry_run=True)["default/a"]  # by when the extender has had a round
    assert upkeep.evicted(api) == []
    api.patch(
        f"{served.POLICIES}/p",
        {"data": {"p": "apiVersion: gpuslice.io/v1\nkind: Settings\ndefragment: true"}},
    )
    served.until(lambda: upkeep.evicted(api))
    assert names.NOMINATION in upkeep.read(api, "a").metadata.annotations


def test_a_request_that_was_left_behind_evicts_nothing_and_gives_way():
    api = fragmented("a")
    metadata = {"name": defrag_requests.NAME, "creationTimestamp": LONG_AGO}
    api.put(served.POLICIES, {"metadata": metadata, "data": {defrag_requests.REQUEST: "{}"}})
    served.until(lambda: api.extender.service._defragmenter._answered)
    api.patch(f"{served.POLICIES}/{defrag_requests.NAME}", {"data": {defrag_requests.ANSWER: "[]"}})
    assert run(api, dry_run=True)["default/a"]
    assert upkeep.evicted(api) == []


def test_neither_an_annotation_nor_the_rate_limit_stops_preemption():
    api = upkeep.server(builders.node("n", 24 * GI), policy="Settings\nmaxEvictionsPerHour: 0")
    protected = {names.SAFE_TO_EVICT: "false", names.DO_NOT_DISRUPT: "true"}
    upkeep.running(api, upkeep.owned(builders.pod(ask(GI), name="low"), annotations=protected), "n-0")
    api.put(served.PODS, urgent := builders.pod(whole(), priority=1))
    served.Served(api).filter(urgent)
    served.until(lambda: upkeep.evicted(api) == ["low"])


def test_a_failed_read_is_the_answer():
    api = fragmented("a")
    api.fail(500, "list", "/api/v1/pods")
    assert "cannot be read" in run(api)["default/a"]


def test_a_quota_is_named_where_no_move_would_help():
    policy = "PlacementPolicy\nquota: {memory: 50Gi}"
    assert "over the quota of policy" in run(fragmented("a", policy=policy), "a")["default/a"]
