"""Real container processes, seen through the simulated cards and through pynvml with a stand-in library."""

import contextlib
import json
import pathlib

import pytest

from gpuslice import names
from tests.agent import standin_nvml
from tests.cluster.workspace import container, pod, until

pytestmark = pytest.mark.usefixtures("real_kubelet")

AGENT = f"/apis/apps/v1/namespaces/{names.NAMESPACE}/daemonsets/gpuslice-agent"
CARD = "GPU-standin"


def used(space):
    found = json.loads(space.cluster.get("agent", "/usage"))["containers"]
    return {each["pod"].removeprefix(f"{space.name}/"): each["usedMiB"] for each in found}


def told(space, reason):
    return {each["involvedObject"]["name"]: each["message"] for each in space.events(reason=reason)}


def test_a_budget_delays_an_eviction_and_a_stray_is_reported(space):
    first, second = space.use_cards("8Gi", "8Gi")
    assert {card.level for card in space.cluster.inventory().cards} == {"watched"}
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


@contextlib.contextmanager
def through_nvml(cluster):
    """Runs the chart's agent on the stand-in library. Gives the file of the processes that it reports."""
    template = cluster.api.get(AGENT)["spec"]["template"]
    spec = json.loads(json.dumps(template["spec"]))
    (agent,) = spec["containers"]
    directory = pathlib.Path(
        next(each for each in spec["volumes"] if each["name"] == "cards")["hostPath"]["path"]
    )
    standin_nvml.build(directory)
    (directory / "nvml").write_text(f"0\n{CARD} ,total={8 << 30} NVIDIA A10\n")
    agent["args"] = [each for each in agent["args"] if not each.startswith("--cards")]
    agent["env"] += [
        {"name": "LD_LIBRARY_PATH", "value": "/etc/gpuslice"},
        {"name": "STANDIN_NVML", "value": "/etc/gpuslice/nvml"},
    ]

    def roll_out(wanted):
        cluster.api.patch(AGENT, [{"op": "replace", "path": "/spec/template/spec", "value": wanted}])
        cluster.release.wait_ready()

    try:
        roll_out(spec)
        until(lambda: [card.uuid for card in cluster.inventory().cards] == [CARD], "the stand-in's card")
        yield directory / "nvml.processes"
    finally:
        roll_out(template["spec"])
        cluster.wait_ready()


def pids(live):
    """Of the container's processes, as its node numbers them."""
    container_id = live["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
    found = []
    for process in pathlib.Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if container_id in (process / "cgroup").read_text():
                status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
                found.append(int(status["NSpid"].split()[-2]))
    return found


def test_only_the_container_that_stays_over_its_share_is_evicted(space):
    with through_nvml(space.cluster) as processes:
        space.set_policy(f"match: {{namespaces: [{space.name}]}}\nenforce: evict\ngrace: 6s")
        running = space.run(*(pod(name, container(memory="1Gi")) for name in ("hog", "neighbour", "spike")))
        hog, neighbour, spike = (
            until(lambda each=each: pids(each)[1:] and pids(each), "PIDs") for each in running
        )

        def report(*uses):
            processes.with_suffix(".new").write_text(
                "".join(f"{CARD} C {pid} {mib} 10\n" for pid, mib in uses)
            )
            processes.with_suffix(".new").replace(processes)

        steady = [(hog[0], 700), (hog[1], 600), (neighbour[0], 1024)]
        report(*steady, (spike[0], 4000))
        until(lambda: used(space) == {"hog": 1300, "neighbour": 1024, "spike": 4000}, "the sums")
        report(*steady, (spike[0], 200))
        until(lambda: "hog" not in space.pods(), "the eviction")
        assert f"uses 1300Mi of card {CARD}, and was granted 1Gi" in told(space, "OverShare")["hog"]
        assert told(space, "EvictedOverShare").keys() == {"hog"}
        assert "neighbour" not in told(space, "OverShare")
        assert {name: each["status"]["phase"] for name, each in space.pods().items()} == {
            "neighbour": "Running",
            "spike": "Running",
        }
