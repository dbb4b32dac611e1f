"""`pytest -m gpu`: the devices that an attachment would add are the ones that the driver has made."""

import os
import pathlib
import subprocess
import sys

import pytest

from agent.model import devices
from agent.vendors.nvidia import card_devices, nvml

pytestmark = pytest.mark.gpu


def opened_by(pid):
    found = set()
    for link in pathlib.Path(f"/proc/{pid}/fd").iterdir():
        if link.is_char_device() and link.resolve().name.startswith("nvidia"):
            number = link.stat().st_rdev
            found.add(devices.Device(link.resolve().name, os.major(number), os.minor(number)))
    return found


def test_cuda_opens_the_cards_device_and_no_shared_one_that_is_not_added(reported):
    nvml.Driver()
    real, uuid = card_devices.NvidiaDevices(nvml.minor_number), next(iter(reported))
    command = [sys.executable, "-m", "tests.gpu.cuda_user", uuid, "16"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as user:
        assert user.stdout.readline().strip() == "allocated"
        opened = opened_by(user.pid)
    assert real.of(uuid) in opened
    assert {device for device in opened if not device.name[-1].isdecimal()} <= set(real.shared())
