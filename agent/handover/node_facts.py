"""Looks at the node's CDI specs, driver and device nodes, and keeps gpuslice's own CDI spec up to date."""

import pathlib
import re
from collections.abc import Sequence
from typing import NamedTuple

from agent.handover import cdi
from agent.model import container_edits
from agent.node import files
from gpuslice.api import records

DRIVER_MOUNT = "/usr/local/nvidia"  # where images look for a driver that is mounted whole
VULKAN = "vulkan/icd.d"

_DRIVER_READY = "run/nvidia/validations/driver-ready"  # written by the GPU Operator's validator
_DEV_ROOT = re.compile(r"^NVIDIA_DEV_ROOT=(/.*)$", re.MULTILINE)


class Facts(NamedTuple):
    shared_nodes: tuple[str, ...] = ()
    dev_root: str = "/"  # the node's directory whose `dev` has NVIDIA's device nodes
    has_driver: bool = False
    has_vulkan: bool = False
    spec_problem: str = ""  # why gpuslice's own spec is not in place
    lost: str = ""  # what the agent lacks that only a new container gets


class Node:
    """`driver_dir` is a path on the node. `root` is the agent's own, and differs only in tests."""

    def __init__(
        self,
        cdi_dirs: Sequence[pathlib.Path],
        driver_dir: str = "",
        driver_version: str = "",
        root: pathlib.Path = pathlib.Path("/"),
    ) -> None:
        self.specs = cdi.Registry(cdi_dirs)
        self.driver_dir = driver_dir
        self.driver_version = driver_version
        self.facts = Facts()
        # These stay true while a spec is being replaced, since no other mode may work meanwhile.
        self.has_own_spec = self.has_operator = False
        self._root = root
        self._had_control = False

    def refresh(self, cards: Sequence[records.Card]) -> None:
        self.specs.refresh()
        management = self.specs.resolve(cdi.MANAGEMENT_KIND, "all")
        own = [found for card in cards if (found := self.specs.resolve(cdi.NVIDIA_KIND, card.uuid))]
        self.has_operator |= management is not None
        self.has_own_spec |= bool(own)
        driver = self._root / DRIVER_MOUNT[1:]
        self.facts = Facts(
            shared_nodes=tuple(
                path for path in container_edits.SHARED_NODES if (self._root / path[1:]).exists()
            ),
            dev_root=self._dev_root(),
            has_driver=any(driver.glob("lib64/libcuda.so*")),
            has_vulkan=(driver / VULKAN).is_dir(),
            spec_problem=self._keep_spec([management, *own] if management else own, cards),
            lost=self._lost(),
        )

    def _keep_spec(self, sources: Sequence[cdi.Resolved], cards: Sequence[records.Card]) -> str:
        """Whatever the mode is now: the kubelet repeats its saved answers whenever a container restarts."""
        source = next((found for found in sources if found.spec.is_for(self.driver_version)), None)
        path = self.specs.directories[-1] / cdi.OWN_FILE
        try:
            cdi.store(path, cdi.derive(source.spec, cards) if source else None)
        except OSError as error:
            return f"the agent cannot write {path}: {error.strerror}"
        return "" if source else "the node has no CDI spec for its driver"

    def _dev_root(self) -> str:
        try:
            found = _DEV_ROOT.search((self._root / _DRIVER_READY).read_text())
        except OSError:
            found = None
        return found[1] if found else self.facts.dev_root  # the file is away while the validator restarts

    def _lost(self) -> str:
        for directory in self.specs.directories:
            if directory.exists() and directory.stat().st_nlink == 0:
                return f"the node's {directory} was removed, and the agent still has the old one mounted"
        control = files.can_open_driver(self._root)
        self._had_control |= control
        if self._had_control and not control:
            return f"the agent may no longer open {container_edits.CONTROL}, as after a reload of systemd"
        # A privileged container has only the devices that its node had when it started.
        if self.driver_dir and control and not (self._root / container_edits.UNIFIED_MEMORY[1:]).exists():
            return (
                f"the agent started before the driver's installer had made {container_edits.UNIFIED_MEMORY}"
            )
        return ""
