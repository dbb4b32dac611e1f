"""Chooses each card's minor, the N of its /dev/nvidiaN."""

from agent.vendors.simulated import simulated_cards
from deploy.local import layout, messages
from deploy.local.gpu_node import card_files, devices
from gpuslice.api import records
from gpuslice.text import yaml_reader


def parse(cards: card_files.Cards) -> tuple[records.Card, ...]:
    """As the agent will read them, which gives a card without a `uuid` its own."""
    try:
        return simulated_cards.parse(card_files.dump(cards), f"the cards of {layout.NODE}", layout.NODE)
    except yaml_reader.DocumentError as error:
        raise messages.ClusterError(str(error)) from error


class Minors:
    def __init__(self) -> None:
        self._owners: dict[int, str] = {}  # Also of cards that have left, so that they return to their own.

    def give(self, cards: card_files.Cards) -> card_files.Cards:
        """The same cards, each with a `minor` as far as the device nodes go."""
        parsed = parse([{**card, "mig": []} for card in cards])  # instances have their card's node
        if any((card.minor or 0) not in devices.MINORS for card in parsed):
            raise messages.ClusterError(
                f"a card of {layout.NODE} has a minor above {devices.MINORS[-1]}: lower it"
            )
        stated = {card.minor: card.uuid for card in parsed if card.minor is not None}
        self._owners = {n: uuid for n, uuid in self._owners.items() if uuid not in stated.values()} | stated
        present = [card.uuid for card in parsed]
        for index, uuid in enumerate(present):
            free = [n for n in devices.MINORS if self._owners.get(n) not in present]
            if free and uuid not in self._owners.values():
                # Not its index, as on many real nodes, so that code which mixes the two up fails here.
                self._owners[min(free, key=lambda n: (n in self._owners, n == index))] = uuid
        minors = {uuid: {"minor": n} for n, uuid in self._owners.items()}
        return [{**card, **minors.get(uuid, {})} for card, uuid in zip(cards, present, strict=True)]
