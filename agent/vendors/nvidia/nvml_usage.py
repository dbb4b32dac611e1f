"""Asks the NVIDIA driver which processes use each card, and how much."""

import collections
import logging
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

import pynvml

from agent.model import cards
from gpuslice.text import units

log = logging.getLogger(__name__)

_ABSENT = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
_VERSIONS = ("v3", "v2")  # a driver has the older one alone, or both


class Meter:
    """For one caller at a time, after NVML is initialised. `patience` is in seconds, for all cards."""

    def __init__(self, patience: float = 1.0) -> None:
        self._patience = patience
        self._cards: dict[str, _Card] = {}

    def processes(self, uuids: Sequence[str]) -> Mapping[str, Sequence[cards.Process]]:
        """A card that hangs is waited for once, and is not asked again until that call has returned."""
        for uuid in set(uuids) - self._cards.keys():
            self._cards[uuid] = _Card(uuid)
        asked = [uuid for uuid in dict.fromkeys(uuids) if self._cards[uuid].ask()]
        deadline = time.monotonic() + self._patience
        answers = {uuid: self._cards[uuid].answer(deadline) for uuid in asked}
        return {uuid: found for uuid, found in answers.items() if found is not None}


class _Card:
    """Has a thread of its own, since a call to the driver may never return."""

    def __init__(self, uuid: str) -> None:
        self._uuid = uuid
        self._handle: Any = None
        self._sampled_at = 0  # in microseconds
        self._found: list[cards.Process] | None = None
        self._problem = ""
        self._logged = ""
        self._wanted = threading.Event()
        self._idle = threading.Event()
        self._idle.set()
        threading.Thread(target=self._serve, name="nvml-usage", daemon=True).start()

    def ask(self) -> bool:
        if not self._idle.is_set():
            return False
        self._idle.clear()
        self._wanted.set()
        return True

    def answer(self, deadline: float) -> list[cards.Process] | None:
        done = self._idle.wait(max(deadline - time.monotonic(), 0))
        problem = self._problem if done else "a call to the driver hangs"
        if problem and problem != self._logged:
            log.warning("cannot meter card %s: %s; check it with nvidia-smi", self._uuid, problem)
        self._logged = problem
        return None if problem else self._found

    def _serve(self) -> None:
        while self._wanted.wait():
            self._wanted.clear()
            try:
                self._found = self._read()
                self._problem = "the driver reports no memory for a process" if self._found is None else ""
            except pynvml.NVMLError as error:
                self._handle, self._problem = None, str(error)  # a reset may have ended the handle
            self._idle.set()

    def _read(self) -> list[cards.Process] | None:
        if self._handle is None:
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(self._uuid)
        used: dict[int, int] = {}
        for kind in ("Compute", "Graphics", "MPSCompute"):
            for each in _listed(self._handle, kind):
                if each.usedGpuMemory is None:
                    return None
                # A process that is in two lists has its whole use in each.
                used[each.pid] = max(used.get(each.pid, 0), each.usedGpuMemory)
        core = self._core() if used else {}
        return [cards.Process(pid, size // units.MIB, core.get(pid, 0)) for pid, size in used.items()]

    def _core(self) -> dict[int, int]:
        """Empty if the card was idle, which is NOT_FOUND, or cannot say: its memory figures still count."""
        since = min(self._sampled_at, time.time_ns() // 1000)  # the clock may have been set back
        try:
            samples = pynvml.nvmlDeviceGetProcessUtilization(self._handle, since)
        except pynvml.NVMLError:
            return {}
        percents = collections.defaultdict(list)
        for sample in samples:
            if sample.timeStamp > since and sample.smUtil <= 100:
                percents[sample.pid].append(sample.smUtil)
        self._sampled_at = max([since, *(sample.timeStamp for sample in samples)])
        return {pid: round(sum(each) / len(each)) for pid, each in percents.items()}


def _listed(handle: Any, kind: str) -> list[Any]:
    """A card may lack the other lists, but without the compute list it would only seem empty."""
    for version in _VERSIONS:
        try:
            return list(getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses_{version}")(handle))
        except pynvml.NVMLError as error:
            if error.value not in _ABSENT or (kind, version) == ("Compute", _VERSIONS[-1]):
                raise
    return []
