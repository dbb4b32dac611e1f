"""Finds a harmless device to stand for each simulated card, so that attaching can be tried without a GPU."""

import os
import pathlib
from collections.abc import Mapping

from agent.model import cards, devices
from agent.vendors.nvidia import card_devices

_FUSE = (10, 229)  # containers are denied it by default, and it does nothing for one that may not mount


class SimulatedDevices:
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
        self._positions = card_devices.minors_in(paths) | self._positions

    def shared(self) -> list[devices.Device]:
        return []

    def _on_node(self, name: str) -> devices.Device | None:
        """A real card never stands in for a simulated one."""
        path = self._dev / name
        number = path.stat().st_rdev if path.is_char_device() else None
        if number is None or os.major(number) == card_devices.NVIDIA_MAJOR:
            return None
        return devices.Device(name, os.major(number), os.minor(number))
