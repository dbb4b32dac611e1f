import json

import pytest
from click import testing

from cli import main
from policies.codec import json_schema
from tests.webhook import helpers

POLICY = """apiVersion: gpuslice.io/v1
kind: PlacementPolicy
name: p
match: {namespaceLabels: {x: z}}
limits: {memory: 4 GiB}
defaults: {core: 10}
"""


def run(*arguments, text=""):
    return testing.CliRunner().invoke(main.main, list(map(str, arguments)), input=text)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "p.yaml").write_text(POLICY)
    return tmp_path / "p.yaml"


def test_check_shows_what_it_read_and_warns_of_a_missing_label():
    listed = {"kind": "List", "items": [{"kind": "ConfigMap", "data": {"a": POLICY}}]}
    result = run("policy", "check", "-", text=json.dumps(listed))
    assert result.exit_code == 0
    assert "  limits.memory: 4Gi\n" in result.stdout
    assert "add the label" in result.stderr


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (POLICY, "already used in"),
        ("", "holds no policy"),
        ("apiVersion: v1\nkind: Configmap", "did you mean 'ConfigMap'?"),
        (POLICY + "quoat: {}", "line 7: unknown field 'quoat'; did you mean 'quota'?"),
        ("kind: ConfigMap\nbinaryData: {a: AA==}", "line 2: binaryData.a"),
        ("kind: ConfigMap\ndta: {}", "did you mean 'data'?"),
    ],
)
def test_a_fault_in_any_file_exits_1(file, text, problem):
    result = run("policy", "check", file, "-", text=text)
    assert result.exit_code == 1
    assert problem in result.stderr


def test_schema():
    assert json.loads(run("policy", "schema").stdout) == json_schema.json_schema()


def test_explain_takes_namespace_labels_from_the_manifest_or_an_option(file):
    pod = helpers.pod(helpers.container(memory="1Gi"))
    namespace = {"kind": "Namespace", "metadata": {"name": "team", "labels": {"x": "z"}}}
    explain = ("explain", "-", "--policy", file)
    declared = run(*explain, text=json.dumps([namespace, pod])).stdout
    assert "10% of compute" in declared
    assert "p (defaults.core: 10; limits.memory: 4Gi)" in declared
    assert run(*explain, "--namespace-label", "x=z", text=json.dumps(pod)).stdout == declared
    assert "none matches" in run(*explain, text=json.dumps(pod)).stdout
