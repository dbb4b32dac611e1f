"""Sets one limit and reads it back, without waiting long for a driver that hangs."""

import pathlib
import threading
from collections.abc import Callable
from typing import NamedTuple, Protocol

from gpuslice.text import units

_HANGS = "a call to the driver hangs; check the card with nvidia-smi and dmesg"


class LimitError(Exception):
    """The text includes the fix."""


class Limit(NamedTuple):
    """In bytes."""

    soft: int
    hard: int


NO_LIMIT = Limit(0, 2**64 - 1)


class Library(Protocol):
    """Any call may hang, or raise a LimitError."""

    def write(self, uuid: str, group: pathlib.Path, limit: Limit) -> None: ...

    def read(self, uuid: str, group: pathlib.Path) -> Limit:
        """A group without a limit of its own may show that of a group above it."""


class Calls:
    """For one thread at a time. Every method may raise a LimitError."""

    def __init__(self, library: Library, patience: float) -> None:
        self._library = library
        self._patience = patience
        self._last: dict[str, threading.Thread] = {}

    def hold(
        self,
        uuid: str,
        group: pathlib.Path,
        mib: int,
        *,
        whole: bool,
        again: bool = False,
        guess: bool = False,
    ) -> None:
        """`again` spares the write if the limit still stands. A `guess` leaves a lower limit alone."""
        wanted = Limit(0, mib * units.MIB)

        def right(found: Limit) -> bool:
            # The driver may report a limit that is the card's size as no limit.
            return found == wanted or (whole and found == NO_LIMIT)

        def work() -> None:
            if guess and self._library.read(uuid, group).hard <= wanted.hard:
                return
            if again and right(self._library.read(uuid, group)):
                return
            self._library.write(uuid, group, wanted)
            if not right(found := self._library.read(uuid, group)):
                raise LimitError(
                    f"the driver accepted {mib} MiB, but reports {_describe(found)}; "
                    "check whether something else sets limits, with nvidia-smi memory-limits --get"
                )

        self._run(uuid, work)

    def clear(self, uuid: str, group: pathlib.Path) -> None:
        def work() -> None:
            if self._library.read(uuid, group) != NO_LIMIT:
                self._library.write(uuid, group, NO_LIMIT)

        self._run(uuid, work)

    def hangs(self, uuid: str) -> bool:
        return uuid in self._last and self._last[uuid].is_alive()

    def _run(self, uuid: str, work: Callable[[], None]) -> None:
        """A card that hangs is not asked again, or threads would pile up."""
        if self.hangs(uuid):
            raise LimitError(_HANGS)
        outcome: list[Exception | None] = []

        def run() -> None:
            try:
                work()
                outcome.append(None)
            except Exception as error:
                outcome.append(error)

        thread = self._last[uuid] = threading.Thread(target=run, name="nvml-limit", daemon=True)
        thread.start()
        thread.join(self._patience)
        if not outcome:
            raise LimitError(_HANGS)
        if outcome[0]:
            raise outcome[0]


def _describe(limit: Limit) -> str:
    if limit == NO_LIMIT:
        return "no limit"
    return f"a hard limit of {limit.hard} bytes and a soft limit of {limit.soft}"
