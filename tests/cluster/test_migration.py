"""Follows docs/admins/migrate.md on the real kubelet, beside an imitation of each other plugin."""

import contextlib
import json
import re
import shlex
import sys

import pytest

from deploy.local import cluster as local_cluster
from deploy.local import layout
from deploy.local.components import kubelets
from gpuslice.api import names
from gpuslice.k8s import kube
from tests import lanes
from tests.cluster import other_plugin, workspace
from tests.cluster.workspace import container, pod, until

pytestmark = pytest.mark.long

GUIDE = (layout.CHECKOUT / "docs/admins/migrate.md").read_text().replace("\\\n", "")
UUIDS = [f"GPU-0000000{n}-1111-2222-3333-444444444444" for n in range(2)]


@pytest.fixture(scope="module")
def cluster():
    cards = [{"model": "NVIDIA A10", "memory": "8Gi", "uuid": uuid} for uuid in UUIDS]
    with lanes.running(local_cluster.Options(kubelet="real", cards=cards)) as running:
        running.release.uninstall()
        yield running


def follow(team, section, *numbers):
    steps = re.split(r"(?m)^\d+\. ", GUIDE.partition(f"## {section}\n")[2].partition("\n## ")[0])
    lines = [
        line for number in numbers for line in re.findall(r"(?m)^   ((?:kubectl|helm) .*)", steps[number])
    ]
    assert lines
    for line in lines:
        program, *words = shlex.split(line.replace("TEAM", team.name).replace("NODE", layout.NODE))
        if program == "kubectl":
            team.cluster.kubectl(*words)
        elif words[0] == "uninstall":
            team.cluster.release.uninstall()
        else:  # with the local cluster's image
            team.cluster.release.apply(*words[words.index("--set") :])
            team.cluster.wait_ready()


def theirs(tool, name, mib=6000):
    limits = {"nvidia.com/gpu": 1} | ({"nvidia.com/gpumem": mib} if tool == "hami" else {})
    return pod(name, container(limits=limits), terminationGracePeriodSeconds=1)


def runs_with_the_other_tool(space, manifest):
    """Returns what kubectl warned of. The pod has ended by then."""
    name, warnings = manifest["metadata"]["name"], space.apply(manifest).stderr
    (live,) = space.wait(name)
    assert not [key for key in live["metadata"]["annotations"] if names.PREFIX in key]
    assert space.environment(name)[names.VISIBLE_DEVICES] in UUIDS
    space.delete(name)
    until(lambda: name not in space.pods(), "the pod to end")
    return warnings


@pytest.mark.parametrize("tool", other_plugin.IDS)
def test_a_cluster_moves_over_and_back_while_its_pods_run(cluster, tool):
    state, plugin = cluster.processes.state, f"other-{tool}"
    command = [
        sys.executable,
        other_plugin.__file__,
        tool,
        state.inner_kubeconfig,
        kubelets.REAL_DIRECTORY,
        *UUIDS,
    ]
    cluster.api.patch(other_plugin.NODE, {"metadata": {"labels": {"gpu": "on", names.MOVED: None}}})
    cluster.processes.launch(plugin, command)
    devices = str(len(other_plugin.device_ids(tool, UUIDS)))  # which tells it from the plugin before it
    until(
        lambda: cluster.api.get(other_plugin.NODE)["status"]["allocatable"].get("nvidia.com/gpu") == devices,
        "it",
    )
    with contextlib.closing(workspace.Workspace(cluster, tool)) as team:
        try:
            move_and_return(team, tool)
        finally:
            cluster.processes.stop(plugin)
    cluster.api.annotate(other_plugin.NODE, {other_plugin.REGISTERED: None})


def move_and_return(team, tool):
    cluster = team.cluster
    (old,) = team.run(theirs(tool, "old"))
    taken = team.environment("old")[names.VISIBLE_DEVICES]
    (free,) = set(UUIDS) - {taken}
    team.api.create(
        f"{team.root}/resourcequotas",
        {"metadata": {"name": "gpu"}, "spec": {"hard": {"requests.nvidia.com/gpu": 3}}},
    )
    plan = json.loads(cluster.kubectl("gpuslice", "migrate", "plan", "-o", "json").stdout)
    assert [found["nodes"] for found in plan["tools"]] == [[layout.NODE]]
    assert team.name in [gap["namespace"] for gap in plan["quotas"]]

    follow(team, "Move over", 1)
    assert (cluster.inventory().cards, len(cluster.inventory().left_out)) == ((), 2)
    assert runs_with_the_other_tool(team, theirs(tool, "installed")) == ""
    follow(team, "Move over", 3)
    until(lambda: "no card yet" in runs_with_the_other_tool(team, theirs(tool, "early")), "the warning")

    follow(team, "Move over", 4, 5)
    until(lambda: free in [card.uuid for card in cluster.inventory().cards], "the cards to come over")
    until(
        lambda: (
            names.INTENT
            in team.api.create(team.path, theirs(tool, "dry"), {"dryRun": "All"})["metadata"].get(
                "annotations", {}
            )
        ),
        "the webhook to know",
    )
    team.run(theirs(tool, "new"))
    assert [uuid for uuid, _, _ in team.sees("new")] == [free]
    team.create(theirs(tool, "too-many"))
    assert "gpuslice: " in team.why_waiting("too-many")
    with pytest.raises(kube.ApiError, match="exceeded quota: gpu"):
        team.create(theirs(tool, "over-quota"))
    team.delete("too-many", force=True)
    shown = cluster.kubectl("gpuslice", "nodes").stdout
    assert (f"let pod {team.name}/old end" if tool == "time-slicing" else "from another tool") in shown
    if tool == "hami":
        team.run(pod("beside", container(memory="2192Mi"), annotations={names.UUIDS: taken}))

    follow(team, "Move back", 1, 2)
    until(lambda: not cluster.inventory().cards, "the node to close")
    for name in team.pods().keys() - {"old"}:
        team.delete(name)
    until(lambda: team.pods().keys() == {"old"}, "gpuslice's pods to end")
    follow(team, "Move back", 4)
    runs_with_the_other_tool(team, theirs(tool, "back"))
    follow(team, "Move back", 5)
    runs_with_the_other_tool(team, theirs(tool, "removed"))
    assert team.pods()["old"]["status"]["containerStatuses"] == old["status"]["containerStatuses"]
