"""`nodes`, `pods` and `top` on real pods, for an administrator and for the user of one namespace."""

import json
import os
import pathlib
import subprocess
import sys

import pytest
import yaml
from click import testing

from cli import main
from deploy.local.components import charts
from tests.cluster.workspace import container, pod, until

pytestmark = pytest.mark.long

BIN = pathlib.Path(sys.executable).parent


def run(kubeconfig, *arguments):
    result = testing.CliRunner().invoke(main.main, [*arguments, "--kubeconfig", str(kubeconfig)])
    assert result.exit_code == 0, result.output
    return result


def items(kubeconfig, *arguments):
    return json.loads(run(kubeconfig, *arguments, "-o", "json").stdout)["items"]


def confined(space, path):
    """A kubeconfig that may read the pods of this namespace, and nothing else."""
    rbac = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{space.name}"
    metadata = {"metadata": {"name": "reader"}}
    rule = {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]}
    space.api.create(f"{rbac}/roles", metadata | {"rules": [rule]})
    subject = {"kind": "ServiceAccount", "name": "default", "namespace": space.name}
    binding = {"roleRef": {"kind": "Role", "name": "reader"}, "subjects": [subject]}
    space.api.create(f"{rbac}/rolebindings", metadata | binding)
    token = space.api.create(f"{space.root}/serviceaccounts/default/token", {"spec": {}})["status"]["token"]
    config = yaml.safe_load(space.cluster.kubeconfig.read_text())
    config["users"][0]["user"] = {"token": token}
    config["contexts"][0]["context"]["namespace"] = space.name
    path.write_text(json.dumps(config))
    return path


@pytest.mark.usefixtures("real_kubelet")
def test_grants_use_and_reasons_are_shown_as_far_as_the_rights_go(space, tmp_path):
    admin, user = space.cluster.kubeconfig, confined(space, tmp_path / "kubeconfig")
    space.create(pod("picky", container(memory="1Gi"), nodeSelector={"no": "such"}))
    space.run(pod("hog", container(script="exec use-gpu 2048", memory="1Gi"), labels={"a": "b"}))
    space.why_waiting("picky")

    (tenant,) = until(lambda: [row for row in items(admin, "top", "-n", space.name) if row["over"]], "use")
    assert (tenant["pod"], tenant["grantedMiB"], tenant["usedMiB"]) == ("hog", 1024, 2048)
    (node,) = items(admin, "nodes", "node-1")
    card = node["cards"][tenant["index"]]
    assert (card["grantedMiB"], card["tenants"]) == (1024, [tenant])
    assert card["usedMiB"] >= 2048  # an earlier test's container may be yet to end
    assert f"{space.name}/hog (1Gi, over)" in run(admin, "nodes").stdout
    assert items(admin, "nodes", "-l", "no=such") == []
    assert [row["name"] for row in items(admin, "pods", "-A", "-l", "a=b")] == ["hog"]

    hog, picky = items(user, "pods")
    assert [(share["grantedMiB"], share["usedMiB"]) for share in hog["shares"]] == [(1024, None)]
    assert picky["reason"].endswith("node affinity/selector.")
    result = run(user, "nodes")
    assert f"{space.name}/hog (1Gi), ?" in result.stdout
    assert result.stderr.count("needs the right to list and watch") == 4


def test_the_charts_role_lets_a_tenant_read_cards_and_usage_but_no_other_pods(space, tmp_path):
    cluster, user = space.cluster, confined(space, tmp_path / "kubeconfig")
    values = f"--set=tenantRole.enabled=true,tenantRole.groups={{system:serviceaccounts:{space.name}}}"
    rendered = charts.render(cluster.shell_environment(), cluster.api.get("/version")["gitVersion"], values)
    roles = tmp_path / "roles.yaml"
    roles.write_text(yaml.safe_dump_all(each for each in rendered if "-view-" in each["metadata"]["name"]))
    cluster.kubectl("create", "-f", str(roles))
    try:
        until(lambda: run(user, "nodes").stderr.count("needs the right") == 1, "the rights")
        assert "pods in all namespaces" in run(user, "nodes").stderr
        view = "/apis/rbac.authorization.k8s.io/v1/clusterroles/view"
        until(lambda: ["nodes"] in [rule["resources"] for rule in cluster.api.get(view)["rules"]], "`view`")
    finally:
        cluster.kubectl("delete", "-f", str(roles))


def test_a_watch_in_a_pipe_appends_a_pod_as_it_comes_and_goes(space, tmp_path):
    user = confined(space, tmp_path / "kubeconfig")
    space.create(pod("first", container(memory="1Gi"), nodeSelector={"no": "such"}))
    output = tmp_path / "output"
    command = [BIN / "gpuslice", "pods", "--watch", "--kubeconfig", user]
    with output.open("w") as file, subprocess.Popen(command, stdout=file) as process:
        try:
            until(lambda: "first" in output.read_text(), "the first view")
            space.create(pod("second", container(memory="2Gi"), nodeSelector={"no": "such"}))
            until(lambda: "asks 2Gi" in output.read_text(), "the new pod")
            space.delete("second", force=True)
            until(lambda: "(gone)" in output.read_text(), "its end")
        finally:
            process.terminate()
    assert output.read_text().count("NAME") == 1
    assert "\x1b" not in output.read_text()


def test_kubectl_completes_through_the_plugin(cluster):
    environment = os.environ | cluster.shell_environment()
    environment["PATH"] = f"{BIN}{os.pathsep}{environment['PATH']}"
    command = ["kubectl", "__complete", "gpuslice", "nodes", "node-1"]
    assert subprocess.check_output(command, env=environment, text=True).split() == ["node-1", ":4"]
