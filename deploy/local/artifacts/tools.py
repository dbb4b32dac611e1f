"""Gets the cluster's programs: Kubernetes from conda-forge, the container runtime from Debian."""

import dataclasses
import platform
import re
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from deploy.local import layout, messages, programs
from deploy.local.artifacts import cache

CHANNEL = "conda-forge"
KUBERNETES_PACKAGES = ("kubernetes-server", "kubernetes-node", "kubernetes-client")
OTHER_PACKAGES = ("etcd", "runc", "cni-plugins", "kubernetes-helm")
PROMETHEUS_PACKAGE = "prometheus >=2.34"
CONTAINERD_PROGRAMS = ("containerd", "containerd-shim-runc-v2", "ctr")
FIRST_CONTAINERD_WITH_CDI = (1, 7)
CONTAINERD_SUITES = {"bookworm": "trixie"}  # Where the system's own is older. Trixie's runs on bookworm.
ELF_INTERPRETER_SEGMENT = 3
_OR_STANDIN = ", or set KUBELET=standin"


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


def debian_package(name: str, *, suite: str | None = None, component: str = "main") -> Path:
    """Return a package's files, without its dependencies. Nothing is installed, so no service starts.

    `suite` is a release such as trixie, by default the system's own.
    """
    if not _has_apt():
        raise messages.Unavailable(f"fetching {name} needs apt-get and dpkg, as Debian has them")
    entry = "-".join(filter(None, [name, suite]))
    return cache.entry(entry, lambda directory: _download(name, suite, component, directory))


def applies_cdi(containerd: Path) -> bool:
    printed = subprocess.run([containerd, "--version"], capture_output=True, text=True).stdout
    version = re.search(r" v?(\d+)\.(\d+)", printed)
    return version is not None and tuple(map(int, version.groups())) >= FIRST_CONTAINERD_WITH_CDI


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


def _install(what: str, specs: list[str], prefix: Path, likely_causes: str) -> None:
    messages.say(f"fetching {what} from {CHANNEL} into {prefix}")
    arguments = [CHANNEL, str(prefix), str(cache.root()), *specs]
    # It must not write on after this process, which holds the cache's lock, has been killed.
    command = [*layout.ENDS_WITH_PARENT, sys.executable, "-m", "deploy.local.artifacts.conda", *arguments]
    programs.run(command, f"cannot fetch {what} from {CHANNEL}; check {likely_causes}", cwd=layout.CHECKOUT)


def _containerd_dir() -> Path:
    if installed := shutil.which("containerd"):
        directory = Path(installed).parent
        if all((directory / name).exists() for name in CONTAINERD_PROGRAMS) and applies_cdi(Path(installed)):
            return directory
    program = _unpacked("containerd", "containerd", suite=CONTAINERD_SUITES.get(_system_suite()))
    if not applies_cdi(program):
        raise messages.Unavailable(
            f"the real kubelet needs containerd 1.7 or newer, and {program} is older or does not run: "
            f"put one on PATH{_OR_STANDIN}"
        )
    return program.parent


def _busybox() -> Path:
    for name in ("busybox", "busybox.static"):
        if (installed := shutil.which(name)) and is_static(Path(installed)):
            return Path(installed)
    return _unpacked("busybox-static", "busybox")


def _unpacked(
    package: str,
    program: str,
    user: str = "the real kubelet",
    alternative: str = _OR_STANDIN,
    *,
    suite: str | None = None,
) -> Path:
    if not _has_apt():
        raise messages.Unavailable(
            f"{user} needs {package}: install it with the system's package manager{alternative}"
        )
    try:
        return next(debian_package(package, suite=suite).glob(f"**/bin/{program}"))
    except messages.ClusterError as error:
        raise messages.ClusterError(f"{error}\nInstall {package} yourself{alternative}.") from error


def _has_apt() -> bool:
    return bool(shutil.which("apt-get") and shutil.which("dpkg"))


def _system_suite() -> str:
    return platform.freedesktop_os_release().get("VERSION_CODENAME", "")


def _download(package: str, suite: str | None, component: str, directory: Path) -> None:
    def run(*command: str) -> str:
        return programs.run(command, f"cannot fetch {package}", cwd=directory)

    messages.say(f"fetching {package} from the system's mirror into {directory}")
    with tempfile.TemporaryDirectory() as lists:
        # Lists of our own, because the system's may be missing or stale, and are not ours to change.
        options = [f"Dir::State::Lists={lists}", f"Dir::Cache={lists}"]
        if suite or component != "main":
            known = run("apt-get", "indextargets", "--no-release-info", "--format=$(RELEASE) $(REPO_URI)")
            sources = directory / "sources.list"
            sources.write_text(_source(known, suite, component))
            options += [f"Dir::Etc::SourceList={sources}", "Dir::Etc::SourceParts=/dev/null"]
        for action in (["update"], ["download", package]):
            run("apt-get", *(f"--option={option}" for option in options), *action)
    for archive in directory.glob("*.deb"):
        run("dpkg", "-x", archive.name, ".")
        archive.unlink()


def _source(known: str, suite: str | None, component: str) -> str:
    """A line of sources.list for this suite, on the mirror that serves the system's own."""
    own = _system_suite()
    mirror = next((line.split()[1] for line in known.splitlines() if line.startswith(f"{own} ")), None)
    if mirror is None:
        raise messages.ClusterError(f"apt has no source for this system's release, {own!r}: add one")
    return f"deb {mirror} {suite or own} {component}\n"
