"""Cards that exist only in a file. Their usage is watched, but no driver limits them."""

import pathlib

from agent.model import cards, devices, limiters, vendor
from agent.vendors.simulated import simulated_cards, simulated_devices, simulated_usage


class Simulated(vendor.Vendor):
    def __init__(self, cards_file: pathlib.Path, node: str) -> None:
        self.source, self.driver_version = simulated_cards.File(cards_file, node), ""

    def usage_meter(self) -> cards.Meter:
        return simulated_usage.Meter()

    def limiters(self, rules_for: vendor.RulesFor, warn: vendor.Warn) -> list[limiters.Limiter]:
        return []

    def attach_devices(self) -> devices.Devices:
        return simulated_devices.SimulatedDevices(self.source)
