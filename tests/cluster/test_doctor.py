"""`gpuslice doctor` on a real cluster."""

import json

import yaml
from click import testing

from cli import main
from gpuslice import names

RULES = names.WEBHOOK_CONFIGURATIONS[1]


def doctor(kubeconfig):
    return testing.CliRunner().invoke(
        main.main, ["doctor", f"--kubeconfig={kubeconfig}"], catch_exceptions=False
    )


def test_it_passes_and_then_names_a_real_fault(cluster):
    cluster.wait_ready()
    sound = doctor(cluster.kubeconfig)
    assert sound.exit_code == 0, sound.output

    saved = cluster.api.get(RULES)
    cluster.api.delete(RULES)
    try:
        broken = doctor(cluster.kubeconfig)
    finally:
        del saved["metadata"]["resourceVersion"], saved["metadata"]["uid"]
        cluster.api.create(RULES.rpartition("/")[0], saved)
    assert broken.exit_code == 1
    assert "the validating webhook configuration gpuslice is missing" in broken.output


def test_a_user_without_rights_is_told_which_are_missing(space, tmp_path):
    token = space.api.create(f"{space.root}/serviceaccounts/default/token", {"spec": {}})["status"]["token"]
    config = yaml.safe_load(space.cluster.kubeconfig.read_text())
    config["users"][0]["user"]["token"] = token
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    result = doctor(tmp_path / "kubeconfig")
    assert result.exit_code == 3, result.output
    assert 'cannot list resource "configmaps"' in result.output
