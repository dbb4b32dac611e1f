"""Starts containerd for the real kubelet, and loads images into it."""

import json
from collections.abc import Callable
from pathlib import Path

from deploy.local import layout
from deploy.local.artifacts import images
from deploy.local.gpu_node import driver_files, kinds
from deploy.local.sandbox import runner, teardown

_SHIM = "io.containerd.runc.v2"


def start(
    processes: runner.Runner, prefix: Path, kind: kinds.Kind | None = None, plain_runtime: Path | None = None
) -> None:
    state = processes.state
    addresses = {"type": "host-local", "subnet": layout.POD_NETWORK, "routes": [{"dst": layout.EVERYWHERE}]}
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
        nvidia = driver_files.RUNTIME
        config += f"""
        [plugins."io.containerd.grpc.v1.cri".containerd]
        default_runtime_name = "{kinds.HANDLER if kind.toolkit.is_default else "runc"}"

        [plugins."io.containerd.grpc.v1.cri".containerd.runtimes]
        runc = {{ runtime_type = "{_SHIM}" }}
        {kinds.HANDLER} = {{ runtime_type = "{_SHIM}", options = {{ BinaryName = "{nvidia}" }} }}
        """
    elif plain_runtime:
        config += f"""
        [plugins."io.containerd.grpc.v1.cri".containerd.runtimes]
        runc = {{ runtime_type = "{_SHIM}", options = {{ BinaryName = "{plain_runtime}" }} }}
        """
    processes.launch("containerd", ["containerd", "--config", state.write("containerd.toml", config)])


def load_image(processes: runner.Runner, write: Callable[[Path], object]) -> None:
    archive = processes.state.directory / "image.tar"
    write(archive)
    processes.wait("containerd", lambda: "successfully booted" in processes.log("containerd"), "containerd")
    processes.run(
        "image-import",
        [*teardown.CTR, "images", "import", archive],
        "containerd did not take an image",
        "containerd",
    )
    archive.unlink()
