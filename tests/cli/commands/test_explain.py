"""`gpuslice explain` gives the webhook's answer offline."""

import json

import pytest
import yaml
from click import testing

from cli import main
from gpuslice.api import names
from tests.webhook import helpers

POLICY = """
apiVersion: gpuslice.io/v1
kind: PlacementPolicy
name: online
match: {namespaces: [team], podLabels: {tier: online}}
require: {models: [A10]}
containers: apart
"""


def explain(manifest, *options) -> testing.Result:
    text = manifest if isinstance(manifest, str | bytes) else json.dumps(manifest)
    return testing.CliRunner().invoke(main.main, ["explain", "-", *options], text, catch_exceptions=False)


def workload(kind, pod):
    spec = {"template": {"metadata": pod["metadata"], "spec": pod["spec"]}}
    return {
        "kind": kind,
        "metadata": {"name": "serve", "namespace": "team"},
        "spec": {"jobTemplate": {"spec": spec}} if kind == "CronJob" else spec,
    }


def test_the_account_has_a_line_for_each_container_and_choice():
    pod = helpers.pod(
        helpers.container("model", core=150, memory="12Gi"),
        helpers.container("proxy"),
        init=[helpers.container("warm", cards=2)],
        models="A10,L4",
    )
    assert explain(pod).stdout.splitlines() == [
        "Pod team/sample",
        "  init container 'warm'  2 whole cards",
        "  container 'model'      1 card with 8Gi of memory and 100% of compute"
        " + 1 card with 4Gi of memory and 50% of compute",
        "  container 'proxy'      no GPU (NVIDIA_VISIBLE_DEVICES=void)",
        "  cards                  model A10 or L4",
        "  scheduler              gpuslice",
    ]


def test_json_is_the_pod_that_the_webhook_admits():
    pod = helpers.pod(helpers.container(cards="0.5"), helpers.container("proxy"))
    wanted = helpers.admit(pod)
    pod["spec"]["containers"][0]["resources"] = {"limits": {names.CARDS: 0.5}}
    assert json.loads(explain(yaml.safe_dump(pod), "-o", "json").stdout) == wanted
    assert json.loads(explain(wanted, "-o", "json").stdout) == wanted


@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "Job", "CronJob"])
def test_a_workloads_pod_gets_the_intent_of_a_bare_pod(kind):
    pod = helpers.pod(helpers.container(memory="3Gi"), strategy="spread")
    admitted = json.loads(explain(workload(kind, pod), "-o", "json").stdout)
    assert (admitted["kind"], admitted["metadata"]["namespace"]) == ("Pod", "team")
    assert helpers.intent_of(admitted) == helpers.intent_of(helpers.admit(pod))


def test_a_fraction_in_a_template_is_refused_as_kubernetes_would():
    result = explain(workload("Deployment", helpers.pod(helpers.container(cards="0.5"))))
    assert result.exit_code == 1
    assert f"write {names.PERCENT}: 50" in result.stderr


def test_containers_that_share_a_yaml_anchor_are_edited_apart():
    manifest = """
    kind: Pod
    metadata: {name: twins, annotations: }
    spec:
      containers:
      - {name: a, env: &env [], resources: &half {limits: {gpuslice.io/cards: 0.5}}}
      - {name: b, env: *env, resources: *half}
      - {name: c, env: *env, resources: }
    """
    a, b, c = json.loads(explain(manifest, "-o", "json").stdout)["spec"]["containers"]
    assert a["resources"]["limits"] == b["resources"]["limits"] == {names.PERCENT: "50", names.SLOT: "1"}
    assert (a["env"], b["env"], c["env"]) == ([helpers.bound("a")], [helpers.bound("b")], [helpers.VOID])


def test_every_pod_of_a_file_is_explained():
    good, bad = (helpers.pod(helpers.container(memory=amount)) for amount in ("1Gi", 1024))
    documents = [{"kind": "Service"}, {"kind": "List", "items": [good, workload("Job", good)]}]
    assert len(json.loads(explain(yaml.safe_dump_all(documents), "-o", "json").stdout)["items"]) == 2
    result = explain(yaml.safe_dump_all([bad, *documents]))
    assert result.exit_code == 1
    assert result.stderr == f"Pod team/sample is refused: {helpers.refusal(bad)}\n"
    assert "Job team/serve" in result.stdout


def test_the_policy_is_shown_and_applied(tmp_path):
    (tmp_path / "policy.yaml").write_text(POLICY)

    def with_policy(**pod):
        return explain(
            helpers.pod(helpers.container(core=5), **pod), "--policy", str(tmp_path / "policy.yaml")
        )

    assert "online (model A10; containers apart)" in with_policy(labels={"tier": "online"}).stdout
    assert "none matches" in with_policy().stdout
    assert "policy 'online'" in with_policy(labels={"tier": "online"}, containers="together").stderr


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        ("", "holds no pod"),
        ("just words", "holds no pod"),
        ("kind: [Pod]", "holds no pod"),
        ("kind: Pod\nspec: [", "line 3"),
        (b"\x00\x01\x02", "binary"),
        ("kind: Pod", "add spec.containers"),
        ("kind: CronJob\nspec: {template: {}}", "add spec.jobTemplate.spec.template.spec.containers"),
        ("kind: Job\nspec: {template: 3}", "not a valid Job"),
        ("kind: Pod\nspec: {containers: {name: a}}", "$.spec.containers"),
        ("kind: Pod\nmetadata: {annotations: {gpuslice.io/uuids: 0}}", "quote numbers"),
    ],
)
def test_a_bad_file_is_one_line(manifest, words):
    result = explain(manifest)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert "standard input" in result.stderr
    assert words in result.stderr


def test_a_missing_file_is_named(tmp_path):
    result = explain("", "--policy", str(tmp_path / "absent.yaml"))
    assert result.exit_code == 1
    assert "cannot read" in result.stderr
    assert "absent.yaml" in result.stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kind": "pod"}, "the kind 'pod'; did you mean 'Pod'?"),
        ({"kind": "Deploymnet"}, "did you mean 'Deployment'?"),
        ({"kind": None}, "add one, such as `kind: Pod`"),
        ({"spec": {"containers": [{"name": "a", "resources": {"limit": {}}}]}}, "did you mean 'limits'?"),
        ({"spec": {"containers": [{"name": "a", "resources": {names.CORE: 5}}]}}, "put it under limits"),
    ],
)
def test_a_slip_that_would_hide_a_request_is_an_error_even_beside_a_good_pod(change, message):
    good = helpers.pod(helpers.container(core=5))
    result = explain([good, good | change])
    assert (result.exit_code, message in result.output) == (1, True)


def test_another_projects_job_is_passed_over():
    other = {"apiVersion": "batch.example.com/v1", "kind": "Job", "spec": {"tasks": []}}
    assert explain([other, helpers.pod(helpers.container(core=5))]).exit_code == 0
