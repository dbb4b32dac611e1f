"""The kubelet's DRA plugin. It only checks a claim: the container gets its card at Allocate, as any does."""

import logging
import threading
from collections.abc import Callable

from agent.model import allocations
from agent.node import kubelet, kubelet_api, pod_cache, rpc
from gpuslice.api import names, objects
from gpuslice.dra import resource_claims
from gpuslice.k8s import kube
from gpuslice.server import loops

log = logging.getLogger(__name__)

SOCKET_NAME = f"{names.DRA_DRIVER}-reg.sock"

_CHECK_SECONDS = 1.0
# Without an endpoint, the kubelet calls the plugin on the socket that it has found.
_INFO = kubelet_api.PluginInfo(type="DRAPlugin", name=names.DRA_DRIVER, supported_versions=["v1.DRAPlugin"])


class Plugin:
    """The kubelet finds the socket by itself, also after it restarts."""

    def __init__(self, api: kube.Client, paths: kubelet.Paths, pods: pod_cache.NodePods) -> None:
        self._api, self._pods, self._socket = api, pods, paths.plugin_registry / SOCKET_NAME
        self._server: rpc.Server | None = None
        self._lock = threading.Lock()
        self._stopped = False

    def start(self, stopped: threading.Event) -> None:
        loops.Loop("serving the DRA plugin", self._keep_serving, stopped, _CHECK_SECONDS).start()

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            if self._server:
                self._server.stop()

    def prepare(self, claim: kubelet_api.Claim) -> kubelet_api.NodePrepareResourceResponse:
        try:
            found = self._api.read(resource_claims.path(claim.namespace, claim.name), resource_claims.Claim)
            self._check(found, claim.uid)
        except (allocations.Refusal, kube.ApiError) as error:
            log.warning("did not prepare claim %s/%s: %s", claim.namespace, claim.name, error)
            return kubelet_api.NodePrepareResourceResponse(devices=[], error=f"gpuslice: {error}")
        devices = [
            kubelet_api.PreparedDevice(
                request_names=[its.request], pool_name=its.pool, device_name=its.device
            )
            for its in found.results
        ]
        return kubelet_api.NodePrepareResourceResponse(devices=devices, error="")

    def _check(self, claim: resource_claims.Claim, uid: str) -> None:
        reserved = [consumer.uid for consumer in claim.status.reserved_for]
        if claim.metadata.uid != uid or len(reserved) != 1:
            raise allocations.Refusal(
                "the claim has been made again, or is not one pod's; create the pod again"
            )
        pods: list[objects.Pod] = [pod for pod in self._pods.live() if pod.metadata.uid in reserved]
        pods = pods or [pod for pod in self._pods.current().pods if pod.metadata.uid in reserved]
        if not any(_agrees(pod, claim) for pod in pods):
            raise allocations.Refusal(
                "the claim's allocation is not its pod's placement, so gpuslice did not write it; "
                "create the pod again"
            )

    def _keep_serving(self) -> None:
        with self._lock:
            if self._stopped or (self._server and self._socket.exists()):
                return
            if self._server:
                self._server.stop()
            self._socket.parent.mkdir(exist_ok=True)
            registration = {
                "GetInfo": rpc.Unary(kubelet_api.Empty, lambda _: _INFO),
                "NotifyRegistrationStatus": rpc.Unary(kubelet_api.RegistrationStatus, _note_registration),
            }
            nothing = kubelet_api.NodePrepareResourceResponse(devices=[], error="")
            claims = {
                "NodePrepareResources": _for_each(self.prepare),
                "NodeUnprepareResources": _for_each(lambda _: nothing),
            }
            self._server = rpc.Server(
                self._socket, kubelet_api.PLUGIN_REGISTRATION, registration, (kubelet_api.DRA_PLUGIN, claims)
            )


def _agrees(pod: objects.Pod, claim: resource_claims.Claim) -> bool:
    metadata, placement = claim.metadata, allocations.placement(pod)
    made_for = metadata.annotations.get(resource_claims.POD_CLAIM_NAME)
    return placement is not None and any(
        resource_claims.are_same(
            claim.results, resource_claims.results(pod, entry.name, claim, pod.spec.node_name, placement)
        )
        for entry in pod.spec.resource_claims
        if (
            entry.resource_claim_name == metadata.name
            if entry.resource_claim_name
            else entry.name == made_for
        )
    )


def _for_each(answer: Callable[[kubelet_api.Claim], kubelet_api.NodePrepareResourceResponse]) -> rpc.Unary:
    def handle(request: kubelet_api.ClaimsRequest) -> kubelet_api.ClaimsResponse:
        answers = [kubelet_api.ClaimResponse(key=claim.uid, value=answer(claim)) for claim in request.claims]
        return kubelet_api.ClaimsResponse(claims=answers)

    return rpc.Unary(kubelet_api.ClaimsRequest, handle)


def _note_registration(status: kubelet_api.RegistrationStatus) -> kubelet_api.Empty:
    if status.plugin_registered:
        log.info("registered as the DRA driver %s", names.DRA_DRIVER)
    else:
        log.warning("the kubelet refuses the DRA driver %s: %s", names.DRA_DRIVER, status.error)
    return kubelet_api.Empty()
