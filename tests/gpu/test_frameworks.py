"""`pytest -m gpu`: with the agent's variables, a framework that takes all it can stays within its share."""

import importlib.util
import os
import subprocess
import sys

import pytest

from agent.prepare import framework_env
from gpuslice.api import records
from tests.gpu.measured_cards import larger_than, used_mib

pytestmark = pytest.mark.gpu

SHARE_MIB = 4096
BLOCK_MIB = 64
# Each defines `block`, or exits with the reason why the framework cannot use a card at all.
PRELUDES = {
    "jax": f"""
import jax, sys
if jax.default_backend() != "gpu":
    sys.exit("unusable: this JAX has no CUDA support")
block = lambda: jax.numpy.ones({BLOCK_MIB} << 20, "uint8").block_until_ready()
""",
    "torch": f"""
import torch, sys
if not torch.cuda.is_available():
    sys.exit("unusable: this PyTorch has no CUDA support")
block = lambda: torch.ones({BLOCK_MIB} << 20, dtype=torch.uint8, device="cuda")
""",
}
GREED = f"""
held = []
try:
    while len(held) < {2 * SHARE_MIB // BLOCK_MIB}:
        held.append(block())
except Exception as error:
    if "per_process_memory_fraction" in str(error):
        sys.exit("unusable: this PyTorch is too old for per_process_memory_fraction")
    if "out of memory" not in str(error).lower():
        raise
print(len(held), flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def card(reported):
    return larger_than(2 * SHARE_MIB, reported)


@pytest.mark.parametrize("package", PRELUDES)
def test_a_greedy_program_gets_most_of_its_share_and_no_more(card, package, tmp_path):
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package} with CUDA support: it is not installed")
    given = framework_env.variables([records.Share(card.uuid, SHARE_MIB)], [card], wanted=("jax", "pytorch"))
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("XLA_", "PYTORCH_"))}
    before, log = used_mib(card), tmp_path / "log"
    with (
        log.open("w") as errors,
        subprocess.Popen(
            [sys.executable, "-c", PRELUDES[package] + GREED],
            env={**plain, **given, "CUDA_VISIBLE_DEVICES": card.uuid},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
        ) as process,
    ):
        blocks, taken = process.stdout.readline(), used_mib(card) - before
    if reason := log.read_text().partition("unusable: ")[2]:
        pytest.skip(reason.strip())
    assert blocks, log.read_text()
    assert SHARE_MIB / 2 <= int(blocks) * BLOCK_MIB <= taken <= SHARE_MIB
