"""What the container runtime is told to add to a container. Every hand-over mode answers in these terms."""

import operator
import re

from msgspec import structs

from gpuslice.api import records

CONTROL, UNIFIED_MEMORY = "/dev/nvidiactl", "/dev/nvidia-uvm"
# Any use of a card needs these, and they give no card by themselves.
SHARED_NODES = (CONTROL, UNIFIED_MEMORY, "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset")
CARD_NODE = re.compile(r"/dev/nvidia\d+")
CAP_NODE = "/dev/nvidia-caps/nvidia-cap"  # then a number


class Mount(records.Value, frozen=True):
    container_path: str
    host_path: str
    read_only: bool = False


class Device(records.Value, frozen=True):
    container_path: str
    host_path: str


class ContainerEdits(records.Value, frozen=True):
    env: tuple[tuple[str, str], ...] = ()
    mounts: tuple[Mount, ...] = ()
    devices: tuple[Device, ...] = ()
    cdi_devices: tuple[str, ...] = ()

    def __add__(self, other: "ContainerEdits") -> "ContainerEdits":
        return ContainerEdits(*map(operator.add, structs.astuple(self), structs.astuple(other)))

    @property
    def card_nodes(self) -> set[str]:
        paths = (node.container_path for node in self.devices)
        return {path for path in paths if CARD_NODE.fullmatch(path) or path.startswith(CAP_NODE)}


def node_of(card: records.Card) -> str | None:
    """None for a card that has no device node, such as one in WSL or a simulated one."""
    return None if card.minor is None else f"/dev/nvidia{card.minor}"


def cap_nodes_of(card: records.Card) -> list[str]:
    """A MIG instance needs these beside its card's node, which by itself then gives no instance."""
    return [f"{CAP_NODE}{minor}" for minor in (card.mig and card.mig.caps) or ()]
