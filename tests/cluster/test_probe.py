"""`gpuslice doctor --probe` on the real kubelet. test_nodes.py has it on each kind of node."""

import signal
import subprocess

import pytest

from cli.checks import node_groups
from gpuslice.api import names
from tests.cluster import workspace
from tests.webhook import servers

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("real_kubelet")]


@pytest.fixture(autouse=True)
def _ready(cluster):
    cluster.wait_ready()


def start(space, *options):
    where = [f"--kubeconfig={space.cluster.kubeconfig}", f"--probe-namespace={space.name}"]
    command = [*servers.INTERRUPTIBLE, "doctor", "--probe", *where, *options]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def probe(space, *options):
    """The exit status, and what it says of the probe."""
    with start(space, *options) as process:
        output = process.communicate()[0]
    assert " probe " in output, output
    return process.returncode, output[output.index(" probe ") :]


def fill(space):
    """Gives node-1 one card, and all of it to a pod that any other could preempt."""
    space.use_cards("8Gi")
    name = f"{space.name}-lowest"
    classes = "/apis/scheduling.k8s.io/v1/priorityclasses"
    space.api.create(classes, {"metadata": {"name": name}, "value": -1000})
    try:
        space.run(workspace.pod("lowest", workspace.container(cards=1), priorityClassName=name))
    finally:
        space.api.delete(f"{classes}/{name}")


def test_it_passes_as_a_restricted_pod_under_a_quota_a_policy_and_a_taint(space):
    space.set_policy(f"match: {{namespaces: [{space.name}]}}\ndefaults: {{core: 50}}\nquota: {{core: 10}}")
    hard = {"pods": "1", "limits.cpu": "1", "requests.memory": "1Gi", f"requests.{names.MEMORY}": "1Mi"}
    quotas, enforce = f"{space.root}/resourcequotas", "pod-security.kubernetes.io/enforce"
    try:
        space.api.patch(space.root, {"metadata": {"labels": {enforce: "restricted"}}})
        space.api.create(quotas, {"metadata": {"name": "tight"}, "spec": {"hard": hard}})
        workspace.until(lambda: space.api.get(f"{quotas}/tight")["status"].get("used"), "the quota")
        space.cluster.kubectl("taint", "node", "node-1", "team=vision:NoSchedule")
        status, said = probe(space, "--timeout=5m")
    finally:
        space.cluster.kubectl("taint", "node", "node-1", "team-", check=False)
        # The workspace takes its policy back with the help of pods that neither would admit.
        space.api.delete(quotas)
        space.api.patch(space.root, {"metadata": {"labels": {enforce: None}}})
    assert status == 0, said
    card = next(card for card in space.cluster.inventory().cards if f"GPUSLICE_CARDS is {card.uuid}" in said)
    assert f"It opens /dev/nvidiactl and /dev/nvidia{card.minor} and no other card" in said
    assert "The cards are simulated" in said
    assert not space.pods()
    workspace.until(lambda: not space.ledger(), "the share to be free")


def test_without_room_it_preempts_nothing_and_finds_no_fault(space):
    fill(space)
    status, said = probe(space, "--timeout=5m")
    assert status == 3, said
    assert "no room" in said
    (left,) = space.pods().values()
    assert (left["metadata"]["name"], left["metadata"].get("deletionTimestamp")) == ("lowest", None)


def test_it_cleans_up_however_it_ends(space):
    space.cluster.stop("scheduler")  # so that the pod is still there when the signal comes
    try:
        assert "gave up waiting for the scheduler" in probe(space, "--timeout=1s")[1]
        assert not space.pods()
        for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
            with start(space, "--timeout=5m") as process:
                workspace.until(lambda: space.pods(labelSelector=node_groups.LABEL), "the probe's pod")
                process.send_signal(stop)
                assert "gave up waiting" not in process.communicate()[0]
            assert len(space.pods()) == (stop == signal.SIGKILL)
    finally:
        space.cluster.start("scheduler")
        space.cluster.wait_ready()
    space.wait(*space.pods(), phases=("Succeeded",))
