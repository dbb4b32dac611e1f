"""Writes a pod's placement into its ResourceClaims, before the Binding. The ledger reads no claim."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, MutableMapping

import cachetools

from extender.framework import pod_info
from extender.scheduler import cycle
from gpuslice.api import gangs, objects, records
from gpuslice.dra import device_requests, resource_claims
from gpuslice.k8s import informer, kube
from gpuslice.text import spelling

# A claim from a template comes a moment after its pod. Refusing the pod for that would cost it a backoff.
_PATIENCE_SECONDS = 5.0
_MOST_WAITING, _WAITING_SECONDS = 20_000, 600
_MEMBER_SECONDS = 60
_AS_US = {"fieldManager": resource_claims.FIELD_MANAGER}

Claim = resource_claims.Claim
_Key = tuple[str, str]  # a namespace and a claim's name, or a pod's UID and its own name for the claim


class _Missing(cycle.Refusal):
    pass


class Allocator:
    """Thread-safe. `step_aside` is called by a request that will wait."""

    def __init__(self, api: kube.Client, step_aside: Callable[[], None] = lambda: None) -> None:
        self._api, self._step_aside = api, step_aside
        self._changed = threading.Condition()
        self._claims: dict[_Key, Claim] = {}
        self._keys: dict[str, list[_Key]] = {}  # by the claim's UID
        self._waiting: MutableMapping[str, objects.Pod] = cachetools.TTLCache(_MOST_WAITING, _WAITING_SECONDS)
        # By a claim's UID, the member of a gang that asked for it first.
        self._members: MutableMapping[str, objects.Metadata] = cachetools.TTLCache(
            _MOST_WAITING, _MEMBER_SECONDS
        )
        self._version = self._woken_at = 0
        self.watch = informer.Watch(api, f"{resource_claims.API}/resourceclaims", Claim, self)

    def put(self, claim: Claim, /) -> None:
        if not claim.is_ours:
            return
        metadata, owner = claim.metadata, claim.metadata.controller
        keys = [(metadata.namespace, metadata.name)]
        if owner and (entry := metadata.annotations.get(resource_claims.POD_CLAIM_NAME)):
            keys.append((owner.uid, entry))
        with self._changed:
            self._keys[metadata.uid] = keys
            self._claims |= dict.fromkeys(keys, claim)
            self._version += 1
            self._changed.notify_all()

    def remove(self, claim: objects.Object, /) -> None:
        with self._changed:
            for key in self._keys.pop(claim.metadata.uid, ()):
                if key in self._claims and self._claims[key].metadata.uid == claim.metadata.uid:
                    del self._claims[key]

    def obstacle(self, pod: objects.Pod) -> str | None:
        """For filter: why the pod's claims cannot be allocated, whatever the node."""
        uid = pod.metadata.uid
        with self._changed:
            try:
                self._check_alone_in_gang(pod, self._claims_of(pod))
            except cycle.Refusal as refusal:
                age = time.time() - objects.seconds(pod.metadata.creation_timestamp or "")
                is_coming = isinstance(refusal, _Missing) and age < _PATIENCE_SECONDS
                if not is_coming or gangs.of(pod.metadata):  # the bind of a gang's member must not fail
                    self._waiting[uid] = pod
                    return str(refusal)
            self._waiting.pop(uid, None)
        return None

    def pods_to_wake(self) -> Iterator[objects.Pod]:
        """kube-scheduler does not follow the claims of these pods."""
        with self._changed:
            waiting = list(self._waiting.values()) if self._woken_at != self._version else []
            self._woken_at = self._version
        return (pod for pod in waiting if not self.obstacle(pod))

    def wait_for_claims(self, pod: objects.Pod) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        with self._changed:
            while time.monotonic() < deadline:
                try:
                    self._claims_of(pod)
                except _Missing:
                    self._step_aside()
                    self._changed.wait(deadline - time.monotonic())
                except cycle.Refusal:
                    return
                else:
                    return

    def allocate(self, pod: objects.Pod, choice: pod_info.Choice) -> None:
        """Raises `Refusal`. Each write is on condition that the claim has not changed."""
        with self._changed:
            claims = self._claims_of(pod)
        for entry, claim in claims.items():
            path = resource_claims.path(claim.metadata.namespace, claim.metadata.name)
            try:
                with contextlib.suppress(_Stale):
                    self._write(path, pod, entry, claim, choice)
                    continue
                latest = self._api.read(path, Claim)
                self._write(path, pod, entry, _checked(pod, entry, latest), choice)
            except (kube.ApiError, _Stale) as error:
                raise cycle.Refusal(f"{_label(claim)} cannot be allocated: {error}") from error

    def _write(self, path: str, pod: objects.Pod, entry: str, claim: Claim, choice: pod_info.Choice) -> None:
        version = claim.metadata.resource_version

        def patch(part: str, metadata: dict[str, object], **body: object) -> None:
            nonlocal version
            try:
                body["metadata"] = {"resourceVersion": version, **metadata}
                version = self._api.patch(path + part, body, _AS_US)["metadata"]["resourceVersion"]
            except kube.ApiError as error:
                raise _Stale(str(error)) if error.status == 409 else error from None

        wanted = resource_claims.results(pod, entry, claim, *choice)
        # An earlier try may have got this far, and an allocation cannot be changed, only cleared.
        if claim.status.allocation and not resource_claims.are_same(claim.results, wanted):
            self._check_unbound(pod)
            patch("/status", {}, status={"allocation": None, "reservedFor": None})
        if resource_claims.FINALIZER not in claim.metadata.finalizers:
            patch("", {"finalizers": [*claim.metadata.finalizers, resource_claims.FINALIZER]})
        patch("/status", {}, status=resource_claims.status(pod.metadata, choice.node, wanted))

    def _check_alone_in_gang(self, pod: objects.Pod, claims: dict[str, Claim]) -> None:
        """Only one member's bind could succeed, and the gang would be bound in part."""
        for claim in claims.values() if gangs.of(pod.metadata) else ():
            first = self._members.setdefault(claim.metadata.uid, pod.metadata)
            if first.name != pod.metadata.name:
                raise cycle.Refusal(
                    f"{_label(claim)} is also named by pod {first.name}, and serves one pod at a time; "
                    "give a gang a ResourceClaimTemplate"
                )
            self._members[claim.metadata.uid] = first

    def _check_unbound(self, pod: objects.Pod) -> None:
        live = self._api.find(kube.pod_path(pod.metadata), objects.Pod)
        if not live or live.metadata.uid != pod.metadata.uid or live.spec.node_name:
            raise cycle.Refusal("the pod is already bound or gone")

    def _claims_of(self, pod: objects.Pod) -> dict[str, Claim]:
        """By the pod's name for each. Raises `Refusal`."""
        found, metadata = {}, pod.metadata
        for entry in pod.spec.resource_claims:
            named, template = entry.resource_claim_name, spelling.quote(entry.resource_claim_template_name)
            if claim := self._claims.get(
                (metadata.namespace, named) if named else (metadata.uid, entry.name)
            ):
                found[entry.name] = _checked(pod, entry.name, claim)
            elif named:
                raise _Missing(
                    f"ResourceClaim {spelling.quote(named)} is gone, or is not gpuslice's; create it"
                )
            else:
                raise _Missing(
                    f"Kubernetes has made no ResourceClaim of template {template}; see the pod's Events"
                )
        return found


class _Stale(Exception):
    """The watch is behind."""


def _label(claim: Claim) -> str:
    return f"ResourceClaim {spelling.quote(claim.metadata.name)}"


def _checked(pod: objects.Pod, entry: str, claim: Claim) -> Claim:
    """A claim may have been made again with other amounts since the webhook read it."""
    if claim.metadata.deletion_timestamp:
        raise cycle.Refusal(f"{_label(claim)} is being deleted; create it again")
    for other in claim.status.reserved_for:
        if other.uid != pod.metadata.uid:
            raise cycle.Refusal(
                f"{_label(claim)} is in use by pod {other.name}, and serves one pod at a time; "
                "wait for that to end, or use a ResourceClaimTemplate"
            )
    try:
        requests = device_requests.read(claim)
    except device_requests.ClaimError as error:
        raise cycle.Refusal(f"{_label(claim)}: {error}") from error
    intent, users = (
        pod.record(records.Intent) or records.Intent({}),
        list(resource_claims.users(pod, entry, claim)),
    )
    if [name for name, _ in users] != list(requests) or not all(
        requests[name].is_met_by(intent.containers.get(container, ()), intent) for name, container in users
    ):
        raise cycle.Refusal(
            f"{_label(claim)} is not the one that the pod was created with; create the pod again"
        )
    return claim
