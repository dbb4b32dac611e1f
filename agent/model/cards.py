"""What a vendor reports of its cards and their usage. Real and simulated cards look the same here."""

import types
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from gpuslice import errors
from gpuslice.api import records


class CardsError(errors.UserError):
    """The cards cannot be read. The text says what to do."""


class Reading(NamedTuple):
    """A card that another plugin serves is in both lists, since pods of ours may still use it."""

    cards: tuple[records.Card, ...]
    left_out: tuple[records.LeftOut, ...] = ()
    positions: Mapping[str, int] = types.MappingProxyType({})  # the driver's index by UUID, if it has one

    @property
    def offered(self) -> tuple[records.Card, ...]:
        excluded = {card.uuid for card in self.left_out}
        return tuple(card for card in self.cards if card.uuid not in excluded)


class Process(NamedTuple):
    """One process's use of one card."""

    pid: int
    memory_mib: int
    core: int = 0  # the percent of the last second in which its kernels ran


class Unsampled(Process):
    """A process of which the driver tells the memory, and not the compute."""


class Meter(Protocol):
    def processes(self, uuids: Sequence[str]) -> Mapping[str, Sequence[Process]]:
        """By card. A card is missing if the driver cannot say, just now, who uses how much of it."""


class Source(Protocol):
    poll_seconds: float

    def read(self) -> Reading:
        """The cards as they are now, or a CardsError."""
