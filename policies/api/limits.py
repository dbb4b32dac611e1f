"""A policy's limits on one container. The webhook enforces them, and the extender checks again."""

from collections.abc import Sequence

from gpuslice.api import records
from gpuslice.text import units
from policies.api import schema


def excess(asks: Sequence[records.Ask], policy: schema.PlacementPolicy) -> str | None:
    """What is over the limit, as far as it is known before cards are chosen."""
    limits = policy.limits
    for what, wanted, limit, show in (
        ("cards", len(asks), limits.cards, str),
        ("memory", sum(ask.memory_mib for ask in asks), limits.memory, units.format_mib),
        ("core", sum(ask.core for ask in asks), limits.core, str),
    ):
        if limit is not None and wanted > limit:
            return (
                f"asks for {what}: {show(wanted)}, and policy {policy.name!r} allows {show(limit)}; "
                "ask for less, or have the limit raised"
            )
    return None
