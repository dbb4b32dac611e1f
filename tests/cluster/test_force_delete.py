"""The kubelet drops the devices of a force-deleted pod, and still starts the container it was starting."""

import pytest

from deploy.local.artifacts import images
from gpuslice.api import names
from tests.cluster import workspace
from tests.cluster.workspace import container, pod

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("real_kubelet")]

ROUNDS = 3


def reporting(seen, file, memory, **spec):
    script = f"echo ${names.VISIBLE_DEVICES} > /seen/.{file}; mv /seen/.{file} /seen/{file}; {workspace.RUN}"
    mounts = [{"name": "seen", "mountPath": "/seen"}]
    main = container(script=script, memory=memory, extra={"image": images.CUDA_LIKE, "volumeMounts": mounts})
    volumes = [{"name": "seen", "hostPath": {"path": str(seen)}}]
    return pod("web-0", main, volumes=volumes, terminationGracePeriodSeconds=1, **spec)


def test_a_pod_that_is_force_deleted_while_the_agent_is_slow_has_its_own_card_or_none(space):
    cluster = space.cluster
    seen = cluster.processes.state.directory / space.name
    seen.mkdir()
    (agent,) = cluster.release.pods("agent")
    for number in range(ROUNDS):
        # The init container holds back the GPU container until the agent has been stopped.
        wait = container("wait", f"until [ -e /seen/go-{number} ]; do sleep 0.1; done")
        wait["volumeMounts"] = [{"name": "seen", "mountPath": "/seen"}]
        space.create(reporting(seen, f"old-{number}", "1Gi", initContainers=[wait]))
        old = workspace.until(lambda: with_init(space, "running"), "the init container")
        cluster.release.signal(agent, "SIGSTOP")
        try:
            (seen / f"go-{number}").touch()
            workspace.until(lambda: with_init(space, "terminated"), "the init container to end")
            space.delete("web-0", force=True)
            space.create(reporting(seen, f"new-{number}", "2Gi"))
            workspace.until(lambda: is_being_admitted(space), "the kubelet to admit the new pod")
        finally:
            cluster.release.signal(agent, "SIGCONT")
        (new,) = space.wait("web-0")
        space.check_placement(new)
        uid = old["metadata"]["uid"]
        gone = f"test ! -e /var/lib/kubelet/pods/{uid}"
        workspace.until(
            lambda gone=gone: cluster.processes.succeeds("look", ["sh", "-c", gone]), "the old pod"
        )
        (own,) = workspace.record(old, names.PLACEMENT)["containers"]["main"]
        assert {file.read_text().strip() for file in seen.glob(f"old-{number}")} <= {own["uuid"]}
        space.delete("web-0")
        workspace.until(lambda: not space.pods(), "the pod to go")


def is_being_admitted(space):
    known = space.api.get("/api/v1/nodes/node-1/proxy/pods")["items"]
    return space.pods()["web-0"]["metadata"]["uid"] in {live["metadata"]["uid"] for live in known}


def with_init(space, state):
    live = space.pods()["web-0"]
    return (
        any(state in status["state"] for status in live["status"].get("initContainerStatuses", ())) and live
    )
