"""Stops the cluster from the top down, so that the kernel never has to tear down running pods."""

import subprocess
import time

from deploy.local import layout
from deploy.local.sandbox import children

LAST_TO_STOP = ("kubelet", "containerd", "apiserver", "etcd")
GRACE_SECONDS = 3
SERVER_GRACE_SECONDS = 0.5  # Given longer, gunicorn only waits for idle connections.
POD_DELETION_SECONDS = 30
CTR = ("ctr", "--namespace", "k8s.io")


def run(processes: children.Children, state: layout.State) -> None:
    # Controllers and schedulers go first, or they would replace the pods.
    processes.stop(set(processes.running) - set(LAST_TO_STOP), patience=SERVER_GRACE_SECONDS)
    if {"containerd", "kubelet", "apiserver"} <= set(processes.running) and _delete_pods(state):
        _await_no_containers(processes, POD_DELETION_SECONDS)
    processes.stop(["kubelet"], patience=GRACE_SECONDS)
    if "containerd" in processes.running and (left := _containers()):
        _output(*CTR, "tasks", "delete", "--force", *left)
        _await_no_containers(processes, GRACE_SECONDS)
    processes.stop(["containerd"], patience=GRACE_SECONDS)
    # The API server would take many seconds to drain, for the sake of data that is about to be removed.
    processes.stop(LAST_TO_STOP, patience=0)


def _delete_pods(state: layout.State) -> bool:
    kubectl = ("kubectl", f"--kubeconfig={state.inner_kubeconfig}", f"--cache-dir={state.directory}/kubectl")
    here = f"spec.nodeName={layout.NODE}"
    listed = _output(
        *kubectl,
        "get",
        "pods",
        "-A",
        f"--field-selector={here}",
        "-o=jsonpath={.items[*].metadata.namespace}",
    )
    if listed is None:
        return False
    for namespace in set(listed.split()):
        pods = f"/api/v1/namespaces/{namespace}/pods?fieldSelector={here}&gracePeriodSeconds=1"
        if _output(*kubectl, "delete", "--raw", pods) is None:
            return False
    return True


def _await_no_containers(processes: children.Children, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while _containers() and time.monotonic() < deadline:
        time.sleep(0.2)
        processes.reap()


def _containers() -> list[str]:
    return (_output(*CTR, "tasks", "list", "--quiet") or "").split()


def _output(*command: str) -> str | None:
    """None on any failure, since the stop has to go on whatever is broken."""
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
