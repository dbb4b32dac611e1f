"""`pytest -m gpu`, as root: whether the driver's limit holds for a whole cgroup, without MPS."""

import contextlib
import os
import pathlib
import subprocess
import sys

import pytest

from agent.model import cards
from agent.vendors.nvidia import limit_calls, nvml, nvml_limits
from gpuslice.text import units

pytestmark = pytest.mark.gpu

ROOT = pathlib.Path(__file__).parents[2]
CGROUPS = pathlib.Path("/sys/fs/cgroup")
# One process fits with its CUDA context, which takes up to 1 GiB. Two do not, even without theirs.
LIMIT_MIB, EACH_MIB = 3072, 1792
OUT_OF_MEMORY = "refused 2"


@pytest.fixture(scope="module")
def card():
    try:
        found = nvml.Driver().read().cards
    except cards.CardsError as error:
        pytest.skip(f"needs an NVIDIA card: {error}")
    large = [card.uuid for card in found if card.healthy and card.memory_mib >= 2 * LIMIT_MIB]
    if not large:
        pytest.skip(f"needs a healthy card with {2 * LIMIT_MIB} MiB, and without MIG")
    return large[0]


@pytest.fixture
def group(card):
    if not (CGROUPS / "cgroup.controllers").exists():
        pytest.skip(f"needs cgroup v2 at {CGROUPS}")
    path = CGROUPS / f"gpuslice-test-{os.getpid()}"
    try:
        path.mkdir()
    except OSError as error:
        pytest.skip(f"needs to make a cgroup: {error}")
    try:
        nvml_limits.Library().write(card, path, limit_calls.Limit(0, LIMIT_MIB * units.MIB))
    except limit_calls.LimitError as error:
        pytest.skip(f"needs the driver's limits: {error}")
    else:
        yield path
    finally:
        path.rmdir()


@pytest.fixture
def allocate(card, group, tmp_path):
    """Each call starts a process in the group, which keeps its memory until the test ends."""
    join = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs"]
    without_mps = {**os.environ, "CUDA_MPS_PIPE_DIRECTORY": str(tmp_path)}
    with contextlib.ExitStack() as stack:

        def start(mib):
            process = subprocess.Popen(
                [*join, sys.executable, "-m", "tests.gpu.cuda_user", card, str(mib)],
                cwd=ROOT,
                env=without_mps,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            return stack.enter_context(process).stdout.readline().strip()

        yield start


def test_the_limit_reads_back_as_it_was_set(card, group):
    assert nvml_limits.Library().read(card, group) == (0, LIMIT_MIB * units.MIB)


def test_two_processes_share_one_limit_until_it_is_cleared(card, group, allocate):
    assert allocate(EACH_MIB) == "allocated"
    assert allocate(EACH_MIB) == OUT_OF_MEMORY
    nvml_limits.Library().write(card, group, limit_calls.NO_LIMIT)
    assert allocate(EACH_MIB) == "allocated"
