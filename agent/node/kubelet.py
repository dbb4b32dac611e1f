"""What the kubelet tells about its pods, through the pod-resources socket and its device checkpoint."""

import copy
import functools
import pathlib
from typing import NamedTuple

import msgspec

from agent.model import allocations, pod_views
from agent.node import kubelet_api, rpc
from gpuslice import errors
from gpuslice.api import names

_CALL_SECONDS = 3.0


class KubeletError(errors.UserError):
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
    def plugin_registry(self) -> pathlib.Path:
        return self.root / "plugins_registry"

    @property
    def pod_resources(self) -> pathlib.Path:
        return self.root / "pod-resources" / "kubelet.sock"


class SavedEntry(msgspec.Struct, dict=True):
    """The devices of one resource that one container was given."""

    uid: str = msgspec.field(name="PodUID")
    container: str = msgspec.field(name="ContainerName")
    resource: str = msgspec.field(name="ResourceName")
    ids_by_numa_node: dict[str, list[str]] = msgspec.field(name="DeviceIDs")
    answer: bytes | None = msgspec.field(name="AllocResp")

    @property
    def device_ids(self) -> list[str]:
        return [device_id for ids in self.ids_by_numa_node.values() for device_id in ids]

    @functools.cached_property
    def variables(self) -> dict[str, str]:
        return dict(kubelet_api.ContainerAllocateResponse.FromString(self.answer or b"").envs)

    @functools.cached_property
    def with_grant(self) -> allocations.Entry:
        answer = kubelet_api.ContainerAllocateResponse.FromString(self.answer or b"")
        grant = allocations.decode(answer.annotations.get(allocations.ANNOTATION, ""))
        return allocations.Entry(self.uid, self.container, frozenset(self.device_ids), grant)


class Saved(msgspec.Struct):
    entries: list[SavedEntry] | None = msgspec.field(default=None, name="PodDeviceEntries")
    registered: dict[str, list[str] | None] | None = msgspec.field(default=None, name="RegisteredDevices")


class _Checkpoint(msgspec.Struct):
    data: Saved = msgspec.field(name="Data")


def checkpoint(paths: Paths) -> Saved:
    """The kubelet replaces the file after each container that it serves, before it asks for the next."""
    try:
        saved = _decode(paths.checkpoint.read_bytes())
    except FileNotFoundError:
        return Saved()
    except (OSError, msgspec.DecodeError) as error:
        raise KubeletError(f"cannot read the kubelet's checkpoint {paths.checkpoint}: {error}") from error
    return Saved(copy.copy(saved.entries), copy.copy(saved.registered))  # which the caller may change


@functools.lru_cache(maxsize=1)
def _decode(content: bytes) -> Saved:
    """Cached by content, because a new file can have the same inode, size and time as the old."""
    return msgspec.json.decode(content, type=_Checkpoint).data


def saved_entries(paths: Paths) -> list[SavedEntry]:
    return checkpoint(paths).entries or []


class Kubelet:
    def __init__(self, paths: Paths) -> None:
        self._paths = paths

    def entries(self) -> list[allocations.Entry]:
        """The containers that gpuslice has served."""
        return [saved.with_grant for saved in saved_entries(self._paths) if saved.resource == names.SLOT]

    def listed(self) -> list[pod_views.Listed]:
        socket, service = self._paths.pod_resources, kubelet_api.POD_RESOURCES
        request, kind = kubelet_api.Empty(), kubelet_api.ListPodResourcesResponse
        try:
            reply = rpc.call(socket, service, "List", request, kind, seconds=_CALL_SECONDS)
        except rpc.RpcError as error:
            raise KubeletError(f"the kubelet does not list its pods at {socket}: {error}") from error
        return [
            pod_views.Listed(
                key=f"{pod.namespace}/{pod.name}",
                containers=frozenset(container.name for container in pod.containers),
                device_ids=frozenset(
                    device_id
                    for container in pod.containers
                    for devices in container.devices
                    if devices.resource_name == names.SLOT
                    for device_id in devices.device_ids
                ),
            )
            for pod in reply.pod_resources
        ]
