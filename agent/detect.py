"""Chooses the vendor of this node's cards. No other module of the agent names one."""

import logging
import os
import pathlib
from collections.abc import Sequence

from agent.attach import containers, controller
from agent.model import limiters, vendor
from agent.node import events
from agent.vendors.nvidia.vendor import Nvidia
from agent.vendors.simulated.vendor import Simulated

log = logging.getLogger(__name__)


class Hardware:
    """The chosen `vendor`, and its parts in the form that `main.run` takes."""

    def __init__(
        self, cards_file: pathlib.Path | None, node: str, cgroup_root: pathlib.Path, mps_dir: pathlib.Path
    ) -> None:
        self.vendor: vendor.Vendor = (
            Simulated(cards_file, node) if cards_file else Nvidia(cgroup_root, mps_dir)
        )
        self.source, self.driver_version = self.vendor.source, self.vendor.driver_version
        self.meter = None if os.getpid() == 1 else self.vendor.usage_meter()
        if not self.meter:
            log.warning("usage is not watched, as the agent cannot see other processes; set hostPID: true")
        self._cgroup_root = cgroup_root

    def for_attaching(self) -> controller.Machine:
        return containers.Containers(self._cgroup_root), self.vendor.attach_devices()

    def make_means(self, rules_for: vendor.RulesFor, reporter: events.Reporter) -> Sequence[limiters.Limiter]:
        return self.vendor.limiters(rules_for, reporter.warn)
