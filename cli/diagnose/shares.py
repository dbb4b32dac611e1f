"""A granted share in words."""

from cli.diagnose import cases, facts
from gpuslice.api import records
from gpuslice.text import units


def cards(known: facts.Facts) -> dict[str, records.Card]:
    inventories = filter(None, map(cases.inventory_of, known.nodes or ()))
    return {card.uuid: card for inventory in inventories for card in inventory.cards}


def text(share: records.Share, card: records.Card | None) -> str:
    amount = units.format_mib(share.memory_mib) + (f" and {share.core}% of compute" if share.core else "")
    about = [card.model, card.level, card.problem] if card else []
    return f"{amount} of {share.uuid}" + (f" ({', '.join(filter(None, about))})" if about else "")
