"""The plain manifests, applied as the manual says to a cluster that has never seen Helm."""

import re

import pytest
import yaml

from deploy import manifests
from deploy.local import cluster as local_cluster
from deploy.local import layout
from deploy.local.artifacts import component_images, tools
from deploy.local.components import helm_release
from gpuslice.api import names
from tests import lanes
from tests.cluster import workspace

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def bare():
    with lanes.running(local_cluster.Options(bare=True, node_kind="")) as running:
        if not running.real_kubelet:
            pytest.skip("needs the real kubelet; KUBELET=real says why it is not in use")
        yield running


def with_local_images(text, version):
    text = re.sub(r'image: "gpuslice:.*"', f"image: {component_images.GPUSLICE}:local", text)
    return re.sub(r'image: ".*/kube-scheduler:.*"', f"image: {component_images.SCHEDULER}:{version}", text)


def with_simulated_cards(text, directory):
    objects = list(filter(None, yaml.safe_load_all(text)))
    (agent,) = (
        document["spec"]["template"]["spec"]
        for document in objects
        if (document["kind"], document["metadata"]["name"]) == ("DaemonSet", "gpuslice-agent")
    )
    agent["volumes"].append({"name": "cards", "hostPath": {"path": str(directory)}})
    agent["containers"][0]["volumeMounts"].append({"name": "cards", "mountPath": "/etc/gpuslice"})
    agent["containers"][0]["args"].append("--cards=/etc/gpuslice/cards.yaml")
    return yaml.safe_dump_all(objects)


def test_a_gpu_pod_runs_after_the_manifests_are_applied(bare):
    programs = tools.kubernetes(local_cluster.Options().version) / "bin"
    # This loads the images and installs nothing.
    parts = helm_release.Release(bare.processes, bare.api, bare.shell_environment(), programs)
    (cards,) = bare.processes.state.directory.glob("*/cards.yaml")
    version = re.match(r"v[\d.]+", bare.api.get("/version")["gitVersion"])[0]
    text = with_local_images((manifests.DIRECTORY / "gpuslice.yaml").read_text(), version)

    applied = bare.kubectl("apply", "-f", "-", input=with_simulated_cards(text, cards.parent))
    bare.kubectl("label", "node", layout.NODE, "gpuslice.io/node=true")

    assert not applied.stderr
    parts.wait_ready()
    space = workspace.Workspace(bare, "user")
    asking = workspace.pod("asking", workspace.container(memory="30Gi", core=30))
    workspace.until(lambda: space.apply(asking, check=False).returncode == 0, "the webhook to answer")
    space.wait("asking")
    (large,) = (card for card in bare.inventory().cards if card.memory_mib >= 30 * 1024)
    seen = space.environment("asking")
    assert (seen[names.CARDS_VARIABLE], seen[names.MEMORY_VARIABLE]) == (large.uuid, "30720")
