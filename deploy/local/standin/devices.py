"""The kubelet's device manager: registration, device IDs, the checkpoint and the pod-resources list."""

import contextlib
import pathlib
import threading
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from agent.node import kubelet, proto, rpc
from gpuslice.api import objects
from gpuslice.text import units

_CALL_SECONDS = 30.0
_NO_NUMA_NODE = "-1"


class DeviceError(Exception):
    """A container cannot have its devices."""


class _Plugin(NamedTuple):
    socket: pathlib.Path
    pre_start: bool

    def call(self, method: str, request: Any, reply: Any) -> Any:
        try:
            return rpc.call(self.socket, proto.DEVICE_PLUGIN, method, request, reply, seconds=_CALL_SECONDS)
        except rpc.RpcError as error:
            raise DeviceError(f"{method} failed: {error}") from error


class Manager:
    """With `lists_inactive`, finished and rejected pods stay listed, as before Kubernetes 1.34."""

    def __init__(self, paths: kubelet.Paths, *, lists_inactive: bool = False) -> None:
        self._paths = paths
        self._lists_inactive = lists_inactive
        self._lock = threading.RLock()
        self._plugins: dict[str, _Plugin] = {}
        self._listed: dict[str, objects.Pod] = {}
        saved = kubelet.checkpoint(paths)
        self._entries = saved.entries or []
        self._devices: dict[str, dict[str, bool]] = {resource: {} for resource in saved.registered or ()}

    @contextlib.contextmanager
    def serving(self) -> Iterator["Manager"]:
        for directory in (self._paths.plugins, self._paths.pod_resources.parent):
            directory.mkdir(parents=True, exist_ok=True)
        # Losing their sockets is how plugins learn of a restart.
        for path in self._paths.plugins.iterdir():
            if path.is_socket():
                path.unlink(missing_ok=True)
        with contextlib.ExitStack() as stack:
            listing = {"List": rpc.Unary(proto.Empty, self._list)}
            stack.callback(rpc.Server(self._paths.pod_resources, proto.POD_RESOURCES, listing).stop)
            registering = {"Register": rpc.Unary(proto.Registration, self._register)}
            stack.callback(rpc.Server(self._paths.registration, proto.REGISTRATION, registering).stop)
            yield self

    def counts(self) -> dict[str, tuple[int, int]]:
        """By resource: all devices, and the healthy ones."""
        with self._lock:
            return {name: (len(health), sum(health.values())) for name, health in self._devices.items()}

    def holders(self) -> set[str]:
        with self._lock:
            return {entry.uid for entry in self._entries}

    def admit(self, pod: objects.Pod) -> None:
        """Lists the pod, then serves its containers in order. Those on record are not served again."""
        with self._lock:
            self._listed[pod.metadata.uid] = pod
        handed_on: dict[str, set[str]] = {}
        for container in (*pod.spec.init_containers, *pod.spec.containers):
            ends_first = container in pod.spec.init_containers and container.restart_policy != "Always"
            for resource in sorted(container.resources.limits.keys() & self.counts().keys()):
                spare = handed_on.setdefault(resource, set())
                ids = set(self._allocate(pod.metadata.uid, container, resource, spare))
                handed_on[resource] = spare | ids if ends_first else spare - ids

    def start(self, uid: str, container: str) -> dict[str, str]:
        """Lets the plugins check the container, and gives the variables that they answered for it."""
        variables: dict[str, str] = {}
        for entry in self._held(uid, container):
            plugin = self._plugins.get(entry.resource)
            if plugin and plugin.pre_start:
                plugin.call("PreStartContainer", proto.DeviceIds(ids=entry.device_ids), proto.Empty)
            variables |= proto.Answer.FromString(entry.answer).variables
        return variables

    def release(self, uid: str, *, deleted: bool) -> None:
        """As with the kubelet, the checkpoint keeps the pod until it is next written."""
        with self._lock:
            self._entries = [entry for entry in self._entries if entry.uid != uid]
            if deleted or not self._lists_inactive:
                self._listed.pop(uid, None)

    def _held(self, uid: str, container: str) -> list[kubelet.SavedEntry]:
        with self._lock:
            return [entry for entry in self._entries if (entry.uid, entry.container) == (uid, container)]

    def _allocate(self, uid: str, container: objects.Container, resource: str, spare: set[str]) -> list[str]:
        for entry in self._held(uid, container.name):
            if entry.resource == resource:
                return entry.device_ids
        count = int(units.parse_quantity(container.resources.limits[resource]))
        if not count:
            return []
        with self._lock:
            taken = {
                device_id
                for entry in self._entries
                if entry.resource == resource
                for device_id in entry.device_ids
            }
            free = [
                device_id
                for device_id, healthy in self._devices[resource].items()
                if healthy and device_id not in taken
            ]
        ids = [*sorted(spare), *free][:count]
        if len(ids) < count:
            raise DeviceError(f"{count} of {resource} are wanted, and {len(ids)} are free and healthy")
        request = proto.AllocateRequest(containers=[proto.DeviceIds(ids=ids)])
        answer = self._plugins[resource].call("Allocate", request, proto.AllocateResponse).containers[0]
        with self._lock:
            self._entries.append(
                kubelet.SavedEntry(
                    uid, container.name, resource, {_NO_NUMA_NODE: ids}, answer.SerializeToString()
                )
            )
            self._save()
        return ids

    def _save(self) -> None:
        registered = {resource: list(health) for resource, health in self._devices.items()}
        data = msgspec.json.encode(
            {"PodDeviceEntries": self._entries or None, "RegisteredDevices": registered}
        )
        draft = self._paths.checkpoint.with_suffix(".new")
        # The kubelet's own checksum is of a Go value, and no reader but the kubelet checks it.
        draft.write_bytes(msgspec.json.encode({"Data": msgspec.Raw(data), "Checksum": zlib.crc32(data)}))
        draft.replace(self._paths.checkpoint)

    def _register(self, request: Any) -> Any:
        if request.version != proto.API_VERSION:
            raise rpc.RpcError(f"version {request.version!r} is not served; use {proto.API_VERSION}")
        socket = self._paths.plugins / request.endpoint
        options = rpc.call(
            socket,
            proto.DEVICE_PLUGIN,
            "GetDevicePluginOptions",
            proto.Empty(),
            proto.Options,
            seconds=_CALL_SECONDS,
        )
        plugin = self._plugins[request.resource] = _Plugin(socket, options.pre_start_required)
        threading.Thread(target=self._follow, args=(request.resource, plugin), daemon=True).start()
        return proto.Empty()

    def _follow(self, resource: str, plugin: _Plugin) -> None:
        updates = rpc.follow(
            plugin.socket, proto.DEVICE_PLUGIN, "ListAndWatch", proto.Empty(), proto.DeviceList
        )
        with contextlib.suppress(rpc.RpcError):
            for update in updates:
                with self._lock:
                    self._devices[resource] = {
                        device.id: device.health == proto.HEALTHY for device in update.devices
                    }
                    self._save()
        with self._lock:
            if self._plugins[resource] is plugin:
                self._devices[resource] = dict.fromkeys(self._devices.get(resource, ()), False)

    def _list(self, _: Any) -> Any:
        reply = proto.PodList()
        with self._lock:
            for uid, pod in self._listed.items():
                listed = reply.pods.add(name=pod.metadata.name, namespace=pod.metadata.namespace)
                sidecars = [init for init in pod.spec.init_containers if init.restart_policy == "Always"]
                for container in (*sidecars, *pod.spec.containers):
                    devices = listed.containers.add(name=container.name).devices
                    for entry in self._held(uid, container.name):
                        devices.add(resource=entry.resource, ids=entry.device_ids)
        return reply
