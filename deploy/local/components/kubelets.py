"""Starts a node's kubelet: the real one on containerd, or the stand-in."""

import dataclasses
import functools
import sys
from collections.abc import Sequence
from pathlib import Path

import yaml

from deploy.local import layout
from deploy.local.artifacts import images, tools
from deploy.local.components import containerd
from deploy.local.gpu_node import kinds
from deploy.local.sandbox import runner

REAL_DIRECTORY = Path("/var/lib/kubelet")
BASE_CONFIG = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    # Its port exists only in the cluster's own network.
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "makeIPTablesUtilChains": False,
    "resolvConf": "",
}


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


def start_real(
    processes: runner.Runner,
    runtime: tools.Runtime,
    minor: int = 34,
    kind: kinds.Kind | None = None,
    gates: Sequence[str] = (),
) -> None:
    state = processes.state
    for name in images.VARIANTS:
        containerd.load_image(
            processes, functools.partial(images.write_box, busybox=runtime.busybox, name=name)
        )
    config = _kubelet_config() | ({"registerWithTaints": [kinds.TAINT]} if kind else {})
    labels = [f"--node-labels={key}={value}" for key, value in kind.labels.items()] if kind else []
    processes.launch(
        "kubelet",
        [
            "kubelet",
            f"--config={state.write('kubelet.yaml', yaml.safe_dump(config))}",
            f"--kubeconfig={state.inner_kubeconfig}",
            f"--node-ip={layout.NODE_ADDRESS}",
            *labels,
            *gates,
        ],
    )


def _kubelet_config() -> dict[str, object]:
    return {
        **BASE_CONFIG,
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        # The machine is the host's: the kubelet must not manage its memory or disk.
        "failCgroupV1": False,
        "enforceNodeAllocatable": [],
        "failSwapOn": False,
        "oomScoreAdj": 0,
        "evictionHard": {"memory.available": "1Mi"},
        "localStorageCapacityIsolation": False,
        "imageGCHighThresholdPercent": 100,
        "volumePluginDir": str(REAL_DIRECTORY / "volume-plugins"),
        "maxPods": 250,
    }
