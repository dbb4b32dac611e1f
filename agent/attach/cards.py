"""The devices that stand for each card."""

import os
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from agent.attach import devices
from agent.model import cards

NVIDIA_MAJOR = 195
_CONTROL = devices.Device("nvidiactl", NVIDIA_MAJOR, 255)
_UNIFIED_MEMORY = "nvidia-uvm"
_FUSE = (10, 229)  # containers are denied it by default, and it does nothing for one that may not mount


class Devices(Protocol):
    def of(self, uuid: str) -> devices.Device:
        """Raises `DeviceError`."""

    def shared(self) -> Sequence[devices.Device]:
        """What any use of a card needs. These give no card by themselves, and are never taken back."""

    def recall(self, paths: Mapping[str, str]) -> None:
        """Where an earlier agent put these cards, so that one that has failed since can be taken back."""


class Real:
    def __init__(
        self, minor_of: Callable[[str], int], drivers: pathlib.Path = pathlib.Path("/proc/devices")
    ) -> None:
        self._minor_of = minor_of
        self._drivers = drivers
        self._minors: dict[str, int] = {}  # kept, so that a card that has failed can still be taken back

    def of(self, uuid: str) -> devices.Device:
        if uuid not in self._minors:
            try:
                self._minors[uuid] = self._minor_of(uuid)
            except cards.CardsError as error:
                raise devices.DeviceError(f"the driver names no device for card {uuid}: {error}") from error
        return devices.Device(f"nvidia{self._minors[uuid]}", NVIDIA_MAJOR, self._minors[uuid])

    def recall(self, paths: Mapping[str, str]) -> None:
        self._minors = _numbers(paths) | self._minors

    def shared(self) -> list[devices.Device]:
        characters = self._drivers.read_text().partition("Block devices")[0]
        for number, _, name in (line.strip().partition(" ") for line in characters.splitlines()):
            if name == _UNIFIED_MEMORY:
                tools = devices.Device(f"{name}-tools", int(number), 1)
                return [_CONTROL, devices.Device(name, int(number), 0), tools]
        raise devices.DeviceError(f"CUDA needs the kernel module {_UNIFIED_MEMORY}; load it on the node")


class Simulated:
    """Card N is the node's /dev/nvidiaN, by its `minor` or its place. If that is missing, it is FUSE."""

    def __init__(self, source: cards.Source, dev: pathlib.Path = pathlib.Path("/dev")) -> None:
        self._dev = dev
        self._source = source
        self._positions: dict[str, int] = {}

    def of(self, uuid: str) -> devices.Device:
        if uuid not in self._positions:
            listed = enumerate(self._source.read().cards)
            self._positions |= {card.uuid: n if card.minor is None else card.minor for n, card in listed}
        if uuid not in self._positions:
            raise devices.DeviceError(f"card {uuid} is not in the cards file")
        name = f"nvidia{self._positions[uuid]}"
        return self._on_node(name) or devices.Device(name, *_FUSE)

    def recall(self, paths: Mapping[str, str]) -> None:
        self._positions = _numbers(paths) | self._positions

    def shared(self) -> list[devices.Device]:
        return []

    def _on_node(self, name: str) -> devices.Device | None:
        """A real card never stands in for a simulated one."""
        path = self._dev / name
        number = path.stat().st_rdev if path.is_char_device() else None
        if number is None or os.major(number) == NVIDIA_MAJOR:
            return None
        return devices.Device(name, os.major(number), os.minor(number))


def _numbers(paths: Mapping[str, str]) -> dict[str, int]:
    return {
        uuid: int(text)
        for uuid, path in paths.items()
        if (text := path.removeprefix("/dev/nvidia")).isdecimal()
    }
