"""Gives the node its cards, driver and toolkit, by running this package inside the cluster."""

import sys

from deploy.local import layout, messages
from deploy.local.gpu_node import card_files, devices, kinds, minors, plain_runtime
from deploy.local.sandbox import runner

_PROCESS = "gpu-node"


class Provisioner:
    """Without a `name` from `kinds`, the node has only the cards' device nodes."""

    def __init__(self, processes: runner.Runner, name: str = "") -> None:
        self.kind = kinds.named(name) if name else None
        self._processes = processes
        self._minors = minors.Minors() if devices.are_available() else None
        self._name = name
        self._cards: list[str] = []
        self.runtime = plain_runtime.install(processes.state, []) if self._minors and not self.kind else None
        if not self._minors:
            problem = "this kernel has no virtual consoles, which stand for the cards' device nodes"
            if self.kind:
                raise messages.Unavailable(f"NODE={name}, but {problem}: leave NODE out")
            messages.say(f"containers will get only variables, because {problem}")
        elif not self.kind:
            self.install()

    def set_cards(self, cards: card_files.Cards) -> card_files.Cards:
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
        else:
            plain_runtime.install(self._processes.state, cards)
        return cards

    def install(self) -> None:
        """Make the node's files, or make them again, as its toolkit does after a reboot."""
        command = [sys.executable, "-m", "deploy.local.gpu_node", self._name, *self._cards]
        self._processes.run(_PROCESS, command, f"cannot make the device nodes and files of {layout.NODE}")
