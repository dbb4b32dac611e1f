"""What the kubelet tells about its pods, through the pod-resources socket and its device checkpoint."""

import pathlib
from typing import NamedTuple

import msgspec

from agent.model import allocations, pod_views
from agent.node import proto, rpc
from gpuslice.api import names

_CALL_SECONDS = 3.0


class KubeletError(Exception):
    """The kubelet cannot be asked just now."""


class Paths(NamedTuple):
    root: pathlib.Path

    @property
    def plugins(self) -> pathlib.Path:
        return self.root / "device-plugins"

    @property
    def registration(self) -> pathlib.Path:
        return self.plugins / "kubelet.sock"

    @property
    def checkpoint(self) -> pathlib.Path:
        return self.plugins / "kubelet_internal_checkpoint"

    @property
    def pod_resources(self) -> pathlib.Path:
        return self.root / "pod-resources" / "kubelet.sock"


class SavedEntry(msgspec.Struct):
    uid: str = msgspec.field(name="PodUID")
    container: str = msgspec.field(name="ContainerName")
    resource: str = msgspec.field(name="ResourceName")
    ids_by_numa_node: dict[str, list[str]] = msgspec.field(name="DeviceIDs")
    answer: bytes | None = msgspec.field(name="AllocResp")

    @property
    def device_ids(self) -> list[str]:
        return [each for ids in self.ids_by_numa_node.values() for each in ids]


class Saved(msgspec.Struct):
    entries: list[SavedEntry] | None = msgspec.field(default=None, name="PodDeviceEntries")
    registered: dict[str, list[str] | None] | None = msgspec.field(default=None, name="RegisteredDevices")


class _Checkpoint(msgspec.Struct):
    data: Saved = msgspec.field(name="Data")


def saved_entries(paths: Paths) -> list[SavedEntry]:
    return checkpoint(paths).entries or []


def checkpoint(paths: Paths) -> Saved:
    """The kubelet replaces the file after each container that it serves, before it asks for the next."""
    return decode(paths, read(paths))


def read(paths: Paths) -> bytes | None:
    """Only the content tells of a change, as the file's inode, size and time can all repeat."""
    try:
        return paths.checkpoint.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise _unreadable(paths, error) from error


def decode(paths: Paths, content: bytes | None) -> Saved:
    try:
        return Saved() if content is None else msgspec.json.decode(content, type=_Checkpoint).data
    except msgspec.DecodeError as error:
        raise _unreadable(paths, error) from error


def _unreadable(paths: Paths, error: Exception) -> KubeletError:
    return KubeletError(f"cannot read the kubelet's checkpoint {paths.checkpoint}: {error}")


class Kubelet:
    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._last: tuple[bytes | None, list[allocations.Entry]] = (None, [])  # one value, for threads

    def entries(self) -> list[allocations.Entry]:
        """Decodes only new content."""
        content, (known, entries) = read(self._paths), self._last
        if content != known:
            saved = decode(self._paths, content).entries or ()
            entries = [_entry(each) for each in saved if each.resource == names.SLOT]
            self._last = (content, entries)
        return list(entries)

    def listed(self) -> list[pod_views.Listed]:
        socket = self._paths.pod_resources
        try:
            reply = rpc.call(
                socket, proto.POD_RESOURCES, "List", proto.Empty(), proto.PodList, seconds=_CALL_SECONDS
            )
        except rpc.RpcError as error:
            raise KubeletError(f"the kubelet does not list its pods at {socket}: {error}") from error
        return [
            pod_views.Listed(
                key=f"{pod.namespace}/{pod.name}",
                containers=frozenset(container.name for container in pod.containers),
                device_ids=frozenset(
                    each
                    for container in pod.containers
                    for held in container.devices
                    if held.resource == names.SLOT
                    for each in held.ids
                ),
            )
            for pod in reply.pods
        ]


def _entry(saved: SavedEntry) -> allocations.Entry:
    text = proto.Answer.FromString(saved.answer or b"").annotations.get(allocations.ANNOTATION, "")
    return allocations.Entry(
        saved.uid, saved.container, frozenset(saved.device_ids), allocations.decode(text)
    )
