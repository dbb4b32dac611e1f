"""The device plugin: serves a resource to the kubelet, and registers again whenever it is forgotten."""

import logging
import pathlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from msgspec import structs

from agent import metrics
from agent.model import allocations
from agent.node import kubelet, kubelet_api, rpc
from gpuslice.api import names
from gpuslice.server import logs, loops

log = logging.getLogger(__name__)

SOCKET_NAME = "gpuslice.sock"
# The kubelet keeps these IDs across reboots, so they never change. Far more than a node has containers.
SLOT_IDS = tuple(f"slot-{number}" for number in range(4096))

_OPTIONS = kubelet_api.DevicePluginOptions(pre_start_required=True)
_CHECK_SECONDS = 0.1
_WHILE_UNREGISTERED = (0.01,) * 20  # pauses; a starting kubelet admits pods soon after it listens
_REGISTER_SECONDS = 15.0
_DIAL_BACK_SECONDS = 3.0  # from registering until the kubelet calls ListAndWatch


class Resource(NamedTuple):
    name: str
    socket_name: str
    ids: Sequence[str]


SLOTS = Resource(names.SLOT, SOCKET_NAME, SLOT_IDS)
DRIVER = Resource(names.DRIVER, "gpuslice-driver.sock", tuple(f"driver-{number}" for number in range(1024)))


class Handler(Protocol):
    """Answers for one resource. Both methods raise `allocations.Refusal`."""

    def allocate(self, device_ids: Sequence[str]) -> allocations.Grant: ...

    def pre_start(self, device_ids: Sequence[str]) -> None: ...


class _Endpoint:
    """One socket, served to one run of the kubelet."""

    def __init__(self, socket: pathlib.Path, ids: Sequence[str], handler: Handler) -> None:
        self._ids = ids
        self.followed = threading.Event()
        self.dropped = threading.Event()
        self._handler = handler
        self.server = rpc.Server(
            socket,
            kubelet_api.DEVICE_PLUGIN,
            {
                "GetDevicePluginOptions": rpc.Unary(kubelet_api.Empty, lambda _: _OPTIONS),
                "ListAndWatch": rpc.Stream(kubelet_api.Empty, self._list_and_watch),
                "Allocate": rpc.Unary(kubelet_api.AllocateRequest, self._allocate),
                "PreStartContainer": rpc.Unary(kubelet_api.PreStartContainerRequest, self._pre_start),
            },
        )

    def _list_and_watch(self, _: object, gone: threading.Event) -> Iterator[kubelet_api.ListAndWatchResponse]:
        devices = [kubelet_api.Device(ID=device_id, health=kubelet_api.HEALTHY) for device_id in self._ids]
        try:
            yield kubelet_api.ListAndWatchResponse(devices=devices)
            self.followed.set()
            gone.wait()
        finally:
            self.dropped.set()

    def _allocate(self, request: kubelet_api.AllocateRequest) -> kubelet_api.AllocateResponse:
        start, timer, containers = time.perf_counter(), metrics.REFUSED, request.container_requests
        try:
            if len(containers) != 1:
                raise _failure(f"the kubelet asked for {len(containers)} containers in one call, not 1")
            response = _response(self._handler.allocate(list(containers[0].devices_ids)))
            timer = metrics.GRANTED
            return kubelet_api.AllocateResponse(container_responses=[response])
        except allocations.Refusal as refusal:
            raise _failure(str(refusal)) from refusal
        finally:
            timer.observe(time.perf_counter() - start)

    def _pre_start(self, request: kubelet_api.PreStartContainerRequest) -> kubelet_api.Empty:
        try:
            self._handler.pre_start(list(request.devices_ids))
        except allocations.Refusal as refusal:
            raise _failure(str(refusal)) from refusal
        return kubelet_api.Empty()


class Plugin:
    def __init__(
        self, paths: kubelet.Paths, new_admission: Callable[[], Handler], resource: Resource = SLOTS
    ) -> None:
        self._paths = paths
        self._resource = resource
        self._socket = paths.plugins / resource.socket_name
        self._new_admission = new_admission
        self._endpoint: _Endpoint | None = None
        self._registered_at = 0.0
        self._problem = "the kubelet has not been reached yet"
        self._problems = logs.Problems(log)

    def not_ready(self) -> str | None:
        endpoint = self._endpoint
        serving = endpoint and endpoint.followed.is_set() and not endpoint.dropped.is_set()
        return None if serving else f"not registered with the kubelet: {self._problem}"

    def keep_registered(self) -> None:
        """Call it often: a restarted kubelet rejects the new pods that it meets before the plugin is back."""
        if self._endpoint and not self._forgotten(self._endpoint):
            return
        self.stop()
        # A starting kubelet empties the directory and then listens. A socket of ours made before
        # that would be lost, and the kubelet would dial it for ten seconds while it rejects pods.
        if not rpc.listens(self._paths.registration):
            self._note(f"nothing listens at {self._paths.registration}")
            return
        self._endpoint = _Endpoint(self._socket, self._resource.ids, self._new_admission())
        request = kubelet_api.RegisterRequest(
            version=kubelet_api.API_VERSION,
            endpoint=self._socket.name,
            resource_name=self._resource.name,
            options=_OPTIONS,
        )
        socket, service = self._paths.registration, kubelet_api.REGISTRATION
        try:
            rpc.call(socket, service, "Register", request, kubelet_api.Empty, seconds=_REGISTER_SECONDS)
        except rpc.RpcError as error:
            self.stop()
            self._note(str(error))
            return
        self._registered_at = time.monotonic()
        self._problem = "it has not asked for the list of devices"
        self._problems.report(None)
        log.info("registered %s with the kubelet", self._resource.name)

    def stop(self) -> None:
        if self._endpoint:
            self._endpoint.server.stop()
            self._endpoint = None

    def _forgotten(self, endpoint: _Endpoint) -> bool:
        ignored = (
            not endpoint.followed.is_set() and time.monotonic() > self._registered_at + _DIAL_BACK_SECONDS
        )
        return ignored or endpoint.dropped.is_set() or not self._socket.exists()

    def _note(self, problem: str) -> None:
        self._problem = problem
        self._problems.report(f"waiting for the kubelet: {problem}")


class Plugins:
    """Keeps all the agent's plugins registered."""

    def __init__(self, members: Sequence[Plugin]) -> None:
        self._members = members
        self._lock = threading.Lock()  # so that none registers again after `stop`
        self.failure: rpc.RpcError | None = None  # a socket cannot be served, which no retry would cure

    def not_ready(self) -> str | None:
        return next(filter(None, (member.not_ready() for member in self._members)), None)

    def start(self, stopped: threading.Event) -> None:
        loops.Loop("registering with the kubelet", self._step, stopped, _CHECK_SECONDS).start()

    def _step(self) -> None:
        with self._lock:
            try:
                for pause in _WHILE_UNREGISTERED:
                    for member in self._members:
                        member.keep_registered()
                    if not self.not_ready():
                        break
                    time.sleep(pause)
            except rpc.RpcError as error:
                self.failure = error

    def stop(self) -> None:
        with self._lock:
            for member in self._members:
                member.stop()
            self._members = ()


def _response(grant: allocations.Grant) -> kubelet_api.ContainerAllocateResponse:
    edits = allocations.all_edits(grant)
    return kubelet_api.ContainerAllocateResponse(
        envs=dict(edits.env),
        mounts=[kubelet_api.Mount(**structs.asdict(mount)) for mount in edits.mounts],
        devices=[
            kubelet_api.DeviceSpec(**structs.asdict(device), permissions="rw") for device in edits.devices
        ],
        cdi_devices=[kubelet_api.CDIDevice(name=name) for name in edits.cdi_devices],
        annotations={allocations.ANNOTATION: allocations.encode(grant)},
    )


def _failure(reason: str) -> rpc.RpcError:
    log.warning("failed a call from the kubelet: %s", reason)
    return rpc.RpcError(f"gpuslice: {reason}")
