"""`pytest -m gpu`: a real MPS daemon holds a client to the share that `Mps` equips it with."""

import contextlib
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
import time

import pytest

from agent import mps, mps_daemon, nvml
from gpuslice import records

pytestmark = pytest.mark.gpu

LIMIT_MIB = 2048
OUT_OF_MEMORY = "refused 2"


@pytest.fixture(scope="module")
def card():
    for program in ("nvidia-smi", mps_daemon.PROGRAM):
        if not shutil.which(program):
            pytest.skip(f"needs an NVIDIA card with MPS: {program} is not installed")
    if subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode:
        pytest.skip("needs an NVIDIA card: nvidia-smi finds none")
    reading = nvml.Driver().read()
    left_out = {each.uuid for each in reading.left_out}
    for each in reading.cards:
        if each.healthy and each.uuid not in left_out and each.memory_mib > 3 * LIMIT_MIB:
            return each
    pytest.skip(f"needs a healthy card of over {3 * LIMIT_MIB} MiB, without MIG")


@pytest.fixture(scope="module")
def variables(card):
    """Those of a container with a quarter of the card's compute."""
    with tempfile.TemporaryDirectory() as directory:
        held = mps.Mps(pathlib.Path(directory), lambda _: True, lambda *_: None)
        try:
            deadline = time.monotonic() + 2 * mps.SILENCE_SECONDS
            while not held.covers(card.uuid) and time.monotonic() < deadline:
                held.step([card], [])
                time.sleep(0.2)
            equipment = held.equip([records.Share(card.uuid, LIMIT_MIB, 25)])
            if equipment is None:
                words = mps_daemon.Daemon(pathlib.Path(directory, card.uuid), card.uuid).last_words()
                pytest.skip(f"needs MPS, and its daemon does not run here: {words}")
            yield equipment.variables
        finally:
            held.stop()
            mps_daemon.Daemon(pathlib.Path(directory, card.uuid), card.uuid).end()


@contextlib.contextmanager
def client(card, variables, *arguments):
    """Its process ID, and the line that it prints."""
    with subprocess.Popen(
        [sys.executable, "-m", "tests.gpu.cuda_user", card.uuid, *map(str, arguments)],
        cwd=pathlib.Path(__file__).parents[2],
        env={**os.environ, **variables},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        yield process.pid, process.stdout.readline().strip()


def test_the_daemon_lists_its_client(card, variables):
    daemon = mps_daemon.Daemon(pathlib.Path(variables[mps_daemon.PIPE_VARIABLE]).parent, card.uuid)
    with client(card, variables, 64) as (pid, line):
        assert line == "allocated"
        (server,) = daemon.ask("get_server_list").split()
        assert daemon.ask(f"get_client_list {server}").split() == [str(pid)]


def test_the_memory_limit_holds(card, variables):
    with client(card, variables, LIMIT_MIB // 4) as (_, line):
        assert line == "allocated"
    with client(card, variables, LIMIT_MIB + 256) as (_, line):
        assert line == OUT_OF_MEMORY
    with client(card, {}, LIMIT_MIB + 256) as (_, line):
        assert line == "allocated"  # so it was the limit that refused, and not a full card


def test_the_multiprocessor_count_is_cut(card, variables):
    with client(card, {}, 1, "sms") as (_, whole), client(card, variables, 1, "sms") as (_, cut):
        assert int(cut) == pytest.approx(int(whole) / 4, abs=4)
        assert int(cut) < int(whole)
