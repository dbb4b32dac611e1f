"""Starts a node's kubelet: the real one on containerd, or the stand-in."""

import dataclasses
import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path

import yaml

from deploy.local import layout
from deploy.local.artifacts import images, tools
from deploy.local.gpu_node import files, kinds
from deploy.local.sandbox import runner, teardown

REAL_DIRECTORY = Path("/var/lib/kubelet")
_SHIM = "io.containerd.runc.v2"
_RESIZING_IS_LOCKED = 35  # the minor release from which its feature gate cannot be turned off


@dataclasses.dataclass(frozen=True)
class Node:
    name: str
    kubelet_dir: Path  # As the cluster's processes see it.
    files: Path  # The node's own directory in the cluster's state.

    @property
    def cards_file(self) -> Path:
        return self.files / "cards.yaml"

    def process(self, part: str) -> str:
        """The name under which this node's `agent` or `kubelet` is started, stopped and logged."""
        return part if self.name == layout.NODE else f"{part}-{self.name}"


def start_standin(processes: runner.Runner, node: Node) -> None:
    node.kubelet_dir.mkdir(parents=True)
    processes.launch(
        node.process("kubelet"),
        [
            *(sys.executable, "-m", "deploy.local.standin"),
            *("--node", node.name),
            *("--kubelet-dir", node.kubelet_dir),
            *("--kubeconfig", processes.state.inner_kubeconfig),
        ],
    )


def start_containerd(processes: runner.Runner, prefix: Path, kind: kinds.Kind | None = None) -> None:
    state = processes.state
    addresses = {"type": "host-local", "subnet": layout.POD_NETWORK, "routes": [{"dst": "0.0.0.0/0"}]}
    bridge = {"type": "bridge", "bridge": "pods0", "isGateway": True, "ipam": addresses}
    network = {"cniVersion": "0.4.0", "name": "local", "plugins": [bridge]}
    network_file = state.write("cni/local.conflist", json.dumps(network))
    config = f"""
        version = 2
        # It would make /opt/containerd on the host.
        disabled_plugins = ["io.containerd.internal.v1.opt"]

        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{images.FULL_NAME}"
        cni = {{ bin_dir = {json.dumps(str(prefix / "lib/cni"))}, conf_dir = "{network_file.parent}" }}
        enable_cdi = true
        # These need rights or kernel features that a nested host may lack.
        disable_apparmor = true
        disable_hugetlb_controller = true
        restrict_oom_score_adj = true
    """
    if kind and kind.toolkit:
        config += f"""
        [plugins."io.containerd.grpc.v1.cri".containerd]
        default_runtime_name = "{kinds.HANDLER if kind.toolkit.is_default else "runc"}"

        [plugins."io.containerd.grpc.v1.cri".containerd.runtimes]
        runc = {{ runtime_type = "{_SHIM}" }}
        {kinds.HANDLER} = {{ runtime_type = "{_SHIM}", options = {{ BinaryName = "{files.RUNTIME}" }} }}
        """
    processes.launch("containerd", ["containerd", "--config", state.write("containerd.toml", config)])


def load_image(processes: runner.Runner, write: Callable[[Path], None]) -> None:
    archive = processes.state.directory / "image.tar"
    write(archive)
    processes.wait("containerd", lambda: "successfully booted" in processes.log("containerd"), "containerd")
    if not processes.succeeds("image-import", [*teardown.CTR, "images", "import", archive]):
        raise processes.failure("containerd did not take an image", "image-import", "containerd")
    archive.unlink()


def start_real(
    processes: runner.Runner, runtime: tools.Runtime, minor: int = 34, kind: kinds.Kind | None = None
) -> None:
    state = processes.state
    for name in images.VARIANTS:
        load_image(processes, functools.partial(images.write_box, busybox=runtime.busybox, name=name))
    config = _kubelet_config(minor) | ({"registerWithTaints": [kinds.TAINT]} if kind else {})
    labels = [f"--node-labels={key}={value}" for key, value in kind.labels.items()] if kind else []
    processes.launch(
        "kubelet",
        [
            "kubelet",
            f"--config={state.write('kubelet.yaml', yaml.safe_dump(config))}",
            f"--kubeconfig={state.inner_kubeconfig}",
            f"--node-ip={layout.NODE_ADDRESS}",
            *labels,
        ],
    )


def _kubelet_config(minor: int) -> dict[str, object]:
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        # Its port exists only in the cluster's own network.
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        # The machine is the host's: the kubelet must not manage its memory, disk or firewall.
        "cgroupsPerQOS": False,
        # Without pod cgroups, the kubelet panics if it takes a force-deleted pod for a resized one.
        "featureGates": {"InPlacePodVerticalScaling": False} if minor < _RESIZING_IS_LOCKED else {},
        "enforceNodeAllocatable": [],
        "failSwapOn": False,
        "oomScoreAdj": 0,
        "evictionHard": {"memory.available": "1Mi"},
        "localStorageCapacityIsolation": False,
        "imageGCHighThresholdPercent": 100,
        "makeIPTablesUtilChains": False,
        "resolvConf": "",
        "volumePluginDir": str(REAL_DIRECTORY / "volume-plugins"),
        # A device plugin's resource reaches the node's status only with the next update.
        "nodeStatusUpdateFrequency": "1s",
        "maxPods": 250,
        "kubeAPIQPS": 500,
        "kubeAPIBurst": 1000,
    }
