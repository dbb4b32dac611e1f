"""Puts together what this machine has: real cards with their driver, or simulated ones."""

import logging
import os
import pathlib
from collections.abc import Callable

from agent.attach import cards as card_devices
from agent.attach import containers, controller
from agent.model import cards, limiters
from agent.node import events
from agent.vendors.nvidia import memory_limits, mps, nvml, nvml_limits, nvml_usage
from agent.vendors.simulated import simulated_cards, simulated_usage
from gpuslice.api import objects, records
from policies.api import policy_set

log = logging.getLogger(__name__)


class Hardware:
    def __init__(
        self,
        cards_file: pathlib.Path | None,
        node: str,
        cgroup_root: pathlib.Path,
        mps_dir: pathlib.Path,
    ) -> None:
        self._real = cards_file is None
        self._cgroup_root, self._mps_dir = cgroup_root, mps_dir
        self.source: cards.Source = simulated_cards.File(cards_file, node) if cards_file else nvml.Driver()
        self.driver_version = self.source.version if isinstance(self.source, nvml.Driver) else ""
        self.meter: cards.Meter | None = None
        if os.getpid() == 1:
            log.warning("usage is not watched, as the node's processes are out of sight; set hostPID: true")
        else:
            self.meter = nvml_usage.Meter() if self._real else simulated_usage.Meter()

    def for_attaching(self) -> controller.Machine:
        found = card_devices.Real(nvml.minor_number) if self._real else card_devices.Simulated(self.source)
        return containers.Containers(self._cgroup_root), found

    def make_means(
        self, rules_for: Callable[[records.Card], policy_set.CardRules | None], reporter: events.Reporter
    ) -> list[limiters.Means]:
        """Simulated cards have none: nothing would be held."""

        def wants_mps(card: records.Card) -> bool | None:
            rules = rules_for(card)
            return None if rules is None else rules.mps

        def warn(pod: objects.Pod, reason: str, message: str) -> None:
            reporter.warn(pod, reason, message)

        if not self._real:
            return []
        return [
            memory_limits.DriverLimits(nvml_limits.Library(), self._cgroup_root, warn),
            mps.Mps(self._mps_dir, wants_mps, warn),
        ]
