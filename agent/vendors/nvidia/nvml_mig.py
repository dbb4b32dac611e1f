"""Lists the MIG instances of a card. Their handles go stale when it is partitioned anew, so none is kept."""

import math
import pathlib
import re
from collections.abc import Iterator
from typing import Any

import pynvml

from gpuslice.api import records
from gpuslice.text import units

MINORS = pathlib.Path("/proc/driver/nvidia-caps/mig-minors")

_PROFILE = re.compile(r"\bMIG (\d+g\.\d+gb\S*)")
_SPLIT = (
    "its compute instance shares its GPU instance's memory with others; make one that fills the GPU instance"
)


def instances(handle: Any, parent: records.Card) -> Iterator[records.Card | records.LeftOut]:
    """Raises `NVMLError`."""
    places = int(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle))
    minors = _cap_minors()
    for index in range(places):
        try:
            instance = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_NOT_FOUND:
                continue
            raise
        uuid, attributes = pynvml.nvmlDeviceGetUUID(instance), pynvml.nvmlDeviceGetAttributes(instance)
        slices, memory = attributes.gpuInstanceSliceCount, pynvml.nvmlDeviceGetMemoryInfo(instance)
        # Only privileged calls name the profile, and nvml.h does not promise that the name has it.
        named = _PROFILE.search(pynvml.nvmlDeviceGetName(instance))
        profile = named[1] if named else f"{slices}g.{math.ceil(attributes.memorySizeMB / 1024)}gb"
        model = f"{parent.model} {records.MIG} {profile}"
        if attributes.computeInstanceSliceCount != slices:
            yield records.LeftOut(uuid, model, _SPLIT)
            continue
        path = f"gpu{parent.minor}/gi{pynvml.nvmlDeviceGetGpuInstanceId(instance)}"
        wanted = (f"{path}/access", f"{path}/ci{pynvml.nvmlDeviceGetComputeInstanceId(instance)}/access")
        caps = tuple(minors[name] for name in wanted) if minors.keys() >= set(wanted) else None
        mig = records.Mig(parent.uuid, slices, places, caps)
        yield records.Card(
            uuid, model, memory.total // units.MIB, True, numa=parent.numa, minor=parent.minor, mig=mig
        )


def _cap_minors() -> dict[str, int]:
    lines = MINORS.read_text().splitlines() if MINORS.exists() else ()
    return {name: int(minor) for name, minor in map(str.split, lines)}
