"""The character devices through which a container reaches a card."""

from typing import NamedTuple


class DeviceError(Exception):
    """A container cannot be given a device, or be rid of it. The text says why, and any fix."""


class Device(NamedTuple):
    name: str  # in /dev
    major: int
    minor: int
