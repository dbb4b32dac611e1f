"""A cluster whose node is the guest. Only containerd, the kubelet and the pods run there."""

import contextlib
import io
import json
import os
import shutil
import socket
import tarfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from deploy.local import cluster, layout, messages, preflight
from deploy.local.artifacts import component_images, images, tools
from deploy.local.components import containerd, control_plane, kubelets
from deploy.local.gpu_node import card_files, devices, minors
from deploy.local.sandbox import runner
from deploy.vm import disk, guest
from gpuslice.api import names

ADDRESS = "192.0.2.11"
SLOWDOWN = 10  # of an emulated processor: every wait may take this much longer
CARDS = minors.Minors().give(card_files.DEFAULT)
_PACKAGES = {"qemu-system-x86_64": "qemu-system-x86", "mmdebstrap": "mmdebstrap", "mke2fs": "e2fsprogs"}
_TAG = "local"
_CONTAINERD_STATE = "/var/lib/containerd"
_CONTAINERD = f"""
version = 2

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{images.FULL_NAME}"
cni = {{ bin_dir = "/usr/local/bin" }}
enable_cdi = true
stats_collect_period = 600

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {{ SystemdCgroup = true }}
"""
_NETWORK = {
    "cniVersion": "0.4.0",
    "name": "local",
    "plugins": [
        {
            "type": "ptp",
            "ipam": {"type": "host-local", "subnet": layout.POD_NETWORK, "routes": [{"dst": "0.0.0.0/0"}]},
        }
    ],
}


class _Runner(runner.Runner):
    def launch(
        self, name: str, command: runner.Command, environment: Mapping[str, str] | None = None
    ) -> None:
        attaching = [f"--holder-image={images.NAME}"] if name == "webhook" else []
        super().launch(name, [*command, *attaching], environment)

    def wait(
        self, goal: str, reached: Callable[[], object], *needed: str, seconds: float = runner.WAIT_SECONDS
    ) -> None:
        seldom = runner.slowed(reached, runner.POLL_SECONDS * SLOWDOWN)
        super().wait(goal, seldom, *{*needed, guest.PROCESS}, seconds=seconds * SLOWDOWN)


@contextlib.contextmanager
def running() -> Iterator[tuple[cluster.Cluster, guest.Shell]]:
    _check_host()
    options = cluster.Options(node=False)
    prefix, system = tools.kubernetes(options.version), disk.system()
    runtime = tools.runtime()
    processes = _Runner(
        path=layout.search_path(prefix / "bin", runtime.containerd_dir),
        isolated=True,
        keep_logs=options.keep_logs,
    )
    with contextlib.closing(processes), socket.socket(socket.AF_UNIX) as connection:
        local = cluster.Cluster(options, processes, prefix, None)
        local.real_kubelet = True
        images = _write_images(processes, prefix, runtime)
        messages.say("booting the guest")
        shell = guest.boot(
            processes, system, [_write_files(processes.state, prefix, runtime), images], connection
        )
        try:
            messages.say("starting containerd and the kubelet")
            _start_kubelet(processes, shell)
            messages.say("starting the agent's pod")
            _start_agent(local)
            yield local, shell
        finally:
            if options.keep_logs:
                with contextlib.suppress(messages.ClusterError):
                    logs = shell.run("journalctl --no-pager; tail -n +1 /var/log/pods/*/agent/* || :")
                    processes.state.log("journal").write_text(logs)


def _check_host() -> None:
    preflight.check_host()
    if obstacle := preflight.real_kubelet_obstacle():
        raise messages.Unavailable(obstacle)
    if os.uname().machine != "x86_64":
        raise messages.Unavailable("the guest runs this machine's programs, so it must be x86_64")
    if missing := [package for program, package in _PACKAGES.items() if not shutil.which(program)]:
        raise messages.Unavailable(f"the guest needs more: apt-get install {' '.join(missing)}")


def _write_images(processes: runner.Runner, prefix: Path, runtime: tools.Runtime) -> Path:
    """A disk with containerd's state. An emulated processor would take minutes to unpack the images."""
    containerd.start(processes, prefix)
    containerd.load_image(processes, lambda file: images.write_box(file, runtime.busybox, images.NAME))
    containerd.load_image(processes, lambda file: component_images.write_gpuslice(file, _TAG))
    processes.stop("containerd")
    target = processes.state.directory / "images.ext4"
    processes.run(
        "mke2fs",
        ["mke2fs", "-t", "ext4", "-d", _CONTAINERD_STATE, target, "8G"],
        "cannot put the images on a disk",
    )
    return target


def _write_files(state: layout.State, prefix: Path, runtime: tools.Runtime) -> Path:
    kubeconfig = yaml.safe_load(state.inner_kubeconfig.read_text())
    server = kubeconfig["clusters"][0]["cluster"]
    server["server"] = f"https://{layout.NODE_ADDRESS}"
    texts = {
        "etc/hosts": "127.0.0.1 localhost\n",
        "etc/containerd/config.toml": _CONTAINERD,
        "etc/cni/net.d/local.conflist": json.dumps(_NETWORK),
        "etc/kubernetes/kubelet.yaml": yaml.safe_dump(kubelets.BASE_CONFIG | {"cgroupDriver": "systemd"}),
        "etc/kubernetes/kubeconfig": yaml.safe_dump(kubeconfig),
        "etc/gpuslice/cards.yaml": card_files.dump(CARDS),
    }
    archive = state.directory / "files.tar"
    with tarfile.open(archive, "w", dereference=True) as tar:
        for name, text in texts.items():
            member = tarfile.TarInfo(name)
            member.size = len(text.encode())
            tar.addfile(member, io.BytesIO(text.encode()))
        tar.add(server["certificate-authority"])
        programs = [
            *(prefix / "bin" / name for name in ("kubelet", "runc")),
            *(prefix / "lib/cni" / name for name in ("ptp", "host-local", "loopback")),
            *(runtime.containerd_dir / name for name in ("containerd", "containerd-shim-runc-v2")),
        ]
        for program in programs:
            tar.add(program, f"usr/local/bin/{program.name}")
        tar.add(prefix / "lib/libseccomp.so.2")  # where runc looks for it
    return archive


def _start_kubelet(processes: runner.Runner, shell: guest.Shell) -> None:
    processes.run(
        "route",
        ["ip", "route", "add", layout.POD_NETWORK, "via", ADDRESS],
        "cannot add a route to the guest's pods",
    )
    # Like NVIDIA's, these have no links in /dev/char, for lack of which systemd has been known to lose cards.
    for name in (*devices.SHARED, *(devices.card(card["minor"]) for card in CARDS)):
        shell.run(f"mknod -m 666 /dev/{name} c {devices.MAJOR} {devices.CONSOLES[name]}")
    shell.run(f"""
        ip address add {ADDRESS}/24 dev eth0
        ip link set eth0 up
        ip route add default via {layout.NODE_ADDRESS}
        tar --extract --touch --file=/dev/vda --directory=/
        mount --mkdir --options=noinit_itable /dev/vdb {_CONTAINERD_STATE}
        systemctl start dbus
        systemd-run --unit=containerd --property=Type=notify --property=Delegate=yes containerd
        systemd-run --unit=kubelet kubelet --node-ip={ADDRESS} --housekeeping-interval=60s \\
            --config=/etc/kubernetes/kubelet.yaml --kubeconfig=/etc/kubernetes/kubeconfig
    """)


def _start_agent(local: cluster.Cluster) -> None:
    """With the chart's own DaemonSet and account."""
    values = (
        f"image.repository={component_images.GPUSLICE},image.tag={_TAG},attach.enabled=true,"
        f"agent.simulatedCardsDir=/etc/gpuslice,agent.nodeSelector.kubernetes\\.io/hostname={layout.NODE}"
    )
    rendered = local.render_chart(f"--set={values}")
    wanted = [
        document
        for document in rendered
        if document["metadata"]["name"] == "gpuslice-agent" or document["kind"] == "PriorityClass"
    ]
    for document in wanted:
        if document["kind"] == "DaemonSet":
            _slow_probes(document["spec"]["template"]["spec"])
    local.kubectl("apply", "--filename=-", input=yaml.safe_dump_all(wanted))

    def offers_cards() -> bool:
        node = control_plane.find(local.api, f"/api/v1/nodes/{layout.NODE}")
        return bool(node.get("status", {}).get("allocatable", {}).get(names.SLOT, "0") != "0")

    local.wait_ready()
    local.processes.wait(f"{layout.NODE} to offer {names.SLOT}", offers_cards)


def _slow_probes(pod: Mapping[str, Any]) -> None:
    for container in pod["containers"]:
        for probe in (container[key] for key in container if key.endswith("Probe")):
            probe["periodSeconds"] = probe.get("periodSeconds", 10) * SLOWDOWN
            probe["timeoutSeconds"] *= SLOWDOWN
