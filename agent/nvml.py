"""The one adapter to NVIDIA's management library."""

import logging
from typing import Any

import msgspec
import pynvml

from agent import cards
from gpuslice import records, units

log = logging.getLogger(__name__)

_FIXES = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: (
        "libnvidia-ml.so.1 was not found; install the NVIDIA driver and run the agent with the NVIDIA "
        "container runtime, or simulate cards with --cards FILE"
    ),
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "load the NVIDIA kernel module, and check that nvidia-smi works",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "the driver was upgraded while loaded; reboot the node",
    pynvml.NVML_ERROR_NO_PERMISSION: "give the agent access to /dev/nvidia*",
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND: "the driver is too old to report reserved memory; upgrade it",
}


class Driver:
    poll_seconds = 5.0

    def __init__(self) -> None:
        self._faults: dict[int, str] = {}
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            raise cards.CardsError(f"cannot use the NVIDIA driver: {_explain(error)}") from error

    def read(self) -> tuple[records.Card, ...]:
        """A card that does not answer is left out, so that it does not take the others with it."""
        try:
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            raise cards.CardsError(f"cannot count the cards: {_explain(error)}") from error
        found, faults = [], {}
        for index in range(count):
            try:
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                found.append((handle, _card(handle)))
            except pynvml.NVMLError as error:
                faults[index] = _explain(error)
        for index, fault in faults.items() - self._faults.items():
            log.warning("card %d is left out: %s", index, fault)
        self._faults = faults
        return _with_links(found)


def _card(handle: Any) -> records.Card:
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
    return records.Card(
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        model=pynvml.nvmlDeviceGetName(handle),
        memory_mib=(memory.total - memory.reserved) // units.MIB,
        healthy=True,
        numa=_numa_node(handle),
    )


def _numa_node(handle: Any) -> int | None:
    try:
        (mask,) = pynvml.nvmlDeviceGetMemoryAffinity(handle, 1, pynvml.NVML_AFFINITY_SCOPE_NODE)
    except pynvml.NVMLError:
        return None
    return int(mask & -mask).bit_length() - 1 if mask else None


def _with_links(found: list[tuple[Any, records.Card]]) -> tuple[records.Card, ...]:
    """Cards that NVLink joins get the position of the first of them."""
    groups: dict[int, int] = {}
    for later, (handle, _) in enumerate(found):
        earlier = next((each for each in range(later) if _linked(found[each][0], handle)), None)
        if earlier is not None:
            groups[later] = groups.setdefault(earlier, earlier)
    return tuple(msgspec.structs.replace(card, nvlink=groups.get(n)) for n, (_, card) in enumerate(found))


def _linked(one: Any, other: Any) -> bool:
    try:
        status = pynvml.nvmlDeviceGetP2PStatus(one, other, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
    except pynvml.NVMLError:
        return False
    return bool(status == pynvml.NVML_P2P_STATUS_OK)


def _explain(error: pynvml.NVMLError) -> str:
    return f"{error}: {_FIXES.get(error.value, 'check it with nvidia-smi')}"
