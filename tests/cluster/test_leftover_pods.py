"""Before 1.34 the kubelet lists finished and rejected pods as if they were waiting for a card."""

import pytest

from deploy.local import cluster as local_cluster
from gpuslice.api import names, objects, records
from tests import lanes
from tests.cluster import workspace
from tests.cluster.workspace import FINISH, container, pod

pytestmark = pytest.mark.long


@pytest.fixture(params=["1.34", "1.33"])
def versioned(request):
    with lanes.running(local_cluster.Options(version=request.param, kubelet="real")) as cluster:
        kubelet = cluster.api.get("/api/v1/nodes/node-1")["status"]["nodeInfo"]["kubeletVersion"]
        assert kubelet.startswith(f"v{request.param}.")
        yield workspace.Workspace(cluster, "leftovers")


def test_a_gpu_pod_starts_beside_a_finished_job_and_a_rejected_pod(versioned):
    space = versioned
    space.apply(workspace.workload("Job", pod("job", container(script=FINISH, memory="111Mi"))))
    space.wait(*workspace.until(space.pods, "the Job's pod"), phases=("Succeeded",))

    # Bound by hand, since the scheduler would never send the kubelet a pod that it must reject.
    # The kubelet turns one down for its node selector, and the agent the other for lack of a placement.
    share = records.Share(space.cluster.inventory().cards[0].uuid, 222)
    placed = {names.PLACEMENT: records.encode(records.Placement({"main": (share,)}))}
    for name, annotations in (("misfit", placed), ("unplaced", {})):
        space.create(pod(name, container(memory="222Mi"), nodeSelector={"no-such": "label"}))
        space.api.bind(objects.Metadata(name=name, namespace=space.name), "node-1", annotations)
    rejected = space.wait("misfit", "unplaced", phases=("Failed",))
    assert [live["status"]["reason"] for live in rejected] == ["NodeAffinity", "UnexpectedAdmissionError"]

    for live in space.run(*(pod(f"new-{n}", container(memory=f"{333 + n}Mi")) for n in range(3))):
        wanted = workspace.record(live, names.INTENT)["containers"]["main"][0]["memoryMiB"]
        assert space.check_placement(live)["main"][0][1] == wanted
