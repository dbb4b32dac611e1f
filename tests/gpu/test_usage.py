"""`pytest -m gpu`: the meter sees a real CUDA process, and its PID leads to its container."""

import contextlib
import ctypes
import os
import pathlib
import secrets
import subprocess
import sys
import uuid as uuids

import pynvml
import pytest

from agent.cgroup import cgroup_paths
from agent.vendors.nvidia import nvml_usage
from tests.agent import helpers

pytestmark = pytest.mark.gpu

HELD_MIB = 1024
CONTEXT_MIB = 1024  # at most
HOST_PID_NAMESPACE = 0xEFFFFFFC  # the kernel gives the first one this inode


@pytest.fixture(scope="module")
def card(reported):
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        pytest.skip(f"needs the driver's CUDA library: {error}")
    pynvml.nvmlInit()
    return next(iter(reported))


@pytest.fixture(scope="module")
def metered(card):
    """Gives the card's processes by PID."""
    if pathlib.Path("/proc/self/ns/pid").stat().st_ino != HOST_PID_NAMESPACE:
        pytest.skip("needs the host's PID namespace, as the agent has with hostPID")
    meter = nvml_usage.Meter(patience=30)
    return lambda: {process.pid: process for process in meter.processes([card])[card]}


@pytest.fixture
def container():
    """A cgroup with a container's name, and the place that the name means."""
    place = cgroup_paths.Place(str(uuids.uuid4()), (secrets.token_hex(32),))
    root = pathlib.Path("/sys/fs/cgroup")
    pod = (root if (root / "cgroup.controllers").exists() else root / "pids") / f"pod{place.pod_uid}"
    with contextlib.ExitStack() as stack:
        for group in (pod, pod / place.container_ids[0]):
            try:
                group.mkdir()
            except OSError as error:
                pytest.skip(f"needs to make a cgroup, as root can: {error}")
            stack.callback(group.rmdir)
        yield group, place


@contextlib.contextmanager
def cuda_process(card, *mode):
    command = [sys.executable, "-m", "tests.gpu.cuda_user", card, str(HELD_MIB), *mode]
    root = pathlib.Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"allocated\n"
        yield process.pid


def test_the_cards_use_grows_by_what_a_process_holds(card):
    """Also in a container, where the driver's PIDs may not be ours."""
    meter = nvml_usage.Meter(patience=30)
    before = sum(process.memory_mib for process in meter.processes([card])[card])
    with cuda_process(card):
        during = sum(process.memory_mib for process in meter.processes([card])[card])
    assert HELD_MIB <= during - before <= HELD_MIB + CONTEXT_MIB


def test_a_process_is_listed_with_its_memory_until_it_ends(card, metered):
    with cuda_process(card) as pid:
        assert HELD_MIB <= metered()[pid].memory_mib <= HELD_MIB + CONTEXT_MIB
        assert os.getpid() not in metered()
    helpers.until(lambda: pid not in metered())


def test_a_busy_process_has_a_utilisation(card, metered):
    try:
        pynvml.nvmlDeviceGetProcessUtilization(pynvml.nvmlDeviceGetHandleByUUID(card), 0)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_NOT_SUPPORTED:
            pytest.skip("this card does not report each process's utilisation")
    with cuda_process(card, "busy") as pid:
        helpers.until(lambda: metered()[pid].core > 20)


def test_the_drivers_pid_leads_to_the_container(card, metered, container):
    group, place = container
    with cuda_process(card) as pid:
        (group / "cgroup.procs").write_text(str(pid))
        assert [listed for listed in metered() if cgroup_paths.of_process(listed) == place] == [pid]
