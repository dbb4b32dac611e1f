"""`gpuslice doctor` on a real cluster."""

import json

import yaml
from click import testing

from cli import main
from gpuslice.api import names, records


def doctor(kubeconfig):
    return testing.CliRunner().invoke(
        main.main, ["doctor", f"--kubeconfig={kubeconfig}"], catch_exceptions=False
    )


def test_it_passes_and_then_names_a_real_fault(cluster):
    cluster.wait_ready()
    sound = doctor(cluster.kubeconfig)
    assert sound.exit_code == 0, sound.output

    # A node whose agent published its cards and then went away.
    annotations = {names.INVENTORY: records.encode(cluster.inventory())}
    cluster.api.create("/api/v1/nodes", {"metadata": {"name": "deserted", "annotations": annotations}})
    try:
        broken = doctor(cluster.kubeconfig)
    finally:
        cluster.api.delete("/api/v1/nodes/deserted")
    assert broken.exit_code == 1
    assert f"deserted: {names.SLOT} is not allocatable" in broken.output


def test_a_user_without_rights_is_told_which_are_missing(space, tmp_path):
    token = space.api.create(f"{space.root}/serviceaccounts/default/token", {"spec": {}})["status"]["token"]
    config = yaml.safe_load(space.cluster.kubeconfig.read_text())
    config["users"][0]["user"]["token"] = token
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    result = doctor(tmp_path / "kubeconfig")
    assert result.exit_code == 3, result.output
    assert 'cannot list resource "configmaps"' in result.output
