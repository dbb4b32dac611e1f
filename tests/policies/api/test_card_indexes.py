"""An index where a UUID belongs names no card. It is refused when new, and reported when already stored."""

import datetime

import pytest
from click import testing

from cli import main
from cli.checks import control_plane, facts
from gpuslice.api import names, objects
from gpuslice.text import yaml_reader
from policies.cache import store
from policies.codec import loader

HEAD = "apiVersion: gpuslice.io/v1\nname: p\n"
LIMIT = "apiVersion: gpuslice.io/v1\nkind: PlacementPolicy\nname: limit\nlimits: {memory: 4Gi}\n---\n"
STORED = f"{LIMIT}{HEAD}kind: CardPolicy\nreserve: 1Gi\nwithdraw: [0, GPU-a]\n"
FAULT = "ConfigMap team, key p.yaml, line 6: withdraw: '0' is an index"


def config_map(text):
    return store.ConfigMap(objects.Metadata(name="team"), {"p.yaml": text})


def started(text, archived=None):
    reports = []
    policies = store.Store(lambda _, problem: reports.append(problem))
    policies.restore({"team": {"p.yaml": archived}} if archived else {})
    policies.put(config_map(text))
    policies.finish_restoring()
    return policies, reports


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("kind: CardPolicy\nwithdraw: [0]", "withdraw: '0'"),
        ("kind: CardPolicy\nwithdraw: [0-3]", "withdraw: '0-3'"),
        ("kind: CardPolicy\nmatch: {uuids: [1]}", "match.uuids: '1'"),
        ("kind: PlacementPolicy\nrequire: {uuids: [GPU-a, 2]}", "require.uuids: '2'"),
        ("kind: PlacementPolicy\nrequire: {excludeUuids: ['10']}", "require.excludeUuids: '10'"),
    ],
)
def test_a_new_one_is_refused_with_the_place_the_value_and_the_fix(body, words):
    result = testing.CliRunner().invoke(main.main, ["policy", "check", "-"], input=HEAD + body)
    assert result.exit_code == 1
    assert f"standard input, line 1: {words} is an index" in result.stderr
    assert "nvidia-smi -L" in result.stderr
    with pytest.raises(yaml_reader.DocumentError, match=words):
        started(LIMIT)[0].check(config_map(HEAD + body))


@pytest.mark.parametrize("archived", [None, STORED])
def test_a_stored_one_is_reported_once_and_costs_no_policy(archived):
    policies, reports = started(STORED, archived)
    policies.put(config_map(STORED))
    assert list(policies.current.all) == loader.load(STORED, "f")
    assert policies.current.placement_for("any", {}).limits.memory == 4096
    assert policies.current.cards[0].withdraw == ("0", "GPU-a")
    assert [FAULT in report for report in reports] == [True]
    assert FAULT in policies.problems["team"]
    policies.put(config_map(STORED.replace("[0,", "[GPU-b,")))
    assert not policies.problems


def test_a_last_good_copy_with_one_still_opens():
    policies, _ = started("kind: [", archived=STORED)
    assert list(policies.current.all) == loader.load(STORED, "f")


def test_a_stored_one_does_not_block_other_edits():
    policies, _ = started(STORED)
    edited = config_map("\n" + STORED.replace("4Gi", "2Gi"))
    policies.check(edited)
    policies.put(edited)
    assert policies.current.placement_for("any", {}).limits.memory == 2048
    with pytest.raises(yaml_reader.DocumentError, match="withdraw: '1'"):
        policies.check(config_map(STORED.replace("[0,", "[0, 1,")))


def test_a_preview_warns_of_it(tmp_path):
    (tmp_path / "p.yaml").write_text(STORED)
    arguments = ["simulate", "--from-cluster", "--policy", str(tmp_path / "p.yaml")]
    (tmp_path / "no-cluster").touch()
    result = testing.CliRunner().invoke(main.main, [*arguments, "--kubeconfig", str(tmp_path / "no-cluster")])
    assert "p.yaml, line 6: withdraw: '0' is an index" in result.stderr


def test_doctor_calls_it_a_fault():
    answers = {"policies": {"items": [{"metadata": {"name": "team"}, "data": {"p.yaml": STORED}}]}}
    (finding,) = control_plane.policies(
        facts.Facts(names.NAMESPACE, datetime.datetime.now(datetime.UTC), answers)
    )
    assert finding.level == "FAULT"
    assert FAULT in finding.text
    assert "edit configmap team" in finding.fix
    assert "last good" not in finding.fix
