"""The fields of ResourceClaims and their templates that gpuslice reads and writes."""

import hashlib
import re
import urllib.parse
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from gpuslice.api import names, objects, records
from gpuslice.text import units

API = "/apis/resource.k8s.io/v1"
FINALIZER = "resource.kubernetes.io/delete-protection"  # with it, Kubernetes frees the claim after its pod
POD_CLAIM_NAME = "resource.kubernetes.io/pod-claim-name"  # on a claim that was made from a template
FIELD_MANAGER = "gpuslice"  # the chart's admission policy lets no other allocate

_LONGEST_NAME = 63


class _Capacity(objects.Fields):
    requests: dict[str, str | int | float] = msgspec.field(default_factory=dict)


class _Expression(objects.Fields):
    expression: str = ""


class _Selector(objects.Fields):
    cel: _Expression = msgspec.field(default_factory=_Expression)


class Exactly(objects.Fields):
    device_class_name: str = ""
    allocation_mode: str = ""
    count: int | None = None
    admin_access: bool | None = None
    selectors: tuple[_Selector, ...] = ()
    capacity: _Capacity | None = None


class DeviceRequest(objects.Fields):
    name: str = ""
    exactly: Exactly | None = None
    first_available: tuple[Exactly, ...] = ()

    @property
    def is_ours(self) -> bool:
        return any(
            its and its.device_class_name == names.DRA_DRIVER for its in (self.exactly, *self.first_available)
        )


class Constraint(objects.Fields):
    requests: tuple[str, ...] = ()
    match_attribute: str = ""
    distinct_attribute: str = ""


class _Opaque(objects.Fields):
    driver: str = ""


class _Config(objects.Fields):
    opaque: _Opaque = msgspec.field(default_factory=_Opaque)


class Devices(objects.Fields):
    requests: tuple[DeviceRequest, ...] = ()
    constraints: tuple[Constraint, ...] = ()
    config: tuple[_Config, ...] = ()


class Spec(objects.Fields):
    devices: Devices = msgspec.field(default_factory=Devices)


class Result(objects.Fields, omit_defaults=True):
    request: str
    driver: str
    pool: str
    device: str
    share_id: str = msgspec.field(default="", name="shareID")  # this and the next need the feature gate
    consumed_capacity: dict[str, str] = msgspec.field(default_factory=dict)


class _Results(objects.Fields):
    results: tuple[Result, ...] = ()


class Allocation(objects.Fields):
    devices: _Results = msgspec.field(default_factory=_Results)


class Consumer(objects.Fields):
    resource: str = ""
    name: str = ""
    uid: str = ""


class _Status(objects.Fields):
    allocation: Allocation | None = None
    reserved_for: tuple[Consumer, ...] = ()


class Claim(objects.Object):
    spec: Spec = msgspec.field(default_factory=Spec)
    status: _Status = msgspec.field(default_factory=_Status)

    @property
    def is_ours(self) -> bool:
        return any(request.is_ours for request in self.spec.devices.requests)

    @property
    def results(self) -> Sequence[Result]:
        allocation = self.status.allocation or Allocation()
        return [result for result in allocation.devices.results if result.driver == names.DRA_DRIVER]


class Template(objects.Object):
    spec: Claim = msgspec.field(default_factory=Claim)  # its `metadata` and `spec` become a claim's


def path(namespace: str, name: str, resource: str = "resourceclaims") -> str:
    namespace, name = (urllib.parse.quote(part, safe="") for part in (namespace, name))
    return f"{API}/namespaces/{namespace}/{resource}/{name}"


def device_name(card_uuid: str) -> str:
    """A device's name must be a DNS label. For NVIDIA's UUIDs it is the UUID in lower case."""
    name = re.sub(r"[^a-z0-9]+", "-", card_uuid.lower()).strip("-")
    if name == card_uuid.lower() and len(name) <= _LONGEST_NAME:
        return name
    return f"{name[:50]}-{hashlib.sha256(card_uuid.encode()).hexdigest()[:10]}".lstrip("-")


def users(pod: objects.Pod, entry: str, claim: Claim) -> Iterator[tuple[str, str]]:
    """Each request that a container names, with that container. `entry` is the pod's name for the claim."""
    for request in claim.spec.devices.requests:
        for container in pod.spec.all_containers:
            if any(
                use.name == entry and use.request in ("", request.name) for use in container.resources.claims
            ):
                yield request.name, container.name


def results(
    pod: objects.Pod, entry: str, claim: Claim, node: str, placement: records.Placement
) -> list[Result]:
    """The placement, in the claim's words."""
    return [
        Result(
            request,
            names.DRA_DRIVER,
            node,
            device_name(share.uuid),
            str(uuid.uuid5(uuid.NAMESPACE_URL, f"{claim.metadata.uid}/{request}/{share.uuid}")),
            {"memory": units.format_mib(share.memory_mib), "core": str(share.core)},
        )
        for request, container in users(pod, entry, claim)
        for share in placement.containers.get(container, ())
    ]


def are_same(stored: Sequence[Result], wanted: Sequence[Result]) -> bool:
    """Without the feature gate, the API server keeps no amounts, and only the cards can be compared."""

    def amounts(capacity: Mapping[str, str]) -> dict[str, object]:
        return {name: units.parse_quantity(text) for name, text in capacity.items()}

    return len(stored) == len(wanted) and all(
        (one.request, one.pool, one.device) == (other.request, other.pool, other.device)
        and amounts(one.consumed_capacity) in ({}, amounts(other.consumed_capacity))
        for one, other in zip(stored, wanted, strict=True)
    )


def status(pod: objects.Metadata, node: str, allocated: Sequence[Result]) -> dict[str, Any]:
    on_node = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    return {
        "allocation": {"devices": {"results": allocated}, "nodeSelector": {"nodeSelectorTerms": [on_node]}},
        "reservedFor": [Consumer("pods", pod.name, pod.uid)],
    }
