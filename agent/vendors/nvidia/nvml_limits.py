"""Reads and writes a cgroup's GPU memory limit through NVML. NVML must be initialised already."""

import os
import pathlib

import pynvml

from agent.vendors.nvidia import limit_calls

_UPGRADE = "the driver has no memory limits for cgroups; upgrade it to r615 or later"
_FIXES = {
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND: _UPGRADE,
    pynvml.NVML_ERROR_NOT_SUPPORTED: (
        "the driver offers no memory limits for cgroups on this card; "
        "it needs r615 or later, no MIG, and RmMemacctMode other than 0"
    ),
    pynvml.NVML_ERROR_NO_PERMISSION: "run the agent as root with the capability SYS_ADMIN",
    pynvml.NVML_ERROR_NOT_FOUND: (
        "the card is gone, or the cgroup lacks the dmem controller; "
        "for the latter, load the driver with NVreg_RegistryDwords=RmMemacctMode=1"
    ),
}
_OTHERWISE = "the container may already use more than its share; check it with nvidia-smi and dmesg"


class Library:
    def write(self, uuid: str, group: pathlib.Path, limit: limit_calls.Limit) -> None:
        _require_bindings()
        request = pynvml.c_nvmlSetMemoryLimits_v1_t(
            nameSpace=os.fsencode(group), softLimit=limit.soft, hardLimit=limit.hard
        )
        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            _require_own_memory(handle)
            pynvml.nvmlDeviceSetMemoryLimits_v1(handle, request)
        except pynvml.NVMLError as error:
            raise _explain(error, _OTHERWISE) from error

    def read(self, uuid: str, group: pathlib.Path) -> limit_calls.Limit:
        _require_bindings()
        reply = pynvml.c_nvmlGetMemoryLimits_v1_t(nameSpace=os.fsencode(group))
        try:
            pynvml.nvmlDeviceGetMemoryLimits_v1(pynvml.nvmlDeviceGetHandleByUUID(uuid), reply)
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_NOT_SUPPORTED:  # also its answer for a group never limited
                return limit_calls.NO_LIMIT
            raise _explain(error, "check the card with nvidia-smi") from error
        return limit_calls.Limit(int(reply.softLimit), int(reply.hardLimit))


def _require_bindings() -> None:
    if not hasattr(pynvml, "nvmlDeviceSetMemoryLimits_v1"):
        raise limit_calls.LimitError("this nvidia-ml-py has no memory limits for cgroups; upgrade it")


def _require_own_memory(handle: object) -> None:
    try:
        pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_NOT_SUPPORTED:
            raise limit_calls.LimitError(
                "it shares the node's memory, and the driver limits only a card's own; the watchdog applies"
            ) from error


def _explain(error: pynvml.NVMLError, otherwise: str) -> limit_calls.LimitError:
    return limit_calls.LimitError(f"{error}: {_FIXES.get(error.value, otherwise)}")
