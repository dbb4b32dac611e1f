"""The device plugin: serves the slot to the kubelet, and registers again whenever the kubelet forgets it."""

import logging
import pathlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from agent import admission, grants, kubelet, metrics, rpc, wire
from gpuslice import names

log = logging.getLogger(__name__)

SOCKET_NAME = "gpuslice.sock"
# The kubelet keeps these IDs across reboots, so they never change. Far more than a node has containers.
SLOT_IDS = tuple(f"slot-{number}" for number in range(4096))

_REGISTER_SECONDS = 15.0
_DIAL_BACK_SECONDS = 3.0  # from registering until the kubelet follows the slots


class _Endpoint:
    """One socket, served to one run of the kubelet."""

    def __init__(self, socket: pathlib.Path, admit: admission.Admission) -> None:
        self.followed = threading.Event()
        self.dropped = threading.Event()
        self._admit = admit
        self.server = rpc.Server(
            socket,
            wire.DEVICE_PLUGIN,
            {
                "GetDevicePluginOptions": rpc.Unary(wire.Empty, lambda _: _options()),
                "ListAndWatch": rpc.Stream(wire.Empty, self._list_and_watch),
                "Allocate": rpc.Unary(wire.AllocateRequest, self._allocate),
                "PreStartContainer": rpc.Unary(wire.DeviceIds, self._pre_start),
            },
        )

    def _list_and_watch(self, _: Any, gone: threading.Event) -> Iterator[Any]:
        try:
            yield wire.DeviceList(devices=[wire.Device(id=each, health=wire.HEALTHY) for each in SLOT_IDS])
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
        except grants.Refusal as refusal:
            raise _failure(str(refusal)) from refusal
        annotations = {grants.ANNOTATION: grants.encode(grant)}
        mounts = [wire.Mount(container_path=inside, host_path=outside) for inside, outside in grant.mounts]
        answer = wire.Answer(variables=grants.variables(grant), mounts=mounts, annotations=annotations)
        return wire.AllocateResponse(containers=[answer])

    def _pre_start(self, request: Any) -> Any:
        try:
            self._admit.pre_start(list(request.ids))
        except grants.Refusal as refusal:
            raise _failure(str(refusal)) from refusal
        return wire.Empty()


class Plugin:
    def __init__(self, paths: kubelet.Paths, new_admission: Callable[[], admission.Admission]) -> None:
        self._paths = paths
        self._socket = paths.plugins / SOCKET_NAME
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
        self._endpoint = _Endpoint(self._socket, self._new_admission())
        request = wire.Registration(
            version=wire.API_VERSION, endpoint=SOCKET_NAME, resource=names.SLOT, options=_options()
        )
        try:
            socket = self._paths.registration
            rpc.call(socket, wire.REGISTRATION, "Register", request, wire.Empty, seconds=_REGISTER_SECONDS)
        except rpc.RpcError as error:
            self.stop()
            self._note(str(error))
            return
        self._registered_at = time.monotonic()
        self._problem = "it does not follow the slots"
        log.info("registered %s with the kubelet", names.SLOT)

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


def _options() -> Any:
    return wire.Options(pre_start_required=True)


def _failure(reason: str) -> rpc.RpcError:
    log.warning("failed a call from the kubelet: %s", reason)
    return rpc.RpcError(f"gpuslice: {reason}")
