"""The character devices through which a container reaches a card."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol


class DeviceError(Exception):
    """A device cannot be added to a container, or removed from it. The text says why, and any fix."""


class Device(NamedTuple):
    name: str  # in /dev
    major: int
    minor: int


class Devices(Protocol):
    """Finds the devices that attaching a card adds to a running container."""

    def of(self, uuid: str) -> Device:
        """Raises `DeviceError`."""

    def shared(self) -> Sequence[Device]:
        """What any use of a card needs. These give no card by themselves, and are never removed."""

    def recall(self, paths: Mapping[str, str]) -> None:
        """Takes the paths that an earlier agent recorded, so that a card that has failed can be detached."""
