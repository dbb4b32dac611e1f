"""What holds when a part of gpuslice, or the kubelet, is down."""

import collections
import time
from concurrent import futures

import pytest

from tests.cluster import workspace
from tests.cluster.workspace import container, pod

pytestmark = pytest.mark.long

BURST = 12


@pytest.mark.parametrize("part", ["extender", "agent", "kubelet"])
def test_killing_a_part_during_a_burst_gives_no_container_a_wrong_card(space, part):
    cluster = space.cluster
    space.use_cards(*["1Gi"] * (BURST + 4))
    earlier = space.run(*(pod(f"earlier-{n}", container(memory="1Gi")) for n in range(3)))
    kept = [space.check_placement(live) for live in earlier]

    def burst():
        for n in range(BURST):
            space.create(pod(f"burst-{n}", container(memory=f"{1000 - n}Mi")))
            time.sleep(0.05)

    with futures.ThreadPoolExecutor(1) as pool:
        creating = pool.submit(burst)
        try:
            workspace.until(
                lambda: len(space.pods(fieldSelector="spec.nodeName=node-1")) > 5, "the first binds"
            )
            cluster.kill(part)
        finally:
            cluster.start(part)
            cluster.wait_ready()
        creating.result()
    if part == "kubelet":
        space.wait_for_restarted_kubelet()

    # The kubelet fails a pod for good if it meets it while the agent is not registered.
    ends = ("Running",) if part == "extender" else ("Running", "Failed")
    settled = space.wait(*(f"burst-{n}" for n in range(BURST)), phases=ends)
    running = [live for live in settled if workspace.phase(live) == "Running"]
    running += space.run(pod("later", container(memory="1Gi")))
    for live, before in zip(space.wait(*(live["metadata"]["name"] for live in earlier)), kept, strict=True):
        assert live["status"]["containerStatuses"][0]["restartCount"] == 0
        assert space.check_placement(live) == before
    seen = [*kept, *map(space.check_placement, running)]
    assert set(collections.Counter(shares["main"][0][0] for shares in seen).values()) == {1}


def test_with_every_part_down_a_plain_pod_starts_and_a_gpu_pod_is_refused(space):
    parts = ("webhook", "extender", "scheduler", "agent")
    try:
        for part in parts:
            space.cluster.kill(part)
        space.run(pod("plain", container()))
        answer = space.apply(pod("gpu", container(memory="1Gi")), check=False)
    finally:
        for part in parts:
            space.cluster.start(part)
        space.cluster.wait_ready()
    assert answer.returncode == 1
    assert "failed calling webhook" in answer.stderr
