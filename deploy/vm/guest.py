"""Boots the guest in the local cluster's own network, which leads nowhere else, and runs commands in it."""

import re
import socket
from collections.abc import Sequence
from pathlib import Path

from deploy.local import layout, messages
from deploy.local.sandbox import runner

PROCESS = "guest"
MEMORY = "4G"
SILENCE_SECONDS = 900
_TAP = "guest0"
_KERNEL_OPTIONS = (
    "root=/dev/nvme0n1 rootwait rw console=ttyS0 quiet panic=-1 net.ifnames=0",  # NVMe needs no initrd
    f"systemd.hostname={layout.NODE} modules_load=virtio_pci,virtio_console,virtio_blk,virtio_net,overlay",
    # systemd starts only this: a shell on the first virtual serial port.
    "systemd.run=\"sh -c 'exec sh <>/dev/vport0p1 >&0 2>&0'\"",
    # Emulation makes the rest slow, and a node can do without it.
    "mitigations=off init_on_alloc=0 cryptomgr.notests audit=0 lsm=yama systemd.condition_needs_update=0",
    "systemd.mask=systemd-udev-trigger.service systemd.mask=modprobe@.service systemd.condition_first_boot=0",
    "systemd.mask=systemd-udevd.service systemd.mask=systemd-random-seed.service",
    # On a busy host, systemd would give up on a service that is only slow.
    "systemd.default_timeout_start_sec=infinity systemd.service_watchdogs=0",
)
_END = re.compile(rb"\nexit status (\d+)\n\Z")


class Shell:
    """Commands run one at a time, as root."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        connection.settimeout(SILENCE_SECONDS)

    def run(self, script: str) -> str:
        """Its output. The first command that fails makes it a ClusterError."""
        received = b""
        try:
            self._connection.sendall(
                f"(set -e\n{script}\n) </dev/null; printf '\\nexit status %d\\n' $?\n".encode()
            )
            while not (end := _END.search(received)):
                if not (chunk := self._connection.recv(1 << 16)):
                    raise ConnectionError("it has stopped")
                received += chunk
        except OSError as error:
            raise messages.ClusterError(f"the guest did not answer `{script.strip()}`: {error}") from error
        output = received[: end.start()].decode(errors="replace").strip()
        if int(end[1]):
            raise messages.ClusterError(f"in the guest, `{script.strip()}` failed:\n{output}")
        return output


def boot(processes: runner.Runner, system: Path, files: Sequence[Path], connection: socket.socket) -> Shell:
    """The files become the guest's /dev/vda, /dev/vdb and so on. No write reaches them or the system."""
    for command in (f"tuntap add {_TAP} mode tap", f"link set {_TAP} master node0 up"):
        processes.run("tap", ["ip", *command.split()], "cannot connect the guest to the cluster's network")
    port = processes.state.directory / "shell.sock"
    drives = [f"file={file},format=raw,if=virtio,snapshot=on" for file in files]
    processes.launch(
        PROCESS,
        [
            *("nice", "qemu-system-x86_64", "-nodefaults", "-no-reboot", "-display", "none"),
            *("-accel", "kvm", "-accel", "tcg"),  # the first that works
            *("-cpu", "Westmere", "-m", MEMORY),  # NumPy needs more than the default processor has
            *("-kernel", system / "vmlinuz", "-append", " ".join(_KERNEL_OPTIONS), "-serial", "stdio"),
            *("-chardev", f"socket,id=shell,path={port},server=on"),
            *("-device", "virtio-serial", "-device", "virtserialport,chardev=shell"),
            *("-drive", f"file={system / 'disk'},format=raw,if=none,id=system,snapshot=on"),
            *("-device", "nvme,drive=system,serial=system"),
            *(word for drive in drives for word in ("-drive", drive)),
            *("-netdev", f"tap,id=network,ifname={_TAP},script=no,downscript=no"),
            *("-device", "virtio-net-pci,netdev=network,romfile="),
        ],
        {"TMPDIR": str(processes.state.directory)},  # for what the guest writes
    )
    processes.wait("qemu to start", lambda: connection.connect_ex(str(port)) == 0, PROCESS)
    shell = Shell(connection)
    try:
        shell.run("true")  # It answers once it has booted.
    except messages.ClusterError as error:
        raise processes.failure(str(error), PROCESS) from error
    return shell
