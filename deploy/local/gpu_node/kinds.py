"""The kinds of GPU node that NODE names, each as its platform sets it up."""

import dataclasses
import platform
from collections.abc import Mapping
from pathlib import Path

from deploy.local import messages

TAINT = {"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}
HANDLER = "nvidia"  # containerd's name for NVIDIA's runtime
_MULTIARCH = f"/usr/lib/{platform.machine()}-linux-gnu"
_KARPENTER = {"karpenter.k8s.aws/instance-gpu-name": "a10g"}
_OPERANDS = ("client", "container-toolkit", "device-plugin", "driver", "operator-validator")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Toolkit:
    """NVIDIA's container toolkit: the settings of its runtime, and the spec that it generates."""

    mode: str = "auto"
    default_kind: str = "nvidia.com/gpu"
    accepts_variable: bool = True  # Also from a container without SYS_ADMIN.
    accepts_mounts: bool = False
    is_default: bool = True  # Otherwise a pod needs the RuntimeClass.
    spec: Path | None = None  # Of `default_kind`.
    names_by_index: bool = True  # As well as by UUID.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kind:
    labels: Mapping[str, str]
    libraries: str  # Their directory below `driver_root`. The toolkit mounts them at this path too.
    # A driver that is installed on the node lies in its /usr, which here is the host's.
    driver_root: Path = Path("/var/lib/nvidia-driver")
    dev_root: Path = Path("/")
    toolkit: Toolkit | None = None
    values: str = ""  # Its file in the chart's `platforms`.
    has_operator: bool = False


KINDS = {
    # GPU Operator 25.10 or newer with its driver container, and devicePlugin.enabled=false.
    "operator": Kind(
        labels={
            "nvidia.com/gpu.present": "true",
            "feature.node.kubernetes.io/pci-10de.present": "true",
            **{f"nvidia.com/gpu.deploy.{operand}": "true" for operand in _OPERANDS},
        },
        libraries=_MULTIARCH,
        driver_root=Path("/run/nvidia/driver"),
        dev_root=Path("/run/nvidia/driver"),
        toolkit=Toolkit(
            mode="cdi",
            default_kind="management.nvidia.com/gpu",
            is_default=False,
            spec=Path("/var/run/cdi/management.nvidia.com-gpu.yaml"),
        ),
        values="gpu-operator.yaml",
        has_operator=True,
    ),
    # EKS on Amazon Linux 2023.
    "cdi": Kind(
        labels=_KARPENTER,
        libraries="/usr/lib64",
        toolkit=Toolkit(spec=Path("/var/run/cdi/nvidia.yaml")),
        values="eks.yaml",
    ),
    # Bottlerocket.
    "hardened": Kind(
        labels=_KARPENTER,
        libraries="/usr/lib",
        toolkit=Toolkit(
            accepts_variable=False,
            accepts_mounts=True,
            spec=Path("/etc/cdi/nvidia.json"),
            names_by_index=False,
        ),
        values="bottlerocket.yaml",
    ),
    # GKE on Container-Optimized OS.
    "gke": Kind(
        labels={
            "cloud.google.com/gke-accelerator": "nvidia-l4",
            "gke-no-default-nvidia-gpu-device-plugin": "true",
        },
        libraries="/lib64",
        driver_root=Path("/home/kubernetes/bin/nvidia"),
        values="gke.yaml",
    ),
    # A toolkit from before 1.18 as the default runtime, with no spec.
    "legacy": Kind(
        labels={"feature.node.kubernetes.io/pci-10de.present": "true"},
        libraries=_MULTIARCH,
        toolkit=Toolkit(mode="legacy"),
    ),
}


def named(name: str) -> Kind:
    if name not in KINDS:
        raise messages.ClusterError(f"NODE is {name!r}: use one of {', '.join(KINDS)}, or leave it out")
    return KINDS[name]
