"""What the kubelet tells about its pods, through the pod-resources socket and its device checkpoint."""

import pathlib
from typing import NamedTuple

import msgspec

from agent import grants, identity, rpc, wire
from gpuslice import names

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
    try:
        return msgspec.json.decode(paths.checkpoint.read_bytes(), type=_Checkpoint).data
    except FileNotFoundError:
        return Saved()
    except (OSError, msgspec.DecodeError) as error:
        raise KubeletError(f"cannot read the kubelet's checkpoint {paths.checkpoint}: {error}") from error


class Kubelet:
    def __init__(self, paths: Paths) -> None:
        self._paths = paths

    def entries(self) -> list[grants.Entry]:
        return [_entry(saved) for saved in saved_entries(self._paths) if saved.resource == names.SLOT]

    def listed(self) -> list[identity.Listed]:
        socket = self._paths.pod_resources
        try:
            reply = rpc.call(
                socket, wire.POD_RESOURCES, "List", wire.Empty(), wire.PodList, seconds=_CALL_SECONDS
            )
        except rpc.RpcError as error:
            raise KubeletError(f"the kubelet does not list its pods at {socket}: {error}") from error
        return [
            identity.Listed(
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


def _entry(saved: SavedEntry) -> grants.Entry:
    text = wire.Answer.FromString(saved.answer or b"").annotations.get(grants.ANNOTATION, "")
    return grants.Entry(saved.uid, saved.container, frozenset(saved.device_ids), grants.decode(text))
