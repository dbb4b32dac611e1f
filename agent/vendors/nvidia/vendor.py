"""NVIDIA's cards: found and measured through NVML, and limited by the driver and by MPS."""

import pathlib

from agent.model import cards, devices, limiters, vendor
from agent.vendors.nvidia import card_devices, memory_limits, mps, nvml, nvml_limits, nvml_usage
from gpuslice.api import records


class Nvidia(vendor.Vendor):
    def __init__(self, cgroup_root: pathlib.Path, mps_dir: pathlib.Path) -> None:
        driver = nvml.Driver()
        self.source, self.driver_version = driver, driver.version
        self._cgroup_root, self._mps_dir = cgroup_root, mps_dir

    def usage_meter(self) -> cards.Meter:
        return nvml_usage.Meter()

    def limiters(self, rules_for: vendor.RulesFor, warn: vendor.Warn) -> list[limiters.Limiter]:
        def wants_mps(card: records.Card) -> bool | None:
            rules = rules_for(card)
            return None if rules is None else rules.mps

        return [
            memory_limits.DriverLimits(nvml_limits.Library(), self._cgroup_root, warn),
            mps.Mps(self._mps_dir, wants_mps, warn),
        ]

    def attach_devices(self) -> devices.Devices:
        return card_devices.NvidiaDevices(nvml.minor_number)
