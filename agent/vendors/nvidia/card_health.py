"""Follows the health of real cards. Each is asked on a thread of its own, since a call may never return."""

import dataclasses
import functools
import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import msgspec

from agent.model import cards
from gpuslice.api import records

log = logging.getLogger(__name__)

_APPLICATION_XIDS = frozenset({13, 31, 43, 45, 68, 109})
_CHECK = "check it with nvidia-smi and dmesg"
_HANGS = f"a call to the driver hangs; {_CHECK}"


class Timing(NamedTuple):
    """In seconds."""

    first_answer: float = 15.0  # without persistence mode, the driver has to start each card
    answer: float = 4.0
    settle: float = 30.0  # without a fault, before a card returns
    quiet: float = 300.0  # the same after an Xid, where the driver cannot say whether it has recovered


class Answer(NamedTuple):
    card: records.Card  # its `problem` says why its compute mode keeps containers from sharing it
    recovery: str | None = None  # what the card needs: "" for nothing, None where the driver cannot say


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


class _Call:
    def __init__(self, work: Callable[["_Call"], None]) -> None:
        self.uuid = ""
        self.answer: Answer | records.LeftOut | None = None
        self.error = ""
        self.done = threading.Event()
        threading.Thread(target=self._run, args=(work,), name="nvml", daemon=True).start()

    def _run(self, work: Callable[["_Call"], None]) -> None:
        try:
            work(self)
        except cards.CardsError as error:
            self.error = str(error)
        finally:
            self.done.set()

    @property
    def fault(self) -> str:
        return self.error if self.done.is_set() else _HANGS


@dataclasses.dataclass
class _Known:
    card: records.Card
    problem: str = ""
    failed_at: float = 0.0
    xid: bool = False


class Monitor:
    poll_seconds = 5.0

    def __init__(
        self, library: Library, timing: Timing | None = None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._library = library
        self._timing = timing or Timing()
        self._clock = clock
        self._count: int | None = None
        self._counting: _Call | None = None
        self._linking: _Call | None = None
        self._hung: dict[int | str, _Call] = {}  # by UUID or, if it did not get that far, by index
        self._known: dict[str, _Known] = {}
        self._positions: dict[str, int] = {}
        self._xids: dict[str, int] = {}
        self._groups: dict[str, int] = {}
        self._grouped: list[str] = []

    def read(self) -> cards.Reading:
        """A card that was once offered stays listed, as unhealthy, when it no longer answers."""
        first = self._count is None
        seconds = self._timing.first_answer if first else self._timing.answer
        if not self._counting or self._counting.done.is_set():
            self._counting = _Call(self._recount)
            self._counting.done.wait(seconds)
        fault = self._counting.fault
        if fault and first:
            raise cards.CardsError(f"cannot count the cards: {fault}")
        calls = {} if fault else self._ask(seconds)

        last_at = {index: uuid for uuid, index in self._positions.items() if uuid in self._known}
        # In this order, so that a late answer has a position too.
        answers = {call.uuid: call.answer for call in calls.values() if call.answer}
        self._positions |= {call.uuid: index for index, call in calls.items() if call.uuid}
        faults, left_out = {}, []
        for index, call in calls.items():
            if call.uuid in answers:
                continue
            uuid = call.uuid or last_at.get(index, "")
            if uuid in self._known:
                faults[uuid] = call.fault
            else:
                left_out.append(records.LeftOut(uuid, "", f"card {index} does not answer: {call.fault}"))
        for uuid, answer in answers.items():
            if isinstance(answer, records.LeftOut):
                self._known.pop(uuid, None)
                left_out.append(answer)
            else:
                self._judge(answer)
        for uuid in self._known.keys() - answers.keys():
            why = faults.get(uuid) or fault or f"the driver no longer lists it; {_CHECK}"
            self._fail(self._known[uuid], f"it does not answer: {why}")

        order = sorted(self._known, key=self._positions.__getitem__)
        self._link([uuid for uuid in order if uuid in answers], seconds)
        found = tuple(self._card(self._known[uuid]) for uuid in order)
        # These stay among the cards too, since pods may still hold them.
        answered = (self._known[uuid].card for uuid in order)
        left_out += [
            records.LeftOut(card.uuid, card.model, card.problem) for card in answered if card.problem
        ]
        return cards.Reading(found, tuple(left_out), dict(self._positions))

    def _recount(self, _: _Call) -> None:
        count = self._library.count()
        if count != self._count:  # the indexes have shifted, so one that hung may be another card's now
            self._hung = {key: call for key, call in self._hung.items() if isinstance(key, str)}
        self._count = count

    def _ask(self, seconds: float) -> dict[int, _Call]:
        """A call that hangs is not repeated, or threads would pile up."""
        hung = {key: call for key, call in self._hung.items() if not call.done.is_set()}
        indexes = range(min(self._count or 0, records.MAX_CARDS))
        fresh = {n: _Call(functools.partial(self._probe, n, hung)) for n in indexes if n not in hung}
        deadline = time.monotonic() + seconds
        for call in fresh.values():
            call.done.wait(max(deadline - time.monotonic(), 0))
        late = {call.uuid or index: call for index, call in fresh.items() if not call.done.is_set()}
        self._hung = late | hung
        return {n: fresh.get(n) or hung[n] for n in indexes}

    def _probe(self, index: int, hung: Mapping[int | str, _Call], call: _Call) -> None:
        call.uuid = self._library.uuid(index)
        if call.uuid in hung:
            raise cards.CardsError(_HANGS)
        for xid in self._library.xids(call.uuid):
            if xid not in _APPLICATION_XIDS:
                self._xids.setdefault(call.uuid, xid)  # kept, even if the card answers nothing more
        call.answer = self._library.describe(call.uuid)

    def _judge(self, answer: Answer) -> None:
        uuid = answer.card.uuid
        known = self._known.setdefault(uuid, _Known(answer.card))
        known.card = answer.card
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

    def _fail(self, known: _Known, problem: str) -> None:
        if problem != known.problem:
            log.warning("card %s is unhealthy: %s", known.card.uuid, problem)
        known.problem, known.failed_at = problem, self._clock()

    def _link(self, uuids: list[str], seconds: float) -> None:
        """Asks only when a card is new, since the pairs are many and never change."""
        if set(uuids) <= set(self._grouped) or (self._linking and not self._linking.done.is_set()):
            return

        def work(_: _Call) -> None:
            self._groups, self._grouped = _groups(uuids, self._library.linked), uuids

        self._linking = _Call(work)
        self._linking.done.wait(seconds)

    def _card(self, known: _Known) -> records.Card:
        group = self._groups.get(known.card.uuid)
        return msgspec.structs.replace(
            known.card, healthy=not known.problem, problem=known.problem, nvlink=group
        )


def _groups(uuids: Sequence[str], linked: Callable[[str, str], bool]) -> dict[str, int]:
    """Cards that NVLink joins get the position of the first of them."""
    groups: dict[str, int] = {}
    for later, uuid in enumerate(uuids):
        earlier = next((each for each in range(later) if linked(uuids[each], uuid)), None)
        if earlier is not None:
            groups[uuid] = groups.setdefault(uuids[earlier], earlier)
    return groups
