"""From the driver's PIDs to containers."""

import subprocess

import msgspec
import pytest

from agent.cgroup import cgroup_paths
from agent.controllers import container_usage
from agent.model import cards
from agent.node import pod_cache
from agent.vendors.simulated import simulated_usage
from tests.agent import helpers

UID = "0a1b2c3d-1111-2222-3333-444455556666"
SLICE = "kubepods-burstable-pod" + UID.replace("-", "_") + ".slice"
ID, OTHER = "ab" * 32, "cd" * 32
UNDER = f"/kubepods.slice/kubepods-burstable.slice/{SLICE}"
PATHS = {
    "containerd or cri-dockerd, cgroupfs": f"/kubepods/burstable/pod{UID}/{ID}",
    "guaranteed": f"/kubepods/pod{UID}/{ID}",
    "CRI-O, cgroupfs": f"/kubepods/besteffort/pod{UID}/crio-{ID}",
    "containerd, systemd": f"{UNDER}/cri-containerd-{ID}.scope",
    "CRI-O, systemd": f"{UNDER}/crio-{ID}.scope",
    "CRI-O with crun": f"{UNDER}/crio-{ID}.scope/container",
    "cri-dockerd, systemd": f"{UNDER}/docker-{ID}.scope",
    "mismatched drivers": f"/system.slice/containerd.service/{SLICE}:cri-containerd:{ID}",
    "from another cgroup namespace": f"/../../{SLICE}/cri-containerd-{ID}.scope",
    "a node that is a container": f"/docker/{OTHER}/kubelet/kubepods/pod{UID}/{ID}",
    "a group that the container named": f"/kubepods/pod{UID}/{ID}/pod{'9' * 32}/{OTHER}",
}


@pytest.mark.parametrize("layout", ["0::{}\n", "12:rdma:/\n4:memory:{0}\n1:name=systemd:{0}\n0::/\n"])
@pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)
def test_each_runtime_and_driver_names_the_container(layout, path):
    assert cgroup_paths.parse(layout.format(path)) == (UID, (ID,))


@pytest.mark.parametrize("path", ["/", "/user.slice/session-3.scope", f"{UNDER}/crio-conmon-{ID}.scope"])
def test_other_processes_are_of_no_container(path):
    assert cgroup_paths.parse(f"0::{path}\n").container_ids == ()


def started(name, **containers):
    """Each container's ID is NAME-CONTAINER."""
    plain = msgspec.to_builtins(helpers.pod(name, "Running", **containers))
    plain["status"]["containerStatuses"] = [
        {"name": container, "containerID": f"containerd://{name}-{container}", "state": {"running": {}}}
        for container in containers
    ]
    return msgspec.convert(plain, pod_cache.Pod)


def measure(live, places, **on_cards):
    containers = container_usage.gpu_containers(
        live, [entry for pod in live for entry in helpers.served(pod)]
    )
    processes = {
        f"GPU-{key}": [cards.Process(*fields) for fields in listed] for key, listed in on_cards.items()
    }
    found = container_usage.measure(processes, places.get, live, containers)
    return tuple(
        [(use.pod, use.container, use.uuid, use.granted_mib, use.used_mib, use.used_core) for use in uses]
        for uses in (found.containers, found.strays)
    )


def inside(container_id, uid=""):
    return cgroup_paths.Place(uid, (container_id,))


def test_processes_are_summed_by_container():
    live = [started("one", main=1000, idle=200), started("two", main=500)]
    places = {1: inside("one-main"), 2: inside("one-main"), 3: inside("two-main")}
    assert measure(live, places, a=[(1, 600, 70), (2, 700, 40), (3, 100, 5)]) == (
        [
            ("default/one", "main", "GPU-a", 1000, 1300, 100),
            ("default/one", "idle", "GPU-a", 200, 0, 0),
            ("default/two", "main", "GPU-a", 500, 100, 5),
        ],
        [],
    )


def test_a_process_on_a_card_that_it_was_not_given_is_a_stray():
    live = [started("one", main=1000, web=None)]
    places = {1: inside("one-main"), 2: inside("one-web"), 3: cgroup_paths.Place()}
    assert measure(live, places, b=[(1, 10), (2, 20), (3, 30), (4, 40)]) == (
        [],  # listed own card did not answer, which is not the same as no use
        [
            ("default/one", "main", "GPU-b", 0, 10, 0),
            ("default/one", "web", "GPU-b", 0, 20, 0),
            ("", "", "GPU-b", 0, 30, 0),
        ],
    )


def test_an_id_under_another_pods_group_is_not_charged_to_its_owner():
    containers, strays = measure([started("one", main=1000)], {1: inside("one-main", "other")}, a=[(1, 5000)])
    assert (containers[0][4], strays) == (0, [("", "", "GPU-a", 0, 5000, 0)])


@pytest.mark.parametrize(("readable", "granted"), [(True, [1000]), (False, [])])
def test_a_container_that_the_kubelet_has_forgotten_is_no_stray(readable, granted):
    live = [started("one", main=1000)]
    if not readable:
        live[0].metadata.annotations.clear()
    found = container_usage.measure(
        {"GPU-a": [cards.Process(1, 100)]},
        lambda _: inside("one-main"),
        live,
        container_usage.gpu_containers(live, []),
    )
    assert ([use.granted_mib for use in found.containers], found.strays) == (granted, ())


def test_a_process_uses_a_simulated_card_while_its_command_line_says_so():
    command = ["sh", "-c", "echo; read _", simulated_usage.MARK, "GPU-mine", "300", "25"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        found = simulated_usage.Meter().processes(["GPU-mine", "GPU-idle"])
    assert found == {"GPU-mine": [(process.pid, 300, 25)], "GPU-idle": []}
    assert simulated_usage.Meter().processes(["GPU-mine"]) == {"GPU-mine": []}
