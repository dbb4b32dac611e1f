"""Runs inside the node, and makes what NVIDIA's software would have made there."""

import sys
from pathlib import Path

from deploy.local import namespaces
from deploy.local.gpu_node import devices

if not namespaces.is_inside():
    sys.exit("this runs only inside the local cluster's node: use `make shell`")
devices.make(Path("/dev"), devices.MINORS)
