"""Finds the cards and their faults through NVML. The other `nvml_` modules call NVML too."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import pynvml

from agent.model import cards
from agent.vendors.nvidia import card_health, nvml_mig
from gpuslice.api import records
from gpuslice.text import units

_FIXES = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: (
        "libnvidia-ml.so.1 was not found; install the NVIDIA driver, and install the chart with your "
        "platform's file from deploy/chart/platforms, or simulate cards with --cards FILE"
    ),
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "load the NVIDIA kernel module, and check that nvidia-smi works",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "the driver was upgraded while loaded; reboot the node",
    pynvml.NVML_ERROR_NO_PERMISSION: "give the agent access to /dev/nvidia*",
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND: "the driver is too old; upgrade it",
}
_ABSENT = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
)
# The agent lacks the right, or an instance was destroyed while it was being read.
_INSTANCE_UNSEEN = (
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
    pynvml.NVML_ERROR_NOT_FOUND,
)
_RESET = "reset it with nvidia-smi --gpu-reset, or reboot the node"
_RECOVERIES = {
    pynvml.NVML_GPU_RECOVERY_ACTION_NONE: "",
    pynvml.NVML_GPU_RECOVERY_ACTION_GPU_RESET: _RESET,
    pynvml.NVML_GPU_RECOVERY_ACTION_NODE_REBOOT: "reboot the node",
    pynvml.NVML_GPU_RECOVERY_ACTION_DRAIN_P2P: "end the pods that use its links to other cards",
    pynvml.NVML_GPU_RECOVERY_ACTION_DRAIN_AND_RESET: "end its pods, then run nvidia-smi --gpu-reset",
    pynvml.NVML_GPU_RECOVERY_ACTION_RECOVER_IMEX_DOMAIN: "",  # that joins nodes; the card itself works
    pynvml.NVML_GPU_RECOVERY_ACTION_BUS_RESET: "end its pods, then reset its PCIe bus",
    pynvml.NVML_GPU_RECOVERY_ACTION_SYSTEM_REBOOT: "reboot the whole system",
}
_MOST_EVENTS = 1000  # in one reading, so that a storm of them does not look like a hang


class Driver(card_health.Monitor):
    def __init__(
        self, timing: card_health.Timing | None = None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        try:
            pynvml.nvmlInit()
            self.version: str = _optional(pynvml.nvmlSystemGetDriverVersion) or ""
        except pynvml.NVMLError as error:
            raise cards.CardsError(f"cannot use the NVIDIA driver: {_explain(error)}") from error
        super().__init__(_Library(), timing, clock)


class _Library:
    def __init__(self) -> None:
        self._handles: dict[str, Any] = {}
        # A set for each card, so that an event is traced to its card without a call to that card.
        self._events: dict[str, Any] = {}
        self._to_resubscribe: set[str] = set()

    def count(self) -> int:
        with self._explaining_errors():
            return int(pynvml.nvmlDeviceGetCount())

    def uuid(self, index: int) -> str:
        with self._explaining_errors():
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            uuid = str(pynvml.nvmlDeviceGetUUID(handle))
        self._handles[uuid] = handle
        return uuid

    def xids(self, uuid: str) -> list[int]:
        found: list[int] = []
        events = self._events.get(uuid)
        try:
            while events is not None and len(found) < _MOST_EVENTS:
                found.append(int(pynvml.nvmlEventSetWait_v2(events, 0).eventData))
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_TIMEOUT:
                self._to_resubscribe.add(uuid)
        if uuid not in self._events or uuid in self._to_resubscribe:
            self._subscribe(uuid)
        return found

    def describe(self, uuid: str) -> card_health.Answer | records.LeftOut:
        handle = self._handles[uuid]
        with self._explaining_errors(uuid):
            model = pynvml.nvmlDeviceGetName(handle)
            mig = _optional(pynvml.nvmlDeviceGetMigMode, handle)
            partitioned = bool(mig) and mig[0] == pynvml.NVML_DEVICE_MIG_ENABLE
            size = 0 if partitioned else _memory(handle)
            if not (size or partitioned):
                reason = "the driver reports no memory for it; check nvidia-smi, and upgrade the driver"
                return records.LeftOut(uuid, model, reason)
            numa, minor = _numa_node(handle), _optional(pynvml.nvmlDeviceGetMinorNumber, handle)
            recovery = _recovery(handle)
            if recovery is None:
                recovery = _memory_repair(handle)
            problem = "" if partitioned else _compute_mode_problem(handle, uuid)
            card = records.Card(uuid, model, size // units.MIB, True, numa=numa, problem=problem, minor=minor)
            return card_health.Answer(card, recovery, _instances(handle, card) if partitioned else None)

    def linked(self, one: str, other: str) -> bool:
        pair = self._handles[one], self._handles[other]
        try:
            status = pynvml.nvmlDeviceGetP2PStatus(*pair, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
        except pynvml.NVMLError:
            return False
        return bool(status == pynvml.NVML_P2P_STATUS_OK)

    def _subscribe(self, uuid: str) -> None:
        """A card without events is still served. After any other failure, the next reading tries again."""
        _free(self._events.pop(uuid, None))
        self._to_resubscribe.discard(uuid)
        events = None
        try:
            events = pynvml.nvmlEventSetCreate()
            pynvml.nvmlDeviceRegisterEvents(self._handles[uuid], pynvml.nvmlEventTypeXidCriticalError, events)
            self._events[uuid] = events
        except pynvml.NVMLError as error:
            _free(events)
            if error.value in _ABSENT:
                self._events[uuid] = None

    @contextlib.contextmanager
    def _explaining_errors(self, uuid: str = "") -> Iterator[None]:
        try:
            yield
        except pynvml.NVMLError as error:
            if uuid:
                self._to_resubscribe.add(uuid)  # the reset that cures it may end its subscription
            raise cards.CardsError(_explain(error)) from error


def minor_number(uuid: str) -> int:
    """The N of /dev/nvidiaN, which is not the card's index."""
    try:
        return int(pynvml.nvmlDeviceGetMinorNumber(pynvml.nvmlDeviceGetHandleByUUID(uuid)))
    except pynvml.NVMLError as error:
        raise cards.CardsError(_explain(error)) from error


def _instances(handle: Any, card: records.Card) -> tuple[records.Card | records.LeftOut, ...]:
    found: tuple[records.Card | records.LeftOut, ...] = ()
    try:
        found = tuple(nvml_mig.instances(handle, card))
    except pynvml.NVMLError as error:
        if error.value not in (*_ABSENT, *_INSTANCE_UNSEEN):
            raise
    reason = (
        "MIG is enabled, and the agent sees no instance; create some and set the chart value agent.mig, "
        f"or run nvidia-smi -i {card.uuid} -mig 0"
    )
    return found or (records.LeftOut(card.uuid, card.model, reason),)


def _free(events: Any) -> None:
    if events is not None:
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlEventSetFree(events)


def _optional(query: Callable[..., Any], *arguments: Any) -> Any:
    """None where this card or driver does not have the query."""
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _ABSENT:
            return None
        raise


def _memory(handle: Any) -> int:
    if (memory := _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)) is not None:
        return int(memory.total - memory.reserved)
    if (memory := _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)) is not None:
        return int(memory.total)
    if _optional(pynvml.nvmlDeviceGetVirtualizationMode, handle) == pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU:
        return 0
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")  # unified: its memory is the host's


def _recovery(handle: Any) -> str | None:
    try:
        (field,) = pynvml.nvmlDeviceGetFieldValues(handle, [pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
    except pynvml.NVMLError:  # older drivers refuse an unknown field in several ways
        return None
    if field.nvmlReturn != pynvml.NVML_SUCCESS:
        return None
    action = field.value.uiVal
    return _RECOVERIES.get(action, f"take recovery action {action}, which nvidia-smi -q names")


def _memory_repair(handle: Any) -> str | None:
    """For drivers that name no recovery action. Sound memory does not show that a card has recovered."""
    with contextlib.suppress(pynvml.NVMLError):  # Ampere and later
        _, _, pending, failed = pynvml.nvmlDeviceGetRemappedRows(handle)
        if failed:
            return "its bad memory could not be remapped, so have the card replaced"
        if pending:
            return f"bad memory waits to be remapped, so {_RESET}"
    with contextlib.suppress(pynvml.NVMLError):
        if pynvml.nvmlDeviceGetRetiredPagesPendingStatus(handle):
            return f"bad memory waits to be retired, so {_RESET}"
    return None


def _compute_mode_problem(handle: Any, uuid: str) -> str:
    """The mode is left as the administrator set it: an exclusive one shuts out containers without MPS."""
    mode = _optional(pynvml.nvmlDeviceGetComputeMode, handle)
    if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED:
        return f"its compute mode admits no process; run nvidia-smi -i {uuid} -c 0"
    return card_health.exclusive(uuid) if mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS else ""


def _numa_node(handle: Any) -> int | None:
    try:
        (mask,) = pynvml.nvmlDeviceGetMemoryAffinity(handle, 1, pynvml.NVML_AFFINITY_SCOPE_NODE)
    except pynvml.NVMLError:
        return None
    return int(mask & -mask).bit_length() - 1 if mask else None


def _explain(error: pynvml.NVMLError) -> str:
    return f"{error}: {_FIXES.get(error.value, 'check it with nvidia-smi')}"
