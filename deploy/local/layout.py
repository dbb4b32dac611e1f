"""The names, addresses and files that the cluster's processes agree on."""

import dataclasses
import os
import secrets
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
NODE = "node-1"
IP_FAMILY = os.environ.get("IP_FAMILY") or "ipv4"
IPV6 = IP_FAMILY == "ipv6"
# Ranges reserved for documentation, which clash with no real network.
NODE_ADDRESS = "2001:db8::10" if IPV6 else "192.0.2.10"
POD_NETWORK = "2001:db8:1::/64" if IPV6 else "198.51.100.0/24"
SERVICE_NETWORK = "2001:db8:2::/112" if IPV6 else "203.0.113.0/24"
API_SERVICE_ADDRESS = "2001:db8:2::1" if IPV6 else "203.0.113.1"
EVERYWHERE = "::/0" if IPV6 else "0.0.0.0/0"
# A unix socket's path has 107 bytes at most, and the kubelet's lie well below the state directory.
LONGEST_TEMPORARY_DIRECTORY = 32
ENDS_WITH_PARENT = ("setpriv", "--pdeathsig", "KILL", "--")  # Goes before a command.


@dataclasses.dataclass(frozen=True)
class State:
    """One cluster's directory. Its name is also the name of its cgroups."""

    directory: Path

    @property
    def kubeconfig(self) -> Path:
        return self.directory / "kubeconfig"

    @property
    def inner_kubeconfig(self) -> Path:
        """For processes in the cluster, where the API server may have another port."""
        return self.directory / "inner-kubeconfig"

    @property
    def parts_kubeconfig(self) -> Path:
        """For components that are plain processes. A copy, so that they alone can go through a proxy."""
        return self.directory / "parts-kubeconfig"

    @property
    def logs(self) -> Path:
        return self.directory / "logs"

    def log(self, name: str) -> Path:
        return self.logs / f"{name}.log"

    def write(self, name: str, content: str | bytes) -> Path:
        return replace_file(self.directory / name, content)


def replace_file(path: Path, content: str | bytes, mode: int = 0o644) -> Path:
    """Write it in one step, since a running process may be reading it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    draft.write_bytes(content.encode() if isinstance(content, str) else content)
    draft.chmod(mode)
    return draft.replace(path)


def temporary_directory() -> Path:
    preferred = Path(tempfile.gettempdir()).resolve()
    return preferred if len(os.fsencode(preferred)) <= LONGEST_TEMPORARY_DIRECTORY else Path("/tmp")


def new_state() -> State:
    """Name a state directory. The launcher makes it, so it never exists with nobody to remove it."""
    return State(temporary_directory() / f"gpuslice-{secrets.token_hex(4)}")


def search_path(*directories: Path) -> str:
    """A PATH with these directories and this Python's scripts first."""
    first = (*directories, Path(sys.executable).parent)
    return os.pathsep.join([*map(str, first), os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])
