"""NVIDIA's own MPS programs, from Debian's non-free section. The control daemon runs without a card."""

import pytest

from deploy.local import messages
from deploy.local.artifacts import tools


def control():
    try:
        tree = tools.debian_package("nvidia-cuda-mps", component="non-free")
    except messages.Unavailable as error:
        pytest.skip(str(error))
    return tree / "usr/bin/nvidia-cuda-mps-control"
