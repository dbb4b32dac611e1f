"""Finds the devices of NVIDIA's cards, for attaching them to running containers."""

import pathlib
from collections.abc import Callable, Mapping

from agent.model import cards, devices

NVIDIA_MAJOR = 195
_CONTROL = devices.Device("nvidiactl", NVIDIA_MAJOR, 255)
_UNIFIED_MEMORY = "nvidia-uvm"


class NvidiaDevices:
    def __init__(
        self, minor_of: Callable[[str], int], drivers: pathlib.Path = pathlib.Path("/proc/devices")
    ) -> None:
        self._minor_of = minor_of
        self._drivers = drivers
        self._minors: dict[str, int] = {}  # kept, so that a card that has failed can still be detached

    def of(self, uuid: str) -> devices.Device:
        if uuid not in self._minors:
            try:
                self._minors[uuid] = self._minor_of(uuid)
            except cards.CardsError as error:
                raise devices.DeviceError(f"the driver names no device for card {uuid}: {error}") from error
        return devices.Device(f"nvidia{self._minors[uuid]}", NVIDIA_MAJOR, self._minors[uuid])

    def recall(self, paths: Mapping[str, str]) -> None:
        self._minors = minors_in(paths) | self._minors

    def shared(self) -> list[devices.Device]:
        characters = self._drivers.read_text().partition("Block devices")[0]
        for number, _, name in (line.strip().partition(" ") for line in characters.splitlines()):
            if name == _UNIFIED_MEMORY:
                tools = devices.Device(f"{name}-tools", int(number), 1)
                return [_CONTROL, devices.Device(name, int(number), 0), tools]
        raise devices.DeviceError(f"CUDA needs the kernel module {_UNIFIED_MEMORY}; load it on the node")


def minors_in(paths: Mapping[str, str]) -> dict[str, int]:
    return {
        uuid: int(text)
        for uuid, path in paths.items()
        if (text := path.removeprefix("/dev/nvidia")).isdecimal()
    }
