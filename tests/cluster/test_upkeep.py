"""Defragmenting, draining, resizing and idle shares, with the commands, the controllers and the kubelet."""

import itertools
import json

import pytest
from click import testing

from cli import main
from gpuslice.api import names
from tests.cluster.workspace import container, phase, pod, record, until, workload

pytestmark = pytest.mark.long


def gpuslice(space, *words, code=0):
    result = testing.CliRunner().invoke(main.main, [*words, "--kubeconfig", str(space.cluster.kubeconfig)])
    assert result.exit_code == code, result.output
    return result.output


def replicas(space, count, memory):
    manifest = workload(
        "Deployment", pod("web", container(memory=memory), annotations={names.STRATEGY: "spread"})
    )
    manifest["spec"]["replicas"] = count
    space.apply(manifest)
    return cards_of_replicas(space, count)


def cards_of_replicas(space, count):
    def running():
        live = list(space.pods(labelSelector="app=web").values())
        steady = all(phase(its) == "Running" and "deletionTimestamp" not in its["metadata"] for its in live)
        return steady and len(live) == count and live

    live = until(running, lambda: f"the replicas: {space.warnings()}")
    return sorted(record(its, names.PLACEMENT)["containers"]["main"][0]["uuid"] for its in live)


def budget(space, most):
    path = f"/apis/policy/v1/namespaces/{space.name}/poddisruptionbudgets"
    space.api.delete(path)
    spec = {"maxUnavailable": most, "selector": {"matchLabels": {"app": "web"}}}
    space.api.create(path, {"metadata": {"name": "web"}, "spec": spec})

    def is_counted():
        status = space.api.get(f"{path}/web")["status"]
        return status["expectedPods"] and status["disruptionsAllowed"] == most

    until(is_counted, "the budget's status")


def test_a_whole_card_pod_runs_after_one_eviction_and_then_a_card_is_drained(space):
    cards = space.use_cards(*["80Gi"] * 8)
    assert replicas(space, 8, "10Gi") == sorted(cards)
    budget(space, 0)
    space.create(pod("large", container(cards=1)))
    space.why_waiting("large")
    defrag = ("defrag", "--for", "large", "-n", space.name)
    named = f"PodDisruptionBudget {space.name}/web protects them: it allows 0 disruptions"
    assert named in gpuslice(space, *defrag, code=1)
    assert named in gpuslice(space, "why", "large", "-n", space.name)

    budget(space, 1)
    assert f"$ kubectl gpuslice {' '.join(defrag)}" in gpuslice(space, "why", "large", "-n", space.name)
    assert "would be evicted" in gpuslice(space, *defrag, "--dry-run")
    assert cards_of_replicas(space, 8) == sorted(cards)
    assert f"Made room for {space.name}/large" in gpuslice(space, *defrag)
    ((whole, *_),) = space.check_placement(*space.wait("large"))["main"]
    assert set(cards_of_replicas(space, 8)) == set(cards) - {whole}
    assert len(space.events(reason="Defragmented")) == 1
    until(lambda: len(space.ledger()) == 9, lambda: f"the holds to end: {space.ledger()}")

    held = cards_of_replicas(space, 8)
    card = ("node-1", "--card", str(cards.index(max(held, key=held.count))))
    listed = json.loads(gpuslice(space, "pods", "-n", space.name, *card[1:], "-o", "json"))["items"]
    assert len(listed) == 2
    assert f"no controller would replace {space.name}/large" in gpuslice(
        space, "drain", "node-1", "--card", whole, "--dry-run", code=1
    )
    try:
        assert "cannot be evicted now" in gpuslice(space, "drain", *card)  # the budget lets one go at a time
        assert cards[int(card[-1])] not in cards_of_replicas(space, 8)
        assert len(space.events(reason="CardDrained")) == 2
        assert gpuslice(space, "nodes").count("Cordoned") == 1
        space.create(pod("second", container(cards=1)))
        space.why_waiting("second")
        assert "kubectl gpuslice uncordon node-1" in gpuslice(space, "why", "second", "-n", space.name)
    finally:
        assert "uncordoned" in gpuslice(space, "uncordon", *card)
    space.wait("second")


@pytest.mark.usefixtures("real_kubelet")
def test_a_resize_outlasts_a_restart_and_an_idle_share_is_won_back(space):
    space.use_cards("24Gi")

    def use(name):
        found = json.loads(space.cluster.get("agent", "/usage"))["containers"]
        return next((its for its in found if its["pod"] == f"{space.name}/{name}"), {})

    def resize(size, code=0):
        return gpuslice(space, "resize", "nb", "--memory", size, "-n", space.name, code=code)

    script = "use-gpu 3072 9999 60 & env; echo started; until [ -e /end ]; do sleep 0.2; done"
    space.run(pod("nb", container(script=script, memory="20Gi"), terminationGracePeriodSeconds=1))
    space.create(pod("idle", container(script="exec use-gpu 512", memory="16Gi")))
    until(lambda: use("nb").get("usedMiB") == 3072, "its use")
    assert "uses 3Gi" in resize("2Gi", code=1)
    assert "from 20Gi to 4Gi" in resize("4Gi")
    space.wait("idle")  # on the same card, so the agent too counts the new size
    assert "has only 4Gi free" in resize("9Gi", code=1)
    resize("8Gi")

    space.cluster.kubectl("exec", "-n", space.name, "nb", "--", "touch", "/end")

    def has_restarted():
        (status,) = space.pods()["nb"]["status"]["containerStatuses"]
        return status["restartCount"] and "running" in status["state"] and use("nb").get("usedMiB")

    until(has_restarted, "the restart")
    assert use("nb")["grantedMiB"] == 8192
    assert space.environment("nb")[names.MEMORY_VARIABLE] == "20480"

    def idle():
        listed = json.loads(gpuslice(space, "top", "--idle", "2s", "-n", space.name, "-o", "json"))["items"]
        return [share["pod"] for share in listed]

    until(lambda: idle() == ["idle"], lambda: f"one idle share, not {idle()}")
    space.set_policy(f"match: {{namespaces: [{space.name}]}}\nidle: {{for: 4s, action: evict}}", wait=False)
    # An eviction waits for the agent's next report, which a resize brings forward.
    sizes = itertools.cycle(["7Gi", "8Gi"])
    until(lambda: resize(next(sizes)) and "idle" not in space.pods(), "the eviction")
    for reason in ("ShareIdle", "EvictedIdle"):
        assert "idle" in [event["involvedObject"]["name"] for event in space.events(reason=reason)]
    assert space.pods().keys() == {"nb"}
