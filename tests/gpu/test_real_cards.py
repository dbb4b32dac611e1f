"""`pytest -m gpu`: what the agent finds on a machine with a real card, against NVIDIA's own tool."""

import csv
import subprocess

import pytest

from agent.vendors.nvidia import nvml
from gpuslice.api import records

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def found(reported):
    return nvml.Driver().read().cards


def test_every_card_is_found_with_its_model(reported, found):
    assert {card.uuid: card.model for card in found} == {uuid: row[0] for uuid, row in reported.items()}


def test_memory_is_total_minus_reserved(reported, found):
    wanted = {uuid: total - reserved for uuid, (_, total, reserved) in reported.items()}
    # nvidia-smi rounds each figure by itself.
    assert {card.uuid: card.memory_mib for card in found} == pytest.approx(wanted, abs=2)


def test_the_inventory_is_valid_and_does_not_change_by_itself(found):
    text = records.encode(records.Inventory(found))
    assert records.decode(records.Inventory, text).cards == nvml.Driver().read().cards


def test_sound_cards_stay_healthy_while_their_events_are_read(reported):
    driver = nvml.Driver()
    for _ in range(3):
        assert {card.uuid: card.problem for card in driver.read().cards if not card.healthy} == {}


def test_positions_and_mig_cards_are_those_of_nvidia_smi(reported):
    query = ["--query-gpu=uuid,index,mig.mode.current", "--format=csv,noheader"]
    text = subprocess.run(["nvidia-smi", *query], capture_output=True, text=True, check=True).stdout
    rows = list(csv.reader(text.splitlines(), skipinitialspace=True))
    reading = nvml.Driver().read()
    assert reading.positions == {uuid: int(index) for uuid, index, _ in rows}
    assert {card.uuid for card in reading.left_out} == {uuid for uuid, _, mig in rows if mig == "Enabled"}
