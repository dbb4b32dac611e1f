"""Chooses the node's mode, and applies it to the inventory, to allocations and to container starts."""

import logging
import threading
import time
from collections.abc import Callable, Sequence

import msgspec

from agent.handover import modes, node_facts
from agent.model import allocations, cards
from gpuslice.api import records

log = logging.getLogger(__name__)

_REFRESH_SECONDS = 1.0


class Handover:
    """Without `forced`, the mode follows the node. `restart` is called when only a new agent can go on."""

    def __init__(
        self, node: node_facts.Node, forced: str = "", restart: Callable[[], None] = lambda: None
    ) -> None:
        self.mode = forced or records.ENVVAR
        self.detected = ""  # the mode that `auto` would choose, if another is forced
        self._node = node
        self._forced = forced
        self._restart = restart
        self._lock = threading.RLock()
        self._cards: Sequence[records.Card] = ()
        self._unusable: tuple[records.LeftOut, ...] = ()
        self._refreshed_at: float | None = None

    def withhold(self, reading: cards.Reading) -> cards.Reading:
        """Leaves out the cards that no container could be given."""
        with self._lock:
            due = self._refreshed_at is None or time.monotonic() - self._refreshed_at > _REFRESH_SECONDS
            if due or reading.cards != self._cards:
                self._cards = reading.cards
                self._refresh()
            named = {card.uuid for card in reading.left_out}
            unusable = [card for card in self._unusable if card.uuid not in named]
        return reading._replace(left_out=(*reading.left_out, *unusable)) if unusable else reading

    def equip(self, grant: allocations.Grant) -> allocations.Grant:
        """An allocation without shares gets the driver's libraries and no card."""
        if grant.for_another:
            return grant
        with self._lock:
            self._refresh()
            return self._with_edits(grant, self.mode)

    def before_start(self, grant: allocations.Grant) -> None:
        """The kubelet repeats the answer that it saved, and after a reboot that may name another card."""
        with self._lock:
            self._refresh()
            if grant.handover not in modes.MODES:
                return
            before, now = grant.edits.card_nodes, self._with_edits(grant, grant.handover).edits.card_nodes
        if before - now:
            raise allocations.Refusal(
                f"container {grant.container!r} was given {', '.join(sorted(before))}, and its cards are now "
                f"{', '.join(sorted(now)) or 'without device nodes'}; delete the pod and create it again"
            )

    def _with_edits(self, grant: allocations.Grant, mode: str) -> allocations.Grant:
        here = {card.uuid: card for card in self._cards}
        try:
            edits = modes.MODES[mode](self._node, [here[share.uuid] for share in grant.shares])
        except KeyError as missing:
            raise allocations.Refusal(f"card {missing} is no longer on this node; delete the pod") from None
        except modes.ModeError as error:
            raise allocations.Refusal(self._explained(mode, str(error))) from error
        return msgspec.structs.replace(grant, handover=mode, edits=edits)

    def _refresh(self) -> None:
        self._node.refresh(self._cards)
        detected = modes.detect(self._node, self._cards)
        mode = self._forced or detected
        if mode != self.mode or self._refreshed_at is None:
            log.info("cards are handed over in mode %s", mode)
        self.mode, self.detected = mode, "" if mode == detected else detected
        self._unusable = tuple(
            records.LeftOut(card.uuid, card.model, self._explained(mode, problem))
            for card in self._cards
            if card.healthy and (problem := modes.problem(mode, self._node, [card]))
        )
        self._refreshed_at = time.monotonic()
        if self._node.facts.lost:
            log.warning("ending, to be started again: %s", self._node.facts.lost)
            self._restart()

    def _explained(self, mode: str, problem: str) -> str:
        if mode == self._forced and self.detected:
            fix = f"set the chart value agent.handover to auto, which gives {self.detected} on this node"
        elif mode == records.CDI:
            fix = "run `nvidia-ctk cdi generate` on the node, or remove the spec and restart the agent"
        else:
            fix = "check that the node's NVIDIA driver and container toolkit are installed and running"
        return f"hand-over mode {mode} does not work here: {problem}; {fix}"


class DriverOnly:
    """Answers for attachable containers. All get the same, so it need not know which one is admitted."""

    def __init__(self, handover: Handover) -> None:
        self._handover = handover

    def allocate(self, device_ids: Sequence[str]) -> allocations.Grant:
        return self._handover.equip(allocations.NOTHING)

    def pre_start(self, device_ids: Sequence[str]) -> None:
        self._handover.before_start(allocations.NOTHING)
