"""Finds out what this machine can run before anything is fetched or started."""

import os
import shutil
import sys
from pathlib import Path

from deploy.local import layout, messages
from deploy.local.artifacts import cache
from deploy.local.sandbox import cgroups, namespaces

KUBELETS = ("auto", "real", "standin")
CAPABILITIES = {"CAP_NET_ADMIN": 12, "CAP_SYS_ADMIN": 21, "CAP_MKNOD": 27}


def check_host() -> None:
    if sys.platform != "linux":
        raise messages.Unavailable(f"it needs Linux, and this is {sys.platform}: use a Linux virtual machine")
    if layout.IP_FAMILY not in ("ipv4", "ipv6"):
        raise messages.ClusterError(f"IP_FAMILY is {layout.IP_FAMILY!r}: use ipv4 or ipv6")
    if not shutil.which("setpriv", path=layout.search_path()):
        raise messages.Unavailable("setpriv is missing: install util-linux")


def use_real_kubelet(choice: str) -> bool:
    if choice not in KUBELETS:
        raise messages.ClusterError(f"KUBELET is {choice!r}: use one of {', '.join(KUBELETS)}")
    reason = "KUBELET=standin asks for it" if choice == "standin" else real_kubelet_obstacle()
    if reason is None:
        return True
    if layout.IPV6:
        raise messages.Unavailable(f"IP_FAMILY=ipv6 needs the real kubelet, but {reason}; leave it out")
    if choice == "real":
        raise messages.Unavailable(f"KUBELET=real, but {reason}; fix that, or use KUBELET=standin")
    messages.say(f"using the stand-in kubelet, which runs no containers, because {reason}")
    return False


def real_kubelet_obstacle() -> str | None:
    if os.geteuid() != 0:
        return "the real kubelet needs root"
    if missing := missing_capabilities(Path("/proc/self/status").read_text()):
        return f"the real kubelet needs {' and '.join(missing)} (in a container, run it privileged)"
    if not shutil.which("ip", path=layout.search_path()):
        return "the real kubelet needs the ip command (install iproute2)"
    for needed in (layout.CHECKOUT, Path(sys.prefix), cache.root(), layout.temporary_directory()):
        for hidden in namespaces.PRIVATE_DIRECTORIES:
            if needed.resolve().is_relative_to(hidden):
                return f"the real kubelet has a {hidden} of its own, which would hide {needed} (move it)"
    return _cgroup_obstacle()


def missing_capabilities(status: str) -> list[str]:
    held = next(int(line.split()[1], 16) for line in status.splitlines() if line.startswith("CapEff:"))
    return [name for name, bit in CAPABILITIES.items() if not held >> bit & 1]


def _cgroup_obstacle() -> str | None:
    try:
        hierarchies = cgroups.discover()
    except messages.Unavailable as error:
        return str(error)
    for hierarchy in hierarchies:
        if not os.access(hierarchy.parent, os.W_OK):
            return f"the real kubelet needs to make a cgroup in {hierarchy.parent}, which is read-only"
    return None
