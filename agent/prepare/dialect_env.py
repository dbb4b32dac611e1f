"""Works out the variables that another tool would have given a container, now that its cards are known."""

import re
from collections.abc import Mapping, Sequence

from gpuslice.api import records
from gpuslice.text import units

# The excluded prefixes decide which cards a container sees, and which code it loads.
_ALLOWED_NAME = re.compile(r"(?!NVIDIA_|GPUSLICE_|LD_)[A-Z][A-Z0-9_]{0,63}")
_ALLOWED_TEXT = re.compile(r"[\w.]{0,64}", re.ASCII)
_MOST_VARIABLES = 16


def variables(
    intent: str,
    container: str,
    shares: Sequence[records.Share],
    cards: Sequence[records.Card],
    positions: Mapping[str, int] | None = None,
) -> dict[str, str]:
    """Never fails: the share comes from the placement, so a bad intent costs only these variables."""
    try:
        wanted = records.decode(records.Intent, intent).variables.get(container, ())
    except records.RecordError:
        return {}
    found = {}
    for variable in wanted[:_MOST_VARIABLES]:
        for position, share in enumerate(shares if variable.each_card else shares[:1]):
            name = f"{variable.name}_{position}" if variable.each_card else variable.name
            fact = _facts(share, cards, positions or {}, variable.unit_mib).get(variable.fact)
            if fact is not None and _ALLOWED_NAME.fullmatch(name) and _ALLOWED_TEXT.fullmatch(variable.text):
                found[name] = fact + variable.text
    return found


def _facts(
    share: records.Share, cards: Sequence[records.Card], positions: Mapping[str, int], unit_mib: int
) -> dict[str, str]:
    facts = {"": "", "memory": units.format_count(share.memory_mib, unit_mib), "core": str(share.core)}
    for index, card in enumerate(cards):
        if card.uuid == share.uuid and card.memory_mib:
            facts["cardIndex"] = str(positions.get(card.uuid, index))
            facts["cardMemory"] = str(card.memory_mib // unit_mib)
            facts["portion"] = f"{share.memory_mib / card.memory_mib:.2f}"
    return facts
