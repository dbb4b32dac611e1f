"""`pytest -m gpu`: a real MPS daemon holds a client to the share that `Mps` equips it with."""

import contextlib
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
import threading
import time

import pytest

from agent.vendors.nvidia import mps, mps_daemon, mps_service, nvml, nvml_usage
from gpuslice.api import records
from tests.agent import helpers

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
    left_out = {entry.uuid for entry in reading.left_out}
    for candidate in reading.cards:
        if (
            candidate.healthy
            and candidate.uuid not in left_out
            and not candidate.mig
            and candidate.memory_mib > 3 * LIMIT_MIB
        ):
            return candidate
    pytest.skip(f"needs a healthy card of over {3 * LIMIT_MIB} MiB, without MIG")


@pytest.fixture(scope="module")
def directory():
    """The MPS pod's work is done in it. pytest's own directories are too long for a socket's path."""
    with tempfile.TemporaryDirectory() as made:
        stopped = threading.Event()
        pod = threading.Thread(target=mps_service.run, args=(pathlib.Path(made), stopped))
        pod.start()
        yield pathlib.Path(made)
        stopped.set()
        pod.join()


def new_agent(directory):
    return mps.Mps(directory, lambda _: True, lambda *_: None)


@pytest.fixture(scope="module")
def variables(card, directory):
    """Those of a container with a quarter of the card's compute."""
    agent, shares = new_agent(directory), [records.Share(card.uuid, LIMIT_MIB, 25)]
    agent.step([card], [])
    while agent.starting(card.uuid):
        time.sleep(0.2)
        agent.step([card], [])
    if not agent.covers(card.uuid):
        pytest.skip(f"needs MPS, and it does not run here: {agent.obstacle(shares)}")
    equipment = agent.equip(shares)
    agent.stop()
    return equipment.variables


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


def test_the_daemon_keeps_its_client_under_a_new_agent(card, directory, variables):
    daemon = mps_daemon.Daemon(directory / card.uuid, card.uuid)
    with client(card, variables, 64) as (pid, line):
        assert line == "allocated"
        new_agent(directory).step([card], [])
        (server,) = daemon.ask("get_server_list").split()
        assert daemon.ask(f"get_client_list {server}").split() == [str(pid)]
        assert daemon.has_clients()
    helpers.until(lambda: not daemon.has_clients())


def test_the_watchdog_counts_the_client_and_not_the_server(card, directory, variables):
    agent = new_agent(directory)
    with client(card, variables, 64) as (pid, _):
        server = int(mps_daemon.Daemon(directory / card.uuid, card.uuid).ask("get_server_list"))
        listed = {process.pid for process in nvml_usage.Meter(patience=30).processes([card.uuid])[card.uuid]}
        assert pid in listed
        assert (agent.owns(server), agent.owns(pid)) == (True, False)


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


def test_a_client_sees_the_whole_cards_total_and_only_its_share_as_free(card, variables):
    with client(card, variables, 0, "memory") as (_, line):
        free, total = map(int, line.split())
    assert free <= LIMIT_MIB
    assert total == pytest.approx(card.memory_mib, rel=0.02)
