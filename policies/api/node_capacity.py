"""The capacity that a node advertises for autoscalers.

The kubelet enforces it too, so it must be large enough for every pod that the extender would place.
"""

import math
from collections.abc import Iterable, Mapping

from gpuslice.api import names, pod_allocations, records
from gpuslice.text import units
from policies.api import policy_set

RESOURCES = (names.MEMORY, names.MEMORY_PERCENT, names.CORE, names.PERCENT, names.CARDS)


def of_cards(
    cards: Iterable[records.Card], node_labels: Mapping[str, str], policies: policy_set.PolicySet
) -> dict[str, int]:
    """The most that pods on these cards, healthy or not, can ask for under each name."""
    totals = dict.fromkeys(RESOURCES, 0)
    for card in cards:
        rules = policies.rules_for(node_labels, card)
        size_mib = max(card.memory_mib - rules.reserve_mib, 1)
        core = math.ceil(pod_allocations.WHOLE_CORE * rules.core_factor)
        totals[names.MEMORY] += math.ceil(size_mib * rules.memory_factor) * units.MIB
        # A percent is rounded down to a MiB, so each container may use 1 MiB less than it asked.
        totals[names.MEMORY_PERCENT] += math.floor(
            100 * (rules.memory_factor + rules.max_containers / size_mib) + 1e-6
        )
        totals[names.CORE] += core
        totals[names.PERCENT] += core
        totals[names.CARDS] += rules.max_containers  # a shared card counts once for each container
    return totals


def advertised(quantities: Mapping[str, str]) -> dict[str, int]:
    return {name: int(units.parse_quantity(quantities[name])) for name in RESOURCES if name in quantities}
