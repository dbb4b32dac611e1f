"""The demo on a cluster whose node, pods and Services have only IPv6 addresses."""

import os
import socket
import subprocess
import sys

import pytest

from deploy.local import layout, preflight

pytestmark = pytest.mark.long


def test_the_demo_passes():
    if obstacle := preflight.real_kubelet_obstacle() or (
        not socket.has_dualstack_ipv6() and "there is no IPv6"
    ):
        pytest.skip(obstacle)
    demo = subprocess.run(
        [sys.executable, "-m", "deploy.local", "demo"],
        cwd=layout.CHECKOUT,
        env=os.environ | {"IP_FAMILY": "ipv6"},
        capture_output=True,
        text=True,
    )
    assert demo.returncode == 0, demo.stderr
    assert "Pod modest is Running." in demo.stdout
