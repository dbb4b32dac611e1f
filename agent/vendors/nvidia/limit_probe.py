"""Finds out whether the driver limits a card's memory by cgroup, by trying it on an empty group."""

import contextlib
import errno
import pathlib

from agent.cgroup import cgroup_tree
from agent.vendors.nvidia import limit_calls
from gpuslice.api import records

SCRATCH = "gpuslice-probe"


def obstacle(calls: limit_calls.Calls, tree: cgroup_tree.Tree, card: records.Card) -> str:
    """Why it does not, with the fix. Empty if it does."""
    mount = f"mount the node's /sys/fs/cgroup, writable, at {tree.root} in the agent's pod"
    if not (tree.root / "cgroup.controllers").exists():
        if (tree.root / "memory").is_dir():
            return "the node uses cgroup v1; boot it with systemd.unified_cgroup_hierarchy=1"
        return f"{tree.root} is no cgroup v2 tree; {mount}"
    if not (top := tree.top()):
        return f"{tree.root} holds no kubepods group; {mount}, and leave the kubelet's cgroupsPerQOS on"
    # Not at the root, whose mode is 555: a group there would take the capability DAC_OVERRIDE.
    scratch = top / SCRATCH
    try:
        scratch.mkdir(exist_ok=True)
    except OSError as error:
        fix = mount if error.errno == errno.EROFS else f"run the agent as root, and {mount}"
        return f"cannot make {scratch}: {error.strerror}; {fix}"
    try:
        calls.hold(card.uuid, scratch, max(card.memory_mib // 4, 1), whole=False)
        calls.clear(card.uuid, scratch)
        return _dmem_gap(tree, scratch)
    except limit_calls.LimitError as error:
        return str(error)
    finally:
        with contextlib.suppress(OSError):
            scratch.rmdir()


def _dmem_gap(tree: cgroup_tree.Tree, scratch: pathlib.Path) -> str:
    """The controller may stop short of the containers, and then the toolkit's hook would fail their start."""
    groups = tree.all_containers().values() if (scratch / "dmem.max").exists() else ()
    if groups and not any((group / "dmem.max").exists() for group in groups):
        return (
            "the runtime does not enable the dmem controller for containers; upgrade it, "
            "or load the driver with NVreg_RegistryDwords=RmMemacctMode=1"
        )
    return ""
