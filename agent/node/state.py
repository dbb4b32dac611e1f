"""What the agent knows about its node. The loops and Allocate share facts only through this."""

import time
from collections.abc import Callable, Mapping, Sequence

from agent.model import cards
from agent.node import pod_cache
from gpuslice.api import objects, records, usage_reports
from policies.api import policy_set
from policies.cache import policy_informer


class NodeState:
    """Each field has one writer, which replaces it whole, so readers need no lock."""

    def __init__(
        self, pods: pod_cache.NodePods, policies: policy_informer.PolicyInformer | None = None
    ) -> None:
        self.pods = pods
        self._policies = policies
        # Set once, by `main`. A filter may read this state, but must not call `current_cards`.
        self.card_filters: Sequence[Callable[[cards.Reading], cards.Reading]] = ()
        # Written by the inventory's publisher.
        self.node: objects.Node | None = None
        self.detected = cards.Reading(())  # the last good list from the vendor
        # Written by the usage monitor.
        self.usage = usage_reports.Usage()
        self.watched_until: Mapping[str, float] | None = None  # for cards that are not being measured
        # Written by `current_cards`, for readers that must not run the filters.
        self.latest = cards.Reading(())

    def current_cards(self) -> cards.Reading:
        """The detected cards with their levels, and which of them are left out at this moment."""
        reading = self.detected
        for card_filter in self.card_filters:
            reading = card_filter(reading)
        self.latest = reading
        return reading

    def is_watched(self, uuid: str) -> bool:
        """Whether the usage of this card is measured, or was until a moment ago."""
        until = self.watched_until
        return until is not None and (uuid not in until or time.monotonic() < until[uuid])

    def policies(self) -> policy_set.PolicySet:
        return self._policies.current if self._policies else policy_set.PolicySet()

    def rules_for(self, card: records.Card) -> policy_set.CardRules | None:
        """None until the policies and the node's labels are known."""
        node = self.node
        if not (node and self._policies and self._policies.synced.is_set()):
            return None
        return self.policies().rules_for(node.metadata.labels, card)
