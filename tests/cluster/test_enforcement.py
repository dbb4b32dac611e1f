"""Real container processes, seen through the simulated cards and through pynvml with a stand-in library."""

import json

import pytest

from bench.support import standin_agent
from gpuslice.api import names
from tests.cluster.workspace import container, pod, until

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("real_kubelet")]

CARD, CAPPED = "GPU-standin", "GPU-capped"


def used(space):
    found = json.loads(space.cluster.get("agent", "/usage"))["containers"]
    return {usage["pod"].removeprefix(f"{space.name}/"): usage["usedMiB"] for usage in found}


def levels(space):
    return [card.level for card in space.cluster.inventory().cards]


def told(space, reason):
    return {event["involvedObject"]["name"]: event["message"] for event in space.events(reason=reason)}


def test_a_budget_delays_an_eviction_and_a_stray_is_reported(space):
    first, second = space.use_cards("8Gi", "8Gi")
    until(lambda: levels(space) == ["watched"] * 2, lambda: f"watched cards, not {levels(space)}")
    budget = {
        "metadata": {"name": "all"},
        "spec": {"minAvailable": 1, "selector": {"matchLabels": {"a": "b"}}},
    }
    budgets = f"/apis/policy/v1/namespaces/{space.name}/poddisruptionbudgets"
    space.api.create(budgets, budget)
    space.run(
        pod("hog", container(script="exec use-gpu 2048", memory="1Gi"), labels={"a": "b"}),
        pod("stray", container(script=f"exec use-gpu 300 9999 0 {second}")),
        pod("polite", container(memory="2Gi"), annotations={names.UUIDS: first}),
    )
    until(lambda: told(space, "OverShare") and told(space, "CardNotGranted"), "the reports")
    assert told(space, "CardNotGranted").keys() == {"stray"}
    assert space.environment("polite")["XLA_PYTHON_CLIENT_MEM_FRACTION"] == "0.1718"

    space.api.patch(space.root, {"metadata": {"labels": {"strict": "yes"}}})
    space.set_policy("match: {namespaceLabels: {strict: 'yes'}}\nenforce: evict\ngrace: 1s")
    assert "A disruption budget" in until(lambda: told(space, "EvictionBlocked"), "the refusal")["hog"]
    assert "hog" in space.pods()
    space.api.delete(f"{budgets}/all")
    until(lambda: "hog" not in space.pods(), "the eviction")
    assert space.pods().keys() == {"stray", "polite"}


def test_through_nvml_only_the_lasting_offender_is_evicted_and_mps_serves_one_card(space):
    with standin_agent.running(space.cluster, [CARD, CAPPED], 8192) as listing:
        space.set_policy(f"match: {{uuids: [{CAPPED}]}}\nmps: true", "capped", "CardPolicy")
        space.set_policy("match: {podLabels: {a: b}}\npriority: 1\nrequire: {level: mps}", "needs-mps")
        space.create(pod("capped", container(memory="1Gi", core=30), labels={"a": "b"}))
        check_the_watchdog(space, listing)

        space.wait("capped")
        assert levels(space) == ["watched", "mps"]
        variables = space.environment("capped")
        assert (variables[names.VISIBLE_DEVICES], variables["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"]) == (
            CAPPED,
            "30",
        )
        look = ("--", "ls", variables["CUDA_MPS_PIPE_DIRECTORY"])
        assert "control" in space.cluster.kubectl("exec", "-n", space.name, "capped", *look).stdout.split()
        assert (
            "No such"
            in space.cluster.kubectl("exec", "-n", space.name, "neighbour", *look, check=False).stderr
        )


def check_the_watchdog(space, listing):
    evicting = f"match: {{namespaces: [{space.name}]}}\nenforce: evict\n"
    space.set_policy(evicting + "grace: 1h")  # The spike must end within it, however long that takes here.
    main = container(memory="1Gi")
    running = space.run(
        *(pod(name, main, annotations={names.UUIDS: CARD}) for name in ("hog", "neighbour", "spike"))
    )
    space.environment("hog")
    hog, neighbour, spike = (live["status"]["containerStatuses"][0] for live in running)
    until(lambda: len(standin_agent.pids(hog)) == 2, "a second process")
    shell, child = standin_agent.pids(hog)
    steady = [(CARD, shell, 700), (CARD, child, 600), (CARD, standin_agent.pids(neighbour)[0], 1024)]
    standin_agent.report(listing, [*steady, (CARD, standin_agent.pids(spike)[0], 4000)])
    until(lambda: used(space).items() >= {"hog": 1300, "neighbour": 1024, "spike": 4000}.items(), "the sums")
    standin_agent.report(listing, [*steady, (CARD, standin_agent.pids(spike)[0], 200)])
    until(lambda: used(space).get("spike") == 200, "the spike's end")
    assert "hog" in space.pods()
    space.set_policy(evicting + "grace: 3s")
    until(lambda: "hog" not in space.pods(), "the eviction")
    assert f"uses 1300Mi of card {CARD}, and was granted 1Gi" in told(space, "OverShare")["hog"]
    assert until(lambda: told(space, "EvictedOverShare"), "the Event").keys() == {"hog"}
    assert "neighbour" not in told(space, "OverShare")
    space.wait("neighbour", "spike")
