import json

from click import testing

from cli import main
from gpuslice.api import names
from gpuslice.k8s import kube
from tests import fake_api
from tests.cli.simulation import test_edits


def test_the_file_replaces_the_stored_policy_of_its_name(tmp_path, monkeypatch):
    policy = "apiVersion: gpuslice.io/v1\nkind: PlacementPolicy\nname: q\nquota: {memory: %s}\n"
    lists = {
        "/api/v1/namespaces": [{"metadata": {"name": "gpuslice-system"}}],
        "/api/v1/nodes": test_edits.NODES,
        "/api/v1/pods": [test_edits.pod("waiting", 4096)],
        "/api/v1/namespaces/gpuslice-system/configmaps": [
            {
                "metadata": {"name": "policies", "labels": {names.POLICY: "true"}},
                "data": {"q.yaml": policy % "1Gi"},
            }
        ],
    }
    api = fake_api.Server()
    for collection, items in lists.items():
        api.put(collection, *items)
    monkeypatch.setattr(kube, "connect", lambda *_: api.client)
    (tmp_path / "edit.yaml").write_text(policy % "8Gi")
    args = ["simulate", "--from-cluster", "--policy", str(tmp_path / "edit.yaml")]
    assert testing.CliRunner().invoke(main.main, args).stdout.splitlines() == [
        "Waiting now, and would run (1):",
        "  team/waiting: node a, a-0",
        "The edit affects 1 of 1 pods. Nothing was changed.",
    ]
    answer = json.loads(testing.CliRunner().invoke(main.main, [*args, "-o", "json"]).stdout)
    assert answer["effects"] == [{"pod": "team/waiting", "effect": "runs", "detail": "node a, a-0"}]
    assert {request.verb for request in api.requests} <= {"get", "list"}
