"""The fields of ResourceSlices that gpuslice reads, and the slice of a node's cards."""

import hashlib
from collections.abc import Iterable
from typing import Any

import msgspec

from gpuslice.api import names, objects, pod_allocations, records, selection
from gpuslice.dra import resource_claims
from gpuslice.text import units

PATH = f"{resource_claims.API}/resourceslices"

_LONGEST_ATTRIBUTE = 64
_LONGEST_PREFIX = 200


class _Attribute(objects.Fields):
    string: str = ""


class Device(objects.Fields):
    name: str = ""
    attributes: dict[str, _Attribute] = msgspec.field(default_factory=dict)
    allow_multiple_allocations: bool = False  # the API server drops it without the feature gate


class _Pool(objects.Fields):
    generation: int = 0


class _Spec(objects.Fields):
    driver: str = ""
    node_name: str = ""
    pool: _Pool = msgspec.field(default_factory=_Pool)
    devices: tuple[Device, ...] = ()


class Slice(objects.Object):
    spec: _Spec = msgspec.field(default_factory=_Spec)

    def names_card(self, card: records.Card) -> bool:
        """Drivers choose their own attributes, so any that has the UUID counts, as `parentUUID` does."""
        texts = (its.string for device in self.spec.devices for its in device.attributes.values())
        return not {*map(selection.uuid_key, card.uuids)}.isdisjoint(map(selection.uuid_key, texts))


def name_for(node: str) -> str:
    short = node if len(node) <= _LONGEST_PREFIX else hashlib.sha256(node.encode()).hexdigest()
    return f"{short}-{names.DRA_DRIVER}"


def manifest(node: objects.Metadata, cards: Iterable[records.Card], generation: int) -> dict[str, Any]:
    owner = {"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid, "controller": True}
    pool = {"name": node.name, "generation": generation, "resourceSliceCount": 1}
    return {
        "metadata": {"name": name_for(node.name), "ownerReferences": [owner]},
        "spec": {
            "driver": names.DRA_DRIVER,
            "nodeName": node.name,
            "pool": pool,
            "devices": list(map(device, cards)),
        },
    }


def device(card: records.Card) -> dict[str, Any]:
    def capacity(value: str, default: str, least: str, step: str) -> dict[str, Any]:
        return {
            "value": value,
            "requestPolicy": {"default": default, "validRange": {"min": least, "step": step}},
        }

    texts, numbers = {"model": card.model, "uuid": card.uuid}, {"nvlink": card.nvlink, "numa": card.numa}
    memory = units.format_mib(card.memory_mib)
    return {
        "name": resource_claims.device_name(card.uuid),
        "attributes": {name: {"string": text[:_LONGEST_ATTRIBUTE]} for name, text in texts.items()}
        | {name: {"int": number} for name, number in numbers.items() if number is not None},
        "allowMultipleAllocations": True,
        "capacity": {
            "memory": capacity(memory, memory, "1Mi", "1Mi"),
            "core": capacity(str(pod_allocations.WHOLE_CORE), "0", "0", "1"),
        },
    }
