"""Reads what another tool gave each of its containers, so that the rest of the card can be shared.

The plugin's answer in the kubelet's checkpoint comes first, because a pod's owner can edit its annotations.
"""

import contextlib
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from agent.model import cards
from agent.node import kubelet
from gpuslice.api import names, objects, pod_allocations, records

_GPU_RESOURCE = re.compile(
    r"nvidia\.com/v?gpu|volcano\.sh/v?gpu|aliyun\.com/gpu|(elastic|nano)-?gpu[./]|tencent\.com/vcuda"
)
_NVIDIA_UUID = re.compile(r"GPU-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_COUNTER = re.compile(r"(::|-_-|-memory-|-core-|-)\d+$")
_HAMI = "hami.io/vgpu-devices-allocated"
_INDEXES = ("elasticgpu.io/container-", "nano-gpu/container-")  # then the container's name
_WHOLE = pod_allocations.WHOLE_CORE

Amounts = Iterator[tuple[records.Card, int, int]]  # a card, MiB and compute


class Unreadable(Exception):
    """Nothing says how much a container may use. `uuids` are the cards that it may be on."""

    def __init__(self, why: str, uuids: Iterable[str]) -> None:
        super().__init__(why)
        self.uuids = set(uuids)


def uuids(device_ids: Iterable[str]) -> frozenset[str]:
    """Plugins that share a card add a counter to its UUID, each in a form of its own."""
    found: set[str] = set()
    for device_id in device_ids:
        whole = _NVIDIA_UUID.match(device_id)
        found.update([whole[0]] if whole else [device_id, _COUNTER.sub("", device_id)])
    return frozenset(found)


def may_be_any_card(resource: str, device_ids: Iterable[str]) -> bool:
    """Some plugins name their devices in a way that says nothing of the card."""
    return bool(_GPU_RESOURCE.match(resource)) and not any(
        device_id.startswith(("GPU-", "MIG-")) for device_id in device_ids
    )


def read(
    pod: objects.Pod, entries: Sequence[kubelet.SavedEntry], reading: cards.Reading
) -> list[tuple[str, records.OtherShare]]:
    """By card, from all of one container's entries. Raises `Unreadable`."""
    by_uuid = {card.uuid: card for card in reading.cards}
    named = by_uuid.keys() & uuids(device_id for entry in entries for device_id in entry.device_ids)
    if not named and not any(may_be_any_card(entry.resource, entry.device_ids) for entry in entries):
        return []
    container, ids = entries[0].container, {device_id for entry in entries for device_id in entry.device_ids}
    variables = {name: value for entry in entries for name, value in entry.variables.items()}
    if any("::" in device_id for device_id in ids):
        raise Unreadable("a replica of NVIDIA's plugin may use all of the card's memory", named or by_uuid)
    known = by_uuid | {str(reading.positions.get(uuid, n)): by_uuid[uuid] for n, uuid in enumerate(by_uuid)}
    amounts: list[tuple[records.Card, int, int]] = []
    with contextlib.suppress(LookupError, ValueError, ZeroDivisionError):
        amounts = (
            list(_from_variables(variables, known))
            or [(by_uuid[uuid], by_uuid[uuid].memory_mib, _WHOLE) for uuid in sorted(ids & named)]
            or list(_from_annotations(pod, entries, known))
        )
    if not amounts or any(mib <= 0 or core < 0 for _, mib, core in amounts):
        # A tool that shares cards lets the kubelet pick any IDs, so those do not say which card it gave.
        raise Unreadable("neither its annotations nor the kubelet say which share it has", by_uuid)
    return [
        (card.uuid, records.OtherShare(pod.key, container, min(mib, card.memory_mib), min(core, _WHOLE)))
        for card, mib, core in amounts
    ]


def _from_variables(variables: Mapping[str, str], known: Mapping[str, records.Card]) -> Amounts:
    visible = [known[name] for name in variables.get(names.VISIBLE_DEVICES, "").split(",") if name in known]
    if "ALIYUN_COM_GPU_MEM_IDX" in variables:  # gpushare, in a unit that cancels out
        card = known[variables["ALIYUN_COM_GPU_MEM_IDX"]]
        part = int(variables["ALIYUN_COM_GPU_MEM_CONTAINER"]) / int(variables["ALIYUN_COM_GPU_MEM_DEV"])
        yield card, math.ceil(card.memory_mib * part), 0
        return
    for position, card in enumerate(visible):
        if limit := variables.get(f"CUDA_DEVICE_MEMORY_LIMIT_{position}"):  # HAMi and Volcano vGPU
            yield card, int(limit.removesuffix("m")), int(variables.get("CUDA_DEVICE_SM_LIMIT", 0))
        elif allocated := variables.get("VOLCANO_GPU_ALLOCATED"):
            yield card, int(allocated), 0


def _from_annotations(
    pod: objects.Pod, entries: Sequence[kubelet.SavedEntry], known: Mapping[str, records.Card]
) -> Amounts:
    annotations, container = pod.metadata.annotations, entries[0].container
    if _HAMI in annotations:
        # A part for each container, with `UUID,TYPE,MIB,CORE:` for each card. Older releases skip inits.
        parts = annotations[_HAMI].removesuffix(";").split(";")
        listed = pod.spec.containers if len(parts) == len(pod.spec.containers) else pod.spec.all_containers
        for share in filter(None, parts[[member.name for member in listed].index(container)].split(":")):
            uuid, _, mib, core, *_ = share.split(",")
            yield known[uuid], int(mib), int(core)
    for key in annotations.keys() & {prefix + container for prefix in _INDEXES}:
        memory = sum(len(entry.device_ids) for entry in entries if entry.resource.endswith("memory"))
        percent = sum(len(entry.device_ids) for entry in entries if not entry.resource.endswith("memory"))
        for card in map(known.__getitem__, annotations[key].split(",")):
            in_proportion = math.ceil(card.memory_mib * percent / _WHOLE)
            yield card, memory if memory and percent < _WHOLE else in_proportion, percent
