"""Gets the cluster's programs: Kubernetes from conda-forge, the container runtime from the system."""

import dataclasses
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

from deploy.local import cache, layout, messages

CHANNEL = "conda-forge"
KUBERNETES_PACKAGES = ("kubernetes-server", "kubernetes-node", "kubernetes-client")
OTHER_PACKAGES = ("etcd", "runc", "cni-plugins", "kubernetes-helm")
PROMETHEUS_PACKAGE = "prometheus >=2.34"
CONTAINERD_PROGRAMS = ("containerd", "containerd-shim-runc-v2", "ctr")
ELF_INTERPRETER_SEGMENT = 3


@dataclasses.dataclass(frozen=True)
class Runtime:
    """What only the real kubelet needs."""

    containerd_dir: Path
    busybox: Path


def kubernetes(version: str) -> Path:
    """Return a prefix whose `bin` has this Kubernetes release, etcd, runc and helm."""
    version = version.removeprefix("v")
    if not re.fullmatch(r"1\.\d+(\.\d+)?", version):
        raise messages.ClusterError(
            f"KUBERNETES_VERSION is {version!r}: give a release such as 1.34 or 1.34.3"
        )
    return cache.entry(f"kubernetes-{version}", lambda prefix: _install_kubernetes(version, prefix))


def prometheus() -> Path:
    """Return the server. Debian's is built without discovery of pods."""

    def install(prefix: Path) -> None:
        _install("Prometheus", [PROMETHEUS_PACKAGE], prefix, "the network")

    return cache.entry("prometheus-server", install) / "bin" / "prometheus"


def promtool() -> Path:
    """conda-forge's package has only the server."""
    installed = shutil.which("promtool")
    return Path(installed) if installed else _unpacked("prometheus", "promtool", "testing the alerts", "")


def runtime() -> Runtime:
    return Runtime(containerd_dir=_containerd_dir(), busybox=_busybox())


def is_static(program: Path) -> bool:
    """Whether this is a 64-bit ELF program that runs in an image with no libraries."""
    data = program.read_bytes()
    if not data.startswith(b"\x7fELF\x02"):
        return False
    (table,) = struct.unpack_from("=Q", data, 32)
    size, count = struct.unpack_from("=HH", data, 54)
    segments = [struct.unpack_from("=I", data, table + index * size)[0] for index in range(count)]
    return ELF_INTERPRETER_SEGMENT not in segments


def _install_kubernetes(version: str, prefix: Path) -> None:
    specs = [*(f"{name} {version}.*" for name in KUBERNETES_PACKAGES), *OTHER_PACKAGES]
    _install(f"Kubernetes {version}", specs, prefix, "the network and KUBERNETES_VERSION")


def _install(what: str, specs: list[str], prefix: Path, suspects: str) -> None:
    messages.say(f"fetching {what} from {CHANNEL} into {prefix}")
    arguments = [CHANNEL, str(prefix), str(cache.root()), *specs]
    # It must not write on after this process, which holds the cache's lock, has been killed.
    result = subprocess.run(
        [*layout.ENDS_WITH_PARENT, sys.executable, "-m", "deploy.local.conda", *arguments],
        cwd=layout.CHECKOUT,
        capture_output=True,
        text=True,
    )
    if result.returncode != 0:
        raise messages.ClusterError(
            f"cannot fetch {what} from {CHANNEL}; check {suspects}:\n{result.stderr.strip()}"
        )


def _containerd_dir() -> Path:
    if installed := shutil.which("containerd"):
        directory = Path(installed).parent
        if all((directory / name).exists() for name in CONTAINERD_PROGRAMS):
            return directory
    return _unpacked("containerd", "containerd").parent


def _busybox() -> Path:
    for name in ("busybox", "busybox.static"):
        if (installed := shutil.which(name)) and is_static(Path(installed)):
            return Path(installed)
    return _unpacked("busybox-static", "busybox")


def _unpacked(
    package: str, program: str, user: str = "the real kubelet", way_out: str = ", or set KUBELET=standin"
) -> Path:
    if not (shutil.which("apt-get") and shutil.which("dpkg")):
        raise messages.Unavailable(
            f"{user} needs {package}: install it with the system's package manager{way_out}"
        )
    directory = cache.entry(package, lambda target: _download(package, target, way_out))
    return next(directory.glob(f"**/bin/{program}"))


def _download(package: str, directory: Path, way_out: str) -> None:
    """Unpack a Debian package without installing it, so that no service starts on the host."""

    def run(*command: str) -> None:
        subprocess.run(command, cwd=directory, check=True, capture_output=True, text=True)

    messages.say(f"fetching {package} from the system's packages into {directory}")
    try:
        try:
            run("apt-get", "download", package)
        except subprocess.CalledProcessError:
            # The system's package lists are missing or stale: fetch our own and leave those alone.
            lists = directory / "lists"
            (lists / "partial").mkdir(parents=True)
            private = ("-o", f"Dir::State::Lists={lists}", "-o", f"Dir::Cache={lists}")
            run("apt-get", *private, "update")
            run("apt-get", *private, "download", package)
            shutil.rmtree(lists)
        for archive in directory.glob("*.deb"):
            run("dpkg", "-x", archive.name, ".")
            archive.unlink()
    except subprocess.CalledProcessError as error:
        raise messages.ClusterError(
            f"cannot fetch {package}; install it yourself{way_out}:\n{error.stderr.strip()}"
        ) from error
