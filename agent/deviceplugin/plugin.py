"""The device plugin: serves a resource to the kubelet, and registers again whenever it is forgotten."""

import logging
import pathlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import msgspec

from agent import metrics
from agent.model import allocations
from agent.node import kubelet, proto, rpc
from gpuslice.api import names

log = logging.getLogger(__name__)

SOCKET_NAME = "gpuslice.sock"
# The kubelet keeps these IDs across reboots, so they never change. Far more than a node has containers.
SLOT_IDS = tuple(f"slot-{number}" for number in range(4096))

_REGISTER_SECONDS = 15.0
_DIAL_BACK_SECONDS = 3.0  # from registering until the kubelet follows the slots


class Resource(NamedTuple):
    name: str
    socket_name: str
    ids: Sequence[str]


SLOTS = Resource(names.SLOT, SOCKET_NAME, SLOT_IDS)
DRIVER = Resource(names.DRIVER, "gpuslice-driver.sock", tuple(f"driver-{number}" for number in range(1024)))


class Admitter(Protocol):
    """Both raise `grants.Refusal`."""

    def allocate(self, device_ids: Sequence[str]) -> allocations.Grant: ...

    def pre_start(self, device_ids: Sequence[str]) -> None: ...


class _Endpoint:
    """One socket, served to one run of the kubelet."""

    def __init__(self, socket: pathlib.Path, ids: Sequence[str], admit: Admitter) -> None:
        self._ids = ids
        self.followed = threading.Event()
        self.dropped = threading.Event()
        self._admit = admit
        self.server = rpc.Server(
            socket,
            proto.DEVICE_PLUGIN,
            {
                "GetDevicePluginOptions": rpc.Unary(proto.Empty, lambda _: _options()),
                "ListAndWatch": rpc.Stream(proto.Empty, self._list_and_watch),
                "Allocate": rpc.Unary(proto.AllocateRequest, self._allocate),
                "PreStartContainer": rpc.Unary(proto.DeviceIds, self._pre_start),
            },
        )

    def _list_and_watch(self, _: Any, gone: threading.Event) -> Iterator[Any]:
        try:
            yield proto.DeviceList(
                devices=[proto.Device(id=each, health=proto.HEALTHY) for each in self._ids]
            )
            self.followed.set()
            gone.wait()
        finally:
            self.dropped.set()

    def _allocate(self, request: Any) -> Any:
        start, timer = time.perf_counter(), metrics.REFUSED
        try:
            answer = self._answer(request)
            timer = metrics.GRANTED
            return answer
        finally:
            timer.observe(time.perf_counter() - start)

    def _answer(self, request: Any) -> Any:
        if len(request.containers) != 1:
            raise _failure(f"the kubelet asked for {len(request.containers)} containers in one call, not 1")
        try:
            grant = self._admit.allocate(list(request.containers[0].ids))
        except allocations.Refusal as refusal:
            raise _failure(str(refusal)) from refusal
        edits = allocations.all_edits(grant)
        answer = proto.Answer(
            variables=dict(edits.env),
            mounts=[msgspec.structs.asdict(each) for each in edits.mounts],
            devices=[{**msgspec.structs.asdict(each), "permissions": "rw"} for each in edits.devices],
            cdi_devices=[{"name": name} for name in edits.cdi_devices],
            annotations={allocations.ANNOTATION: allocations.encode(grant)},
        )
        return proto.AllocateResponse(containers=[answer])

    def _pre_start(self, request: Any) -> Any:
        try:
            self._admit.pre_start(list(request.ids))
        except allocations.Refusal as refusal:
            raise _failure(str(refusal)) from refusal
        return proto.Empty()


class Plugin:
    def __init__(
        self, paths: kubelet.Paths, new_admission: Callable[[], Admitter], resource: Resource = SLOTS
    ) -> None:
        self._paths = paths
        self._resource = resource
        self._socket = paths.plugins / resource.socket_name
        self._new_admission = new_admission
        self._endpoint: _Endpoint | None = None
        self._registered_at = 0.0
        self._problem = "the kubelet has not been reached yet"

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
        request = proto.Registration(
            version=proto.API_VERSION,
            endpoint=self._socket.name,
            resource=self._resource.name,
            options=_options(),
        )
        try:
            socket = self._paths.registration
            rpc.call(socket, proto.REGISTRATION, "Register", request, proto.Empty, seconds=_REGISTER_SECONDS)
        except rpc.RpcError as error:
            self.stop()
            self._note(str(error))
            return
        self._registered_at = time.monotonic()
        self._problem = "it does not follow the slots"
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
        if problem != self._problem:
            log.warning("waiting for the kubelet: %s", problem)
        self._problem = problem


class Plugins(NamedTuple):
    members: Sequence[Plugin]

    def not_ready(self) -> str | None:
        return next(filter(None, (member.not_ready() for member in self.members)), None)

    def keep_registered(self) -> None:
        for member in self.members:
            member.keep_registered()

    def stop(self) -> None:
        for member in self.members:
            member.stop()


def _options() -> Any:
    return proto.Options(pre_start_required=True)


def _failure(reason: str) -> rpc.RpcError:
    log.warning("failed a call from the kubelet: %s", reason)
    return rpc.RpcError(f"gpuslice: {reason}")
