"""CDI specs in the shape that NVIDIA's toolkit generates."""

import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from deploy.local.gpu_node import devices, kinds

DRIVER_VERSION = "580.95.05"
LIBRARIES = tuple(f"{name}.so.{DRIVER_VERSION}" for name in ("libcuda", "libnvidia-ml"))
HOOK = Path("/run/nvidia/toolkit/nvidia-cdi-hook")

Spec = dict[str, Any]
MinorsByUuid = Mapping[str, int]  # In the order of the cards' indexes.


def of_cards(kind: kinds.Kind, name: str, cards: MinorsByUuid, *, by_index: bool = True) -> Spec:
    """A device for each card, and one for all of them."""
    listed = []
    for index, (uuid, minor) in enumerate(cards.items()):
        for device in (str(index), uuid) if by_index else (uuid,):
            listed.append(_device(kind, device, [devices.card(minor)]))
    listed.append(_device(kind, "all", map(devices.card, cards.values())))
    return _spec(name, listed, _driver(kind) | {"deviceNodes": _nodes(kind, devices.SHARED)})


def of_management(kind: kinds.Kind, name: str, cards: MinorsByUuid) -> Spec:
    """The GPU Operator's: its one device has every node, the shared ones too, and it knows no UUID."""
    everything = _device(
        kind, "all", [*devices.SHARED, *map(devices.card, cards.values()), *devices.MIG_RIGHTS]
    )
    return _spec(name, [everything], _driver(kind))


def library_directory(kind: kinds.Kind) -> Path:
    return kind.driver_root / kind.libraries[1:]


def soname(library: str) -> str:
    return library.replace(DRIVER_VERSION, "1")


def _spec(name: str, listed: list[Spec], common: Spec) -> Spec:
    listed = sorted(listed, key=lambda device: device["name"])
    return {"cdiVersion": "0.5.0", "kind": name, "devices": listed, "containerEdits": common}


def _device(kind: kinds.Kind, name: str, nodes: Iterable[str]) -> Spec:
    return {"name": name, "containerEdits": {"deviceNodes": _nodes(kind, nodes)}}


def _nodes(kind: kinds.Kind, names: Iterable[str]) -> list[Spec]:
    elsewhere = kind.dev_root != Path("/")
    return [
        {
            "path": f"/dev/{name}",
            **({"hostPath": f"{kind.dev_root}/dev/{name}"} if elsewhere else {}),
            "major": devices.MAJOR,
            "minor": devices.CONSOLES[name],
            "fileMode": 0o666,
            "permissions": "rwm",
        }
        for name in names
    ]


def _driver(kind: kinds.Kind) -> Spec:
    mounts = [
        {
            "hostPath": str(library_directory(kind) / name),
            "containerPath": f"{kind.libraries}/{name}",
            "options": ["ro", "nosuid", "nodev", "rbind", "rprivate"],
        }
        for name in LIBRARIES
    ]
    links = [("--link", f"{name}::{kind.libraries}/{soname(name)}") for name in LIBRARIES]
    hook = {
        "hookName": "createContainer",
        "path": str(HOOK),
        "args": [HOOK.name, "create-symlinks", *itertools.chain(*links)],
        "env": ["NVIDIA_CTK_DEBUG=false"],
    }
    variables = [f"NVIDIA_CTK_LIBCUDA_DIR={kind.libraries}", "NVIDIA_VISIBLE_DEVICES=void"]
    return {"env": variables, "hooks": [hook], "mounts": mounts}
