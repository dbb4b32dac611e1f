"""Asks the NVIDIA driver which processes use each card, and how much."""

import collections
import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

import pynvml

from agent.model import cards
from agent.vendors.nvidia import hang_guard
from gpuslice.api import records
from gpuslice.server import logs
from gpuslice.text import units

_ABSENT = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
_VERSIONS = ("v3", "v2")  # a driver has the older one alone, or both


class Meter:
    """For one caller at a time, after NVML is initialised. `patience` is the timeout for all cards."""

    def __init__(self, patience: float = 1.0) -> None:
        self._timeout = patience
        self._guard = hang_guard.Guard("nvml-usage")
        self._problems = logs.Problems(logging.getLogger(__name__))
        self._handles: dict[str, Any] = {}
        self._sampled_at: dict[str, int] = {}  # in microseconds

    def processes(self, uuids: Sequence[str]) -> Mapping[str, Sequence[cards.Process]]:
        found = {}
        for uuid, outcome in self._guard.call_all(self._read, uuids, self._timeout).items():
            if isinstance(outcome, Exception):
                fix = "" if isinstance(outcome, hang_guard.HangError) else "; check it with nvidia-smi"
                self._problems.report(f"cannot measure the usage of card {uuid}: {outcome}{fix}", uuid)
            else:
                self._problems.report(None, uuid)
                found[uuid] = outcome
        return found

    def _read(self, uuid: str) -> list[cards.Process]:
        # The handle is kept only if it works, since a reset of the card may end it.
        handle = self._handles.pop(uuid, None) or pynvml.nvmlDeviceGetHandleByUUID(uuid)
        used: dict[int, int] = {}
        through_mps = set()  # the driver may count their kernels as the MPS server's
        for kind in ("Compute", "Graphics", "MPSCompute"):
            for process in _listed(handle, kind):
                if process.usedGpuMemory is None:
                    raise cards.CardsError("the driver reports no memory for a process")
                # A process that is in two lists has its whole use in each.
                used[process.pid] = max(used.get(process.pid, 0), process.usedGpuMemory)
                if kind == "MPSCompute":
                    through_mps.add(process.pid)
        if not uuid.startswith(f"{records.MIG}-"):  # an instance's handle may come to mean another
            self._handles[uuid] = handle
        core = self._core(uuid, handle) if used else {}
        core = dict.fromkeys(used if core is None else through_mps) | (core or {})
        return [
            cards.Unsampled(pid, size // units.MIB)
            if (percent := core.get(pid, 0)) is None
            else cards.Process(pid, size // units.MIB, percent)
            for pid, size in used.items()
        ]

    def _core(self, uuid: str, handle: Any) -> dict[int, int | None] | None:
        """None if the card cannot say, as under MIG. Its memory figures still count."""
        since = min(self._sampled_at.get(uuid, 0), time.time_ns() // 1000)  # the clock may have been set back
        try:
            samples = pynvml.nvmlDeviceGetProcessUtilization(handle, since)
        except pynvml.NVMLError as error:
            return {} if error.value == pynvml.NVML_ERROR_NOT_FOUND else None  # the first is an idle card
        by_pid, garbled = collections.defaultdict(list), {its.pid for its in samples if its.smUtil > 100}
        for sample in samples:
            if sample.timeStamp > since and sample.smUtil <= 100:
                # A transcoder keeps only the video engines busy, and is not idle.
                video = [percent for percent in (sample.encUtil, sample.decUtil) if percent <= 100]
                by_pid[sample.pid].append(max([sample.smUtil, *video]))
        self._sampled_at[uuid] = max([since, *(sample.timeStamp for sample in samples)])
        means = {pid: round(sum(percents) / len(percents)) for pid, percents in by_pid.items()}
        return {**dict.fromkeys(garbled), **means}


def _listed(handle: Any, kind: str) -> list[Any]:
    """A card may lack the other lists, but without the compute list it would only seem empty."""
    for version in _VERSIONS:
        try:
            return list(getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses_{version}")(handle))
        except pynvml.NVMLError as error:
            if error.value not in _ABSENT or (kind, version) == ("Compute", _VERSIONS[-1]):
                raise
    return []
