"""Chooses a real card for a test of memory, and measures it."""

import pytest

from agent.vendors.nvidia import nvml, nvml_usage


def larger_than(mib, reported):
    for card in nvml.Driver().read().cards:
        if card.uuid in reported and card.memory_mib > mib:
            return card
    pytest.skip(f"needs a card of over {mib:.0f} MiB")


def used_mib(card):
    """Of the whole card, since in a container the driver's PIDs may not be ours."""
    return sum(found.memory_mib for found in nvml_usage.Meter(patience=30).processes([card.uuid])[card.uuid])
