"""Sets or clears one cgroup's memory limit on one card, and checks that the driver took it."""

import pathlib
from collections.abc import Callable
from typing import NamedTuple, Protocol

from agent.vendors.nvidia import hang_guard
from gpuslice.text import units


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
        self._guard = hang_guard.Guard("nvml-limit")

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
        """Sets the limit. `again` skips the write if it is in place, and a `guess` never raises a limit."""
        wanted = Limit(0, mib * units.MIB)

        def is_wanted(found: Limit) -> bool:
            # The driver may report a limit that is the card's size as no limit.
            return found == wanted or (whole and found == NO_LIMIT)

        def work() -> None:
            if guess and self._library.read(uuid, group).hard <= wanted.hard:
                return
            if again and is_wanted(self._library.read(uuid, group)):
                return
            self._library.write(uuid, group, wanted)
            if not is_wanted(found := self._library.read(uuid, group)):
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
        return self._guard.hangs(uuid)

    def _run(self, uuid: str, work: Callable[[], None]) -> None:
        if error := self._guard.call(work, uuid, self._patience):
            raise LimitError(str(error)) if isinstance(error, hang_guard.HangError) else error


def _describe(limit: Limit) -> str:
    if limit == NO_LIMIT:
        return "no limit"
    return f"a hard limit of {limit.hard} bytes and a soft limit of {limit.soft}"
