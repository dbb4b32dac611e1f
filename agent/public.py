"""All that the command line may use of the agent.

Each module is imported when it is first used, so that the MPS pod loads neither gRPC nor the driver.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from agent import detect, main
    from agent.handover import injector, node_facts
    from agent.node import kubelet
    from agent.vendors.nvidia import mps_service, mps_shm

__all__ = ["detect", "injector", "kubelet", "main", "mps_service", "mps_shm", "node_facts"]

_PACKAGES = {
    "detect": "agent",
    "main": "agent",
    "injector": "agent.handover",
    "node_facts": "agent.handover",
    "kubelet": "agent.node",
    "mps_service": "agent.vendors.nvidia",
    "mps_shm": "agent.vendors.nvidia",
}


def __getattr__(name: str) -> ModuleType:
    if name not in _PACKAGES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{_PACKAGES[name]}.{name}")
