"""The owner's handle on the node's cards, driver and toolkit."""

import sys

from deploy.local import layout, messages
from deploy.local.components import card_files
from deploy.local.gpu_node import devices, kinds, minors
from deploy.local.sandbox import runner

_PROCESS = "gpu-node"


class Equipment:
    """Without a `name` from `kinds`, the node has only the cards' device nodes."""

    def __init__(self, processes: runner.Runner, name: str = "") -> None:
        self.kind = kinds.named(name) if name else None
        self._processes = processes
        self._minors = minors.Minors() if devices.are_available() else None
        self._name = name
        self._cards: list[str] = []
        if not self._minors:
            problem = "this kernel has no virtual consoles, which stand for the cards' device nodes"
            if self.kind:
                raise messages.Unavailable(f"NODE={name}, but {problem}: leave NODE out")
            messages.say(f"containers will get only variables, because {problem}")
        elif not self.kind:
            self.install()

    def plug(self, cards: card_files.Cards) -> card_files.Cards:
        """Make these the node's cards, and return them with their minors."""
        if not self._minors:
            return cards
        cards = self._minors.give(cards)
        if self.kind:
            if any("minor" not in card for card in cards):
                raise messages.ClusterError(
                    f"NODE takes at most {len(devices.MINORS)} cards, not {len(cards)}: give fewer"
                )
            self._cards = [f"{card.uuid}={card.minor}" for card in minors.parse(cards)]
            self.install()
        return cards

    def install(self) -> None:
        """Make the node's files, or make them again, as its toolkit does after a reboot."""
        command = [sys.executable, "-m", "deploy.local.gpu_node", self._name, *self._cards]
        if not self._processes.succeeds(_PROCESS, command):
            raise self._processes.failure(
                f"cannot make the device nodes and files of {layout.NODE}", _PROCESS
            )
