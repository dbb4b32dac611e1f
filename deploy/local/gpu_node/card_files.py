"""The simulated cards of a node, in the form of the agent's cards file."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from deploy.local import messages
from gpuslice.api import records
from gpuslice.text import units

Cards = Sequence[Mapping[str, Any]]

DEFAULT: Cards = (
    {"model": "NVIDIA A10", "memory": "24Gi"},
    {"model": "NVIDIA A10", "memory": "24Gi"},
    {"model": "Tesla T4", "memory": "16Gi"},
    {"model": "NVIDIA A100-SXM4-80GB", "memory": "80Gi"},
)
EXAMPLE = "cards: [{model: NVIDIA A10, memory: 24Gi}]"


def load(path: Path) -> Cards:
    """Check only the outline. The agent judges the rest, and its log is shown if it refuses."""
    try:
        document = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise messages.ClusterError(f"CARDS={path} cannot be read: {error}") from error
    cards = document.get("cards") if isinstance(document, dict) else None
    if not isinstance(cards, list):
        raise messages.ClusterError(f"CARDS={path} has no list of cards: write it as `{EXAMPLE}`")
    for number, card in enumerate(cards, start=1):
        if not (isinstance(card, dict) and {"model", "memory"} <= card.keys()):
            raise messages.ClusterError(
                f"CARDS={path}: card {number} is {card!r}: give it a model and memory, as in `{EXAMPLE}`"
            )
    return cards


def dump(cards: Cards) -> str:
    return yaml.safe_dump({"cards": [dict(card) for card in cards]})


def are_published(cards: Cards, inventory: records.Inventory) -> bool:
    """Whether the inventory shows these cards, and no other healthy one."""
    unmatched = list(inventory.cards)
    for card in sorted(
        (part for card in cards for part in _parts(card)), key=lambda card: "uuid" not in card
    ):
        match = next((published for published in unmatched if _describes(card, published)), None)
        if match is None:
            return False
        unmatched.remove(match)
    return not any(card.healthy for card in unmatched)


def _parts(card: Mapping[str, Any]) -> Cards:
    """Its MIG instances, or else itself."""
    profiles, health = (str(profile).lower() for profile in card.get("mig") or ()), card.get("healthy", True)
    parts: Cards = [
        {
            "model": f"{card['model']} {records.MIG} {profile}",
            "memory": f"{profile[3:-2]}Gi",
            "healthy": health,
        }
        for profile in profiles
    ]
    return parts or [card]


def _describes(card: Mapping[str, Any], published: records.Card) -> bool:
    mib = units.parse_quantity(str(card["memory"])) / units.MIB
    return (
        card["model"] == published.model
        and published.memory_mib in (math.floor(mib), math.ceil(mib))
        and card.get("uuid", published.uuid) == published.uuid
        and card.get("healthy", True) == published.healthy
    )
