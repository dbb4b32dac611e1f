"""The hand-over modes: the ways in which a container runtime can be told to give a container its cards.

A mode is a function that returns the container edits for some cards, or raises `ModeError`. For no cards,
it gives the driver's libraries alone, which is what an attachable container starts with. To add a mode, name
it in `records.HANDOVERS`, enter its function in `MODES`, and tell `detect` which nodes need it.
"""

import posixpath
from collections.abc import Callable, Mapping, Sequence

from agent.handover import cdi, node_facts
from agent.model import container_edits
from gpuslice.api import names, records

_REQUEST_MOUNTS = "/var/run/nvidia-container-devices"
_REGENERATE = "so that spec must be generated again"


class ModeError(Exception):
    """The node cannot hand over these cards in this mode. The text says what it lacks."""


def nvidia_spec(node: node_facts.Node, cards: Sequence[records.Card]) -> container_edits.ContainerEdits:
    for card in cards:
        _check_device(node, card)
        _resolve_for_driver(node, cdi.NVIDIA_KIND, card.uuid)
    if not cards:
        return _from_our_spec(node, [names.DRIVER_ONLY])
    return container_edits.ContainerEdits(
        cdi_devices=tuple(f"{cdi.NVIDIA_KIND}={card.uuid}" for card in cards)
    )


def derived_spec(node: node_facts.Node, cards: Sequence[records.Card]) -> container_edits.ContainerEdits:
    found = _resolve_for_driver(node, cdi.MANAGEMENT_KIND, "all")
    _check_caps(cards)
    for card in cards:
        if container_edits.node_of(card) not in found.device.container_edits.card_nodes:
            raise ModeError(
                f"{found.spec.path} has no device node for card {card.uuid}, so the GPU Operator's "
                "toolkit pod must be restarted"
            )
    return _from_our_spec(node, [card.uuid for card in cards] or [names.DRIVER_ONLY])


def driver_mount(node: node_facts.Node, cards: Sequence[records.Card]) -> container_edits.ContainerEdits:
    if not node.driver_dir:
        raise ModeError("the agent is not given the driver's directory, which is the value agent.driverDir")
    if not node.facts.has_driver:
        raise ModeError(f"the driver's directory {node.driver_dir} has no lib64/libcuda.so")
    if container_edits.UNIFIED_MEMORY not in node.facts.shared_nodes:
        raise ModeError(f"the node has no {container_edits.UNIFIED_MEMORY} yet, which CUDA needs")
    _check_caps(cards)
    mounts = [container_edits.Mount(node_facts.DRIVER_MOUNT, node.driver_dir, read_only=True)]
    if node.facts.has_vulkan:
        source = posixpath.join(node.driver_dir, node_facts.VULKAN)
        mounts.append(container_edits.Mount(f"/etc/{node_facts.VULKAN}", source, read_only=True))
    return container_edits.ContainerEdits(mounts=tuple(mounts), devices=_device_specs(node, cards))


def visible_devices(node: node_facts.Node, cards: Sequence[records.Card]) -> container_edits.ContainerEdits:
    """NVIDIA's runtime reads the variable, which every allocation sets, or on a hardened node these mounts.

    Devices that its hook alone adds are lost when systemd reloads, so they are named to the runtime too.
    """
    for card in cards:
        _check_device(node, card)  # the runtime may look the UUID up in the node's spec
    requests = [card.uuid for card in cards] or [names.DRIVER_ONLY]
    mounts = tuple(
        container_edits.Mount(f"{_REQUEST_MOUNTS}/{name}", "/dev/null", read_only=True) for name in requests
    )
    return container_edits.ContainerEdits(mounts=mounts, devices=_device_specs(node, cards))


MODES: Mapping[str, Callable[[node_facts.Node, Sequence[records.Card]], container_edits.ContainerEdits]] = {
    records.CDI: nvidia_spec,
    records.OPERATOR: derived_spec,
    records.GKE: driver_mount,
    records.ENVVAR: visible_devices,
}


def detect(node: node_facts.Node, cards: Sequence[records.Card]) -> str:
    """A node with a spec is not tried with the variable, which may start a container without the driver."""
    checked = [card for card in cards if card.healthy] or cards  # a new spec may lack a failed card
    if node.has_own_spec and not (node.has_operator and problem(records.CDI, node, checked)):
        return records.CDI
    if node.has_operator:
        return records.OPERATOR
    return records.GKE if node.driver_dir else records.ENVVAR


def problem(mode: str, node: node_facts.Node, cards: Sequence[records.Card]) -> str:
    try:
        MODES[mode](node, cards)
    except ModeError as error:
        return str(error)
    return ""


def _check_device(node: node_facts.Node, card: records.Card) -> None:
    """The numbers of device nodes can change at a reboot."""
    found, wanted = node.specs.resolve(cdi.NVIDIA_KIND, card.uuid), container_edits.node_of(card)
    if found and wanted and found.card_nodes != {wanted}:
        given = ", ".join(sorted(found.card_nodes)) or "no device"
        raise ModeError(
            f"{found.spec.path} gives card {card.uuid} as {given}, and the driver has it as {wanted}, "
            f"{_REGENERATE}"
        )
    caps = set(container_edits.cap_nodes_of(card))
    if found and caps and found.device.container_edits.cap_nodes != caps:
        raise ModeError(f"{found.spec.path} has other device nodes for instance {card.uuid}, {_REGENERATE}")


def _check_caps(cards: Sequence[records.Card]) -> None:
    """Only NVIDIA's own toolkit can do without them."""
    for card in cards:
        if card.mig and card.mig.caps is None:
            raise ModeError(
                f"/proc/driver/nvidia-caps/mig-minors names no device nodes for instance {card.uuid}"
            )


def _resolve_for_driver(node: node_facts.Node, kind: str, name: str) -> cdi.Resolved:
    found = node.specs.resolve(kind, name)
    if not found:
        places = " or ".join(map(str, node.specs.directories))
        raise ModeError(f"no CDI spec in {places} defines {kind}={name}, or two in one directory do")
    if not found.spec.is_for(node.driver_version):
        version = found.spec.driver_version
        raise ModeError(
            f"{found.spec.path} is for driver {version}, and the node runs {node.driver_version}, "
            f"{_REGENERATE}"
        )
    return found


def _from_our_spec(node: node_facts.Node, devices: Sequence[str]) -> container_edits.ContainerEdits:
    if node.facts.spec_problem:
        raise ModeError(node.facts.spec_problem)
    return container_edits.ContainerEdits(cdi_devices=tuple(f"{names.CDI_KIND}={name}" for name in devices))


def _device_specs(node: node_facts.Node, cards: Sequence[records.Card]) -> tuple[container_edits.Device, ...]:
    own = [path for card in cards if (path := container_edits.node_of(card))]
    own += [path for card in cards for path in container_edits.cap_nodes_of(card)]
    paths = [*own, *node.facts.shared_nodes] if own or not cards else []
    return tuple(
        container_edits.Device(path, posixpath.join(node.facts.dev_root, path[1:])) for path in paths
    )
