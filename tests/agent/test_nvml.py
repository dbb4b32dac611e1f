"""The real pynvml against a stand-in library, in a process of its own since a library loads only once."""

import ctypes.util
import os
import pathlib
import shutil
import subprocess
import sys

import pytest

from gpuslice import records, units

READ = """
import sys
from agent import cards, nvml
from gpuslice import records
try:
    print(records.encode(records.Inventory(nvml.Driver().read())))
except cards.CardsError as error:
    sys.exit(str(error))
"""
A10 = f"0 {24564 * units.MIB} {500 * units.MIB + 1} GPU-a NVIDIA A10"
T4 = f"0 {15360 * units.MIB} 0 GPU-b Tesla T4"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler named cc")
    directory = tmp_path_factory.mktemp("nvml")
    source = pathlib.Path(__file__).with_name("nvml.c")
    flags = ["-shared", "-fPIC", "-Wall", "-Werror"]
    subprocess.run(["cc", *flags, "-o", directory / "libnvidia-ml.so.1", source], check=True)
    return directory


def read(directory, *lines):
    (directory / "state").write_text("\n".join(lines))
    search = os.pathsep.join(filter(None, [str(directory), os.environ.get("LD_LIBRARY_PATH")]))
    variables = {**os.environ, "LD_LIBRARY_PATH": search, "STANDIN_NVML": str(directory / "state")}
    return subprocess.run([sys.executable, "-c", READ], env=variables, capture_output=True, text=True)


def test_a_card_offers_its_total_minus_reserved_memory_rounded_down(library):
    assert records.decode(records.Inventory, read(library, "0", A10, T4).stdout).cards == (
        records.Card("GPU-a", "NVIDIA A10", 24063, True),
        records.Card("GPU-b", "Tesla T4", 15360, True),
    )


def test_a_lost_card_is_left_out_alone(library):
    result = read(library, "0", "15" + A10[1:], T4)
    assert [card.uuid for card in records.decode(records.Inventory, result.stdout).cards] == ["GPU-b"]
    assert "card 0 is left out: GPU is lost" in result.stderr


@pytest.mark.parametrize(
    ("status", "fix"), [("9", "load the NVIDIA kernel module"), ("18", "reboot the node")]
)
def test_a_driver_fault_names_the_fix(library, status, fix):
    result = read(library, status)
    assert result.returncode == 1
    assert result.stderr.startswith("cannot use the NVIDIA driver")
    assert fix in result.stderr


def test_a_missing_library_points_to_simulated_cards(tmp_path):
    if ctypes.util.find_library("nvidia-ml"):
        pytest.skip("this machine has the real library")
    assert "--cards FILE" in read(tmp_path).stderr


def test_links_and_numa_nodes_are_published(library):
    lines = [f"0 {units.MIB} 0 {uuid} A100" for uuid in ("a@1", "b@0", "c@1", "d")]
    cards = records.decode(records.Inventory, read(library, "0", *lines).stdout).cards
    assert [(card.nvlink, card.numa) for card in cards] == [(0, 1), (None, 0), (0, 1), (None, None)]
