"""Limits memory through HAMi-core's libvgpu.so, which the dynamic linker loads into a container's programs.

The administrator supplies the library. It stops accidents and not tenants, since it runs in their processes.
"""

import contextlib
import hashlib
import logging
import pathlib
import shutil
import time
import uuid as uuids
from collections.abc import Callable, Sequence

from agent.model import allocations, limiters, vendor
from agent.node import files
from gpuslice import errors
from gpuslice.api import records, usage_reports
from gpuslice.server import logs

NOT_LOADED = "LibraryNotLoaded"
LINGER_SECONDS = 10.0  # for a container that has just started to show among the tenants
# In the container
LIBRARY, PRELOAD_LIST, HOME = "/usr/local/vgpu/libvgpu.so", "/etc/ld.so.preload", "/run/gpuslice-vgpu"
# Older builds fail without this folder. It is not shared, so that no tenant can hold up others.
_LOCKS = "/tmp/vgpulock"
_CACHE = "cache"
_MOST_CARDS = 16  # the library has no more places
_UNLOADED = (
    "and libvgpu.so has not been loaded in it, so it is only watched. The library needs a dynamically linked "
    "program, and a glibc no older than the one that it was built with"
)


class LibraryError(errors.UserError):
    """The library cannot be used. The text says what to do."""


class Preload:
    """`directory` has the same path on the node. Without a `library`, it only serves earlier containers."""

    level: str = records.PRELOAD

    def __init__(
        self,
        directory: pathlib.Path,
        library: pathlib.Path | None,
        usage: Callable[[], usage_reports.Usage],
        warn: vendor.Warn,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._homes, self._libraries = directory / "containers", directory / "libraries"
        self._list = directory / "ld.so.preload"
        self._usage, self._warn, self._clock = usage, warn, clock
        self._problems = logs.Problems(logging.getLogger(__name__))
        self._sizes: dict[str, int] | None = None  # by UUID, in the driver's order
        self._reported: set[pathlib.Path] = set()
        self._content = _read(library) if library else b""
        # Named by its content, so that containers keep theirs when the administrator supplies another.
        self._library = self._libraries / f"libvgpu-{hashlib.sha256(self._content).hexdigest()[:16]}.so"

    def covers(self, uuid: str) -> bool:
        return bool(self._content) and uuid in (self._sizes or ())

    def starting(self, uuid: str) -> bool:
        return bool(self._content) and self._sizes is None

    def equip(self, shares: Sequence[records.Share]) -> limiters.Edits | None:
        sizes = self._sizes or {}
        if not all(self.covers(share.uuid) for share in shares):
            return None
        if all(share.memory_mib >= sizes[share.uuid] for share in shares):
            return limiters.Edits()  # the cards' own size is the limit
        if len(shares) > _MOST_CARDS:
            raise allocations.Refusal(f"level preload can limit {_MOST_CARDS} cards; ask for whole cards")
        ordered = sorted(shares, key=lambda share: list(sizes).index(share.uuid))
        variables = {
            # The library numbers cards as CUDA does in some calls, and as NVML does in others.
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            **{f"CUDA_DEVICE_MEMORY_LIMIT_{n}": f"{share.memory_mib}m" for n, share in enumerate(ordered)},
            "CUDA_DEVICE_SM_LIMIT": str(
                max(share.core for share in shares) * all(share.core for share in shares)
            ),
            "CUDA_DEVICE_MEMORY_SHARED_CACHE": f"{HOME}/{_CACHE}",
        }
        home = str(self._homes / limiters.POD_UID / uuids.uuid4().hex)
        mounts = {
            LIBRARY: str(self._library),
            PRELOAD_LIST: str(self._list),
            HOME: home,
            _LOCKS: f"{home}-locks",
        }
        return limiters.Edits(variables, mounts, frozenset((LIBRARY, PRELOAD_LIST)))

    def before_start(self, grant: allocations.Grant) -> None:
        """The limits in an old cache would win over the variables, and its usage is of dead processes."""
        try:
            for home in (*_mounted(grant, HOME), *_mounted(grant, _LOCKS)):
                shutil.rmtree(home, ignore_errors=True)
                home.mkdir(parents=True, exist_ok=True)
                home.chmod(0o777)  # the container may run as any user
                self._reported.discard(home)
            if lost := [path for path in _mounted(grant, LIBRARY) if not path.is_file()]:
                raise allocations.Refusal(f"{lost[0]} has gone from the node; create the pod again")
        except OSError as error:
            raise allocations.Refusal(f"level preload is down: {error}; check the node's disk") from error

    def step(self, cards: Sequence[records.Card], tenants: Sequence[limiters.GpuContainer] | None) -> None:
        try:
            self._install()
            self._sizes = {card.uuid: card.memory_mib for card in cards}
            self._problems.report(None)
        except OSError as error:
            self._sizes = {}
            self._problems.report(f"no card has level preload: {error}; pass a writable --state-dir")
        if tenants is not None:
            self._report_unloaded(tenants)
            self._remove_unused(tenants)

    def stop(self) -> None:
        """The files stay, for the containers."""

    def _install(self) -> None:
        if self._content and not (self._library.exists() and self._list.exists()):
            for directory in (self._homes, self._libraries):
                directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            for path, content in ((self._library, self._content), (self._list, f"{LIBRARY}\n".encode())):
                files.write_atomically(path, content)
                path.chmod(0o644)

    def _report_unloaded(self, tenants: Sequence[limiters.GpuContainer]) -> None:
        """The library makes its cache when a program first calls CUDA, so before that has any memory."""
        using = {(use.uid, use.container) for use in self._usage().containers if use.used_mib}
        for tenant in tenants:
            homes = _mounted(tenant.grant, HOME) if (tenant.grant.uid, tenant.container) in using else ()
            for home in set(homes) - self._reported:
                with contextlib.suppress(OSError):
                    if self._is_settled(home) and not (home / _CACHE).exists():
                        message = f"Container {tenant.container} uses its card, {_UNLOADED}"
                        self._reported |= {home} if self._warn(tenant.pod, NOT_LOADED, message) else set()

    def _remove_unused(self, tenants: Sequence[limiters.GpuContainer]) -> None:
        used = {pathlib.Path(path) for tenant in tenants for _, path in tenant.grant.mounts}
        self._reported &= used
        # Also if the kubelet has lost its record.
        used |= {self._homes / tenant.grant.uid for tenant in tenants}
        try:
            for path in {*self._homes.glob("*"), *self._libraries.glob("*.so")} - used - {self._library}:
                if self._clock() >= path.lstat().st_ctime + LINGER_SECONDS:
                    shutil.rmtree(path) if path.parent == self._homes else path.unlink()
            self._problems.report(None, "removal")
        except OSError as error:
            self._problems.report(f"cannot remove the files of an ended container: {error}", "removal")

    def _is_settled(self, home: pathlib.Path) -> bool:
        """Just after a restart, the usage may be that of the container's last run."""
        return self._clock() >= home.stat().st_ctime + 3


def _mounted(grant: allocations.Grant, at: str) -> list[pathlib.Path]:
    return [pathlib.Path(path) for inside, path in grant.mounts if inside == at]


def _read(library: pathlib.Path) -> bytes:
    fix = "set the chart value preload.image or preload.hostPath to HAMi-core's libvgpu.so"
    try:
        content = library.read_bytes()
    except OSError as error:
        raise LibraryError(f"cannot read {library}: {error.strerror}; {fix}") from error
    if not content.startswith(b"\x7fELF"):
        raise LibraryError(f"{library} is not a shared library; {fix}")
    return content
