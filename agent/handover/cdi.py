"""Reads the node's Container Device Interface specs, and derives gpuslice's own from NVIDIA's."""

import contextlib
import logging
import pathlib
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgspec

from agent.model import container_edits
from agent.node import files
from gpuslice.api import names, records
from gpuslice.text import yaml_reader

log = logging.getLogger(__name__)

NVIDIA_KIND = "nvidia.com/gpu"
MANAGEMENT_KIND = "management.nvidia.com/gpu"  # the GPU Operator's, whose only device is `all`
OWN_FILE = "gpuslice.io-gpu.json"

_LIBCUDA = re.compile(r".*/libcuda\.so\.(\d+\.[\d.]+)")
_Object = dict[str, Any]


class Edits(records.Value, frozen=True):
    """Only the keys that are read. All others are copied from `Spec.raw_edits`."""

    device_nodes: tuple[_Object, ...] = ()
    mounts: tuple[_Object, ...] = ()
    additional_gids: tuple[int, ...] = ()

    @property
    def card_nodes(self) -> set[str]:
        return set(filter(container_edits.CARD_NODE.fullmatch, map(_path, self.device_nodes)))

    @property
    def cap_nodes(self) -> set[str]:
        return {path for path in map(_path, self.device_nodes) if path.startswith(container_edits.CAP_NODE)}


class Device(records.Value, frozen=True):
    name: str | int
    container_edits: Edits = Edits()


class _Document(records.Value, frozen=True):
    cdi_version: str
    kind: str
    devices: tuple[Device, ...]
    container_edits: Edits = Edits()


class Spec(NamedTuple):
    path: pathlib.Path
    document: _Document
    raw_edits: _Object

    @property
    def driver_version(self) -> str:
        paths = (str(mount.get("hostPath")) for mount in self.document.container_edits.mounts)
        return next((found[1] for path in paths if (found := _LIBCUDA.fullmatch(path))), "")

    def is_for(self, driver_version: str) -> bool:
        """True also where either version is unknown."""
        return not driver_version or self.driver_version in ("", driver_version)


class Resolved(NamedTuple):
    spec: Spec
    device: Device

    @property
    def card_nodes(self) -> set[str]:
        """All that a container with this device gets."""
        return self.device.container_edits.card_nodes | self.spec.document.container_edits.card_nodes


class Registry:
    """The specs in these directories, of which a later one wins, as it does in the container runtime."""

    def __init__(self, directories: Sequence[pathlib.Path]) -> None:
        self.directories = directories
        self._files: dict[pathlib.Path, tuple[tuple[int, ...], Spec | None]] = {}
        self._devices: dict[str, Resolved | None] = {}

    def refresh(self) -> None:
        current = {}
        for path in (path for directory in self.directories for path in sorted(directory.glob("*"))):
            if path.suffix in (".json", ".yaml") and path.name != OWN_FILE:
                with contextlib.suppress(OSError):
                    status = path.stat()
                    stamp = (status.st_ino, status.st_ctime_ns, status.st_size)
                    known = self._files.get(path)
                    current[path] = known if known and known[0] == stamp else (stamp, _read(path))
        if current != self._files:
            self._files, self._devices = current, _by_name(spec for _, spec in current.values() if spec)

    def resolve(self, kind: str, name: str) -> Resolved | None:
        return self._devices.get(f"{kind}={name}")


def derive(source: Spec, cards: Sequence[records.Card]) -> bytes:
    """A spec with the source's libraries and hooks, a device for each of these cards, and one for no card."""
    document = source.document
    all_edits = (document.container_edits, *(device.container_edits for device in document.devices))
    nodes = {_path(node): node for edits in all_edits for node in edits.device_nodes}
    # Also keeps NVIDIA's runtime from acting on the variable after CDI has served the container.
    void = {"env": [f"{names.VISIBLE_DEVICES}={names.NO_DEVICES}"]}
    devices = [{"name": names.DRIVER_ONLY, "containerEdits": void}] + [
        {
            "name": card.uuid,
            "containerEdits": {**void, "deviceNodes": [nodes[path], *_caps(card, nodes[path])]},
        }
        for card in cards
        if (path := container_edits.node_of(card) or "") in nodes
    ]
    common = {
        **source.raw_edits,
        "deviceNodes": [nodes[path] for path in container_edits.SHARED_NODES if path in nodes],
    }
    if groups := {gid for edits in all_edits for gid in edits.additional_gids}:
        common["additionalGids"] = sorted(groups)  # of nodes that not all may open
    header = {"cdiVersion": document.cdi_version, "kind": names.CDI_KIND}
    return msgspec.json.encode({**header, "devices": devices, "containerEdits": common})


def store(path: pathlib.Path, content: bytes | None) -> None:
    """The runtime may read it at any moment. None removes it."""
    if content is None:
        if path.exists():
            path.unlink()
    elif not (path.exists() and path.read_bytes() == content):
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_atomically(path, content)
        log.info("wrote the CDI spec %s", path)


def _caps(card: records.Card, of_parent: _Object) -> list[_Object]:
    """The source may be older than the instance. Its nodes lie below the same root as its card's."""
    root = str(of_parent.get("hostPath", "")).removesuffix(_path(of_parent))
    return [
        {"path": path, **({"hostPath": root + path} if root else {})}
        for path in container_edits.cap_nodes_of(card)
    ]


def _read(path: pathlib.Path) -> Spec | None:
    try:
        (raw,) = yaml_reader.load(path.read_bytes(), str(path))
        return Spec(path, msgspec.convert(raw, _Document), raw.get("containerEdits", {}))
    except (OSError, ValueError, msgspec.ValidationError) as error:
        log.warning("skipping %s, which is not one readable CDI spec: %s", path, error)
        return None


def _by_name(specs: Iterable[Spec]) -> dict[str, Resolved | None]:
    """The runtime drops a device that two specs of one directory both define."""
    found: dict[str, Resolved | None] = {}
    defined_in: dict[str, pathlib.Path] = {}
    for spec in specs:
        for device in spec.document.devices:
            name = f"{spec.document.kind}={device.name}"
            found[name] = None if defined_in.get(name) == spec.path.parent else Resolved(spec, device)
            defined_in[name] = spec.path.parent
    return found


def _path(node: _Object) -> str:
    return str(node.get("path"))
