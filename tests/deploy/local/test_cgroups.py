from pathlib import Path

import pytest

from deploy.local import messages
from deploy.local.sandbox import cgroups

HYBRID_MOUNTS = """\
30 25 0:26 / /sys/fs/cgroup/unified rw shared:5 - cgroup2 cgroup2 rw,nsdelegate
31 25 0:27 / /sys/fs/cgroup/systemd rw shared:6 - cgroup cgroup rw,xattr,name=systemd
32 25 0:28 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct
33 25 0:29 /box /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory
"""


def v2_tree(top: Path, enabled: dict[str, str]) -> str:
    for group, controllers in enabled.items():
        (top / group).mkdir(parents=True, exist_ok=True)
        (top / group / "cgroup.subtree_control").write_text(controllers)
    return f"30 25 0:26 / {top} rw - cgroup2 cgroup2 rw\n"


def test_on_v1_the_cluster_goes_below_the_caller_in_every_mounted_hierarchy():
    membership = "4:rdma:/\n3:memory:/box/job\n2:cpu,cpuacct:/\n1:name=systemd:/user\n0::/user\n"
    assert cgroups.hierarchies(membership, HYBRID_MOUNTS) == [
        cgroups.Hierarchy("memory", Path("/sys/fs/cgroup/memory/job")),
        cgroups.Hierarchy("cpu,cpuacct", Path("/sys/fs/cgroup/cpu,cpuacct")),
        cgroups.Hierarchy("name=systemd", Path("/sys/fs/cgroup/systemd/user")),
    ]


def test_on_v2_the_cluster_goes_below_the_nearest_group_that_hands_down_controllers(tmp_path):
    enabled = {".": "cpu io memory pids", "a": "cpu memory pids", "a/b": "memory pids", "a/b/login": ""}
    found = cgroups.hierarchies("0::/a/b/login\n", v2_tree(tmp_path, enabled))
    assert found == [cgroups.Hierarchy("", tmp_path / "a")]


def test_on_v2_with_no_such_group_the_error_names_the_controllers(tmp_path):
    with pytest.raises(messages.Unavailable, match="cpu, memory, pids"):
        cgroups.hierarchies("0::/\n", v2_tree(tmp_path, {".": ""}))


def test_a_host_without_cgroups_is_unavailable():
    with pytest.raises(messages.Unavailable, match="no cgroup file system"):
        cgroups.hierarchies("0::/\n", "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n")


def test_delegating_leaves_the_root_and_hands_down_every_controller(tmp_path):
    (tmp_path / "cgroup.controllers").write_text("cpu memory pids\n")
    cgroups.delegate(tmp_path)
    assert (tmp_path / "daemons/cgroup.procs").read_text() == "0"
    assert (tmp_path / "cgroup.subtree_control").read_text() == "+cpu +memory +pids"


def test_an_existing_group_is_never_adopted(tmp_path):
    (tmp_path / "gpuslice-0123abcd").mkdir()
    with pytest.raises(FileExistsError):
        cgroups.create(cgroups.Hierarchy("memory", tmp_path), "gpuslice-0123abcd")


def test_removal_takes_our_tree_and_refuses_any_other(tmp_path):
    ours, other = tmp_path / "gpuslice-0123abcd", tmp_path / "system.slice"
    (ours / "k8s.io/container").mkdir(parents=True)
    other.mkdir()
    cgroups.remove(ours)
    with pytest.raises(messages.ClusterError, match="not a local cluster's"):
        cgroups.remove(other)
    assert list(tmp_path.iterdir()) == [other]
