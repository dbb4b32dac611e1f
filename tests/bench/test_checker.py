"""The soak's checker finds what is planted, and nothing in a clean history."""

import ast
import json
import pathlib
import sys

import pytest

from bench.soaking import checker


@pytest.fixture
def judge():
    return checker.Checker({"a": ("n", "g", 4096), "b": ("n", "g", 4096)})


def pod(uid, mib, card=None, *, saw=None, recorded=None, phase="Running"):
    annotations = {checker.WANTS: json.dumps({"c": [mib, 0]})}
    spec, status = {"nodeSelector": {checker.GROUP: "g"}}, {"phase": phase}
    if card:
        spec["nodeName"] = "n"
        annotations["gpuslice.io/placement"] = json.dumps(
            {"containers": {"c": [{"uuid": card, "memoryMiB": mib, "core": 0}]}}
        )
    if saw:
        status["containerStatuses"] = [{"name": "c", "state": {"terminated": {"message": f"saw {saw}\n"}}}]
    if recorded:
        pairs = zip(checker.VARIABLES, recorded.split(), strict=True)
        variables = {name: value for name, value in pairs if value != checker.UNSET}
        annotations["standin.gpuslice.io/env"] = json.dumps({"c": variables})
    return {"metadata": {"uid": uid, "annotations": annotations}, "spec": spec, "status": status}


def claim(uid, mib):
    return {"uid": uid, "cards": {"a": {"memoryMiB": mib, "core": 0}}}


@pytest.mark.parametrize("where", ["saw", "recorded"])
@pytest.mark.parametrize(
    ("told", "grace", "wrong"),
    [
        ("a a 1024 0", None, False),
        ("void a 1024 0", None, False),
        ("b b 1024 0", None, True),
        ("a b 1024 0", None, True),
        ("all a 1024 0", None, True),
        ("a a 2048 0", None, True),
        # Only a force-deleted pod may lack the agent's variables, and only with its own card.
        ("a - - -", 0, False),
        ("a - - -", None, True),
        ("a - - -", 5, True),
        ("b - - -", 0, True),
        ("all - - -", 0, True),
        ("a a 2048 0", 0, True),
    ],
)
def test_a_planted_wrong_card(judge, where, told, grace, wrong):
    planted = pod("p", 1024, "a", **{where: told})
    planted["metadata"]["deletionGracePeriodSeconds"] = grace
    judge.see("ADDED", planted)
    assert (bool(judge.wrong_card), judge.verified.total()) == (wrong, 1)


def test_a_planted_leak(judge):
    for uid in ("stays", "goes"):
        judge.see("ADDED", pod(uid, 1024, "a"))
    ledger = [claim("stays", 1024), claim("goes", 1024)]
    assert judge.leaked(ledger) == set()
    judge.see("DELETED", pod("goes", 1024, "a"))
    assert judge.leaked(ledger) == {"goes"}
    assert judge.leaked([claim("stays", 2048)]) == judge.leaked([]) == {"stays"}


def test_a_planted_over_commitment(judge):
    judge.see("ADDED", pod("first", 3000, "a"))
    judge.see("MODIFIED", pod("first", 3000, "a", phase="Succeeded"))
    judge.see("ADDED", pod("second", 3000, "a"))
    judge.see("ADDED", pod("third", 3000, "a"))
    assert judge.over_committed == {"third"}


def test_a_planted_stuck_pod(judge):
    for added in (pod("x", 3000, "a"), pod("y", 3000, "b"), pod("fits", 1000), pod("does-not", 2000)):
        judge.see("ADDED", added)
    judge.see("ADDED", pod("never-starts", 1, "a", phase="Pending"))
    assert judge.stuck() == {"fits", "never-starts"}


def test_the_checker_imports_only_the_standard_library():
    nodes = ast.walk(ast.parse(pathlib.Path(checker.__file__).read_text()))
    modules = {
        getattr(node, "module", None) or node.names[0].name
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
    }
    assert {module.partition(".")[0] for module in modules} <= sys.stdlib_module_names


def member(uid, card=None, size=2):
    made = pod(uid, 4096, card)
    made["metadata"] |= {"namespace": "team", "ownerReferences": [{"uid": "job"}]}
    made["metadata"]["annotations"][checker.GANG_SIZE] = str(size)
    return made


@pytest.mark.parametrize(
    ("cards", "partial"), [((None, None), False), (("a", None), True), (("a", "b"), False)]
)
def test_a_gang_that_is_bound_in_part_is_counted(judge, cards, partial):
    judge.replace(member(str(number), card) for number, card in enumerate(cards))
    assert judge.partial_gangs() == ({"job"} if partial else set())


@pytest.mark.parametrize(("guarantee", "below"), [(2, False), (3, True)])
def test_a_team_is_below_its_guarantee_if_that_has_room_for_all_of_a_waiting_gang(judge, guarantee, below):
    judge.replace([member("alone", "a", size=1), member("1"), member("2")])
    assert judge.below_guarantee({"team": guarantee}) == ({"team"} if below else set())


def test_a_pod_is_not_passed_over_for_room_that_came_free_only_later(judge):
    judge.replace([pod("full", 4096, "b"), pod("first", 3000), pod("second", 4000), pod("third", 1000)])
    for served in (
        pod("first", 3000, "a"),
        pod("third", 1000, "a"),
        pod("first", 3000, "a", phase="Succeeded"),
    ):
        judge.see("MODIFIED", served)
    assert judge.passed_over({"first", "second", "third"}) == set()
