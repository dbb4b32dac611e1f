"""Lists NVIDIA's cards and follows their health, so that a card that fails or hangs affects no other."""

import dataclasses
import logging
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import msgspec

from agent.model import cards
from agent.vendors.nvidia import hang_guard
from gpuslice.api import records

log = logging.getLogger(__name__)

_APPLICATION_XIDS = frozenset({13, 31, 43, 45, 68, 109})
_CHECK = "check it with nvidia-smi and dmesg"


class Timing(NamedTuple):
    """In seconds."""

    first_answer: float = 15.0  # without persistence mode, the driver has to start each card
    answer: float = 4.0
    settle: float = 30.0  # without a fault, before a card returns
    quiet: float = 300.0  # the same after an Xid, where the driver cannot say whether it has recovered


class Answer(NamedTuple):
    card: records.Card  # its `problem` says why its compute mode keeps containers from sharing it
    recovery: str | None = None  # what the card needs: "" for nothing, None where the driver cannot say
    # If MIG is on, these stand for the card.
    instances: Sequence[records.Card | records.LeftOut] | None = None


def exclusive(uuid: str) -> str:
    """The reason for leaving out a card that only an MPS server can share."""
    return (
        "its compute mode admits only one process; to share it, "
        f"run nvidia-smi -i {uuid} -c 0, or put it under MPS with a CardPolicy"
    )


class Library(Protocol):
    """Any call may hang, or raise a CardsError."""

    def count(self) -> int: ...

    def uuid(self, index: int) -> str: ...

    def xids(self, uuid: str) -> list[int]:
        """Those since the last call."""

    def describe(self, uuid: str) -> Answer | records.LeftOut: ...

    def linked(self, one: str, other: str) -> bool: ...


@dataclasses.dataclass
class _CardState:
    card: records.Card
    problem: str = ""
    failed_at: float = 0.0
    xid: bool = False
    instances: Sequence[records.Card | records.LeftOut] | None = None


class Monitor:
    poll_seconds = 5.0

    def __init__(
        self, library: Library, timing: Timing | None = None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._library = library
        self._timing = timing or Timing()
        self._clock = clock
        self._count: int | None = None
        self._guard, self._index_guard = hang_guard.Guard("nvml"), hang_guard.Guard("nvml")
        self._known: dict[str, _CardState] = {}
        self._positions: dict[str, int] = {}
        self._xids: dict[str, int] = {}
        self._groups: dict[str, int] = {}
        self._grouped: list[str] = []

    def read(self) -> cards.Reading:
        """A card that was once offered stays listed, as unhealthy, when it no longer answers."""
        timeout = self._timing.first_answer if self._count is None else self._timing.answer
        count_error = self._recount(timeout)
        indexes = range(0 if count_error else min(self._count or 0, records.MAX_CARDS))
        names = self._index_guard.call_all(self._library.uuid, indexes, timeout)
        positions = {name: index for index, name in names.items() if isinstance(name, str)}
        answers = self._guard.call_all(self._describe, positions, timeout)

        last_at = {index: uuid for uuid, index in self._positions.items() if uuid in self._known}
        self._positions |= positions
        errors = dict.fromkeys(self._known, count_error or f"the driver no longer lists it; {_CHECK}")
        answered, left_out = [], []
        for index, name in names.items():
            uuid, answer = (name, answers[name]) if isinstance(name, str) else (last_at.get(index, ""), name)
            if isinstance(answer, Answer):
                self._update_health(answer)
                answered.append(uuid)
            elif isinstance(answer, records.LeftOut):
                self._known.pop(uuid, None)
                left_out.append(answer)
            elif uuid in errors:
                errors[uuid] = str(answer)
            else:
                left_out.append(records.LeftOut(uuid, "", f"card {index} does not answer: {answer}"))
        for uuid in self._known.keys() - answered:
            self._fail(self._known[uuid], f"it does not answer: {errors[uuid]}")
        self._find_links(answered, timeout)

        listed = [self._known[uuid] for uuid in sorted(self._known, key=self._positions.__getitem__)]
        # These stay among the cards too, since pods may still use them.
        unshareable = (known.card for known in listed if known.card.problem)
        left_out += [records.LeftOut(card.uuid, card.model, card.problem) for card in unshareable]
        left_out += [
            part for known in listed for part in known.instances or () if isinstance(part, records.LeftOut)
        ]
        found = tuple(card for known in listed for card in self._cards(known))[: records.MAX_CARDS]
        positions = self._positions | {
            card.uuid: self._positions[card.mig.parent] for card in found if card.mig
        }
        return cards.Reading(found, tuple(left_out), positions)

    def _recount(self, timeout: float) -> str:
        """Returns what went wrong."""
        count = self._guard.call(self._library.count, "count", timeout)
        if isinstance(count, Exception):
            if self._count is None:
                raise cards.CardsError(f"cannot count the cards: {count}")
            return str(count)
        if count != self._count:  # the indexes have shifted, so one that hung may be another card's now
            self._count, self._index_guard = count, hang_guard.Guard("nvml")
        return ""

    def _describe(self, uuid: str) -> Answer | records.LeftOut:
        for xid in self._library.xids(uuid):
            if xid not in _APPLICATION_XIDS:
                self._xids.setdefault(uuid, xid)  # kept, even if the card answers nothing more
        return self._library.describe(uuid)

    def _update_health(self, answer: Answer) -> None:
        uuid = answer.card.uuid
        known = self._known.setdefault(uuid, _CardState(answer.card))
        known.card, known.instances = answer.card, answer.instances
        if (xid := self._xids.pop(uuid, None)) is not None:
            known.xid = True
            self._fail(known, f"it reported Xid {xid}; {answer.recovery or _CHECK}")
        elif answer.recovery:
            named = known.xid and known.problem.endswith(answer.recovery)
            self._fail(known, known.problem if named else f"the driver says it has failed; {answer.recovery}")
        elif known.problem:
            wait = self._timing.quiet if known.xid and answer.recovery is None else self._timing.settle
            if self._clock() - known.failed_at >= wait:
                known.problem, known.xid = "", False
                log.info("card %s has recovered", uuid)

    def _fail(self, known: _CardState, problem: str) -> None:
        if problem != known.problem:
            log.warning("card %s is unhealthy: %s", known.card.uuid, problem)
        known.problem, known.failed_at = problem, self._clock()

    def _find_links(self, uuids: list[str], timeout: float) -> None:
        """Asks only when a card is new, since the pairs are many and never change."""

        def work() -> None:
            self._groups, self._grouped = _groups(uuids, self._library.linked), uuids

        if not set(uuids) <= set(self._grouped):
            self._guard.call(work, "links", timeout)

    def _cards(self, known: _CardState) -> list[records.Card]:
        """A MIG instance is as healthy as its card, and has no links."""
        own = [known.card] if known.instances is None else known.instances
        group = self._groups.get(known.card.uuid) if known.instances is None else None
        return [
            msgspec.structs.replace(card, healthy=not known.problem, problem=known.problem, nvlink=group)
            for card in own
            if isinstance(card, records.Card)
        ]


def _groups(uuids: Sequence[str], linked: Callable[[str, str], bool]) -> dict[str, int]:
    """Cards that NVLink joins get the position of the first of them."""
    groups: dict[str, int] = {}
    for later, uuid in enumerate(uuids):
        earlier = next((index for index in range(later) if linked(uuids[index], uuid)), None)
        if earlier is not None:
            groups[uuid] = groups.setdefault(uuids[earlier], earlier)
    return groups
