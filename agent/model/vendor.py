"""All that the agent needs from a maker of cards.

To add a vendor, make a package in agent/vendors whose `vendor.py` implements `Vendor`, and choose it in
agent/detect.py. How a card gets into a starting container depends on the node's container runtime, so a new
hand-over mode goes in agent/handover/modes.py instead.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from agent.model import cards, devices, limiters
from gpuslice.api import objects, records
from policies.api import policy_set

RulesFor = Callable[[records.Card], policy_set.CardRules | None]  # None until the policies have been read
Warn = Callable[[objects.Pod, str, str], object]  # records an Event with a reason and a message


class Vendor(Protocol):
    source: cards.Source  # finds the cards, and follows their health
    driver_version: str  # empty if it is not known

    def usage_meter(self) -> cards.Meter:
        """Measures how much of each card each process uses."""

    def limiters(self, rules_for: RulesFor, warn: Warn) -> Sequence[limiters.Limiter]:
        """What can keep a container within its share, strongest first."""

    def attach_devices(self) -> devices.Devices:
        """The devices to add to a running container that is given a card."""
