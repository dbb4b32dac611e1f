"""The few fields of Kubernetes objects that gpuslice reads.

Decoding straight into these skips the rest of each object, which is many times faster and smaller
than the client's models.
"""

import datetime
from collections.abc import Mapping
from typing import Any

import msgspec

from gpuslice.api import names, records

MOST_ANNOTATION_BYTES = 256 * 2**10  # Kubernetes' limit for the keys and values of one object
REQUIRED_AFFINITY = "requiredDuringSchedulingIgnoredDuringExecution"
UNFINISHED = {"fieldSelector": "status.phase!=Succeeded,status.phase!=Failed"}


class Fields(msgspec.Struct, rename="camel"):
    pass


class Owner(Fields, gc=False):
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool = False


class Metadata(Fields):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    deletion_timestamp: str | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    finalizers: tuple[str, ...] = ()
    creation_timestamp: str | None = None
    owner_references: tuple[Owner, ...] = ()

    @property
    def controller(self) -> Owner | None:
        return next((owner for owner in self.owner_references if owner.controller), None)


class Object(Fields):
    metadata: Metadata = msgspec.field(default_factory=Metadata)

    @property
    def key(self) -> str:
        """`namespace/name`, or the name alone outside a namespace."""
        return f"{self.metadata.namespace}/{self.metadata.name}".lstrip("/")

    def record(self, kind: type[records.Record]) -> records.Record | None:
        """From the annotation that is named after it. None if that is missing or unreadable."""
        text = self.metadata.annotations.get(names.PREFIX + kind.__name__.lower())
        try:
            return records.decode(kind, text) if text else None
        except records.RecordError:
            return None


class ContainerClaim(Fields, gc=False):
    name: str = ""
    request: str = ""


class PodClaim(Fields, gc=False, omit_defaults=True):
    name: str = ""
    resource_claim_name: str = ""
    resource_claim_template_name: str = ""


class Resources(Fields):
    limits: dict[str, str] = {}
    requests: dict[str, str] = {}
    claims: tuple[ContainerClaim, ...] = ()


class Port(Fields, gc=False):
    host_port: int = 0


class Container(Fields):
    name: str
    resources: Resources = msgspec.field(default_factory=Resources)
    restart_policy: str = ""
    ports: tuple[Port, ...] = ()

    @property
    def has_slot(self) -> bool:
        """Whether the kubelet calls the agent for this container."""
        return self.resources.limits.get(names.SLOT, "0") != "0"

    @property
    def has_share(self) -> bool:
        return self.has_slot or self.resources.limits.get(names.INIT_SLOT, "0") != "0"


class _Present(Fields, gc=False):
    """An object of which only the presence matters."""


class _VolumeClaim(Fields, gc=False):
    claim_name: str = ""


class Volume(Fields, gc=False):
    persistent_volume_claim: _VolumeClaim | None = None
    ephemeral: _Present | None = None


class Toleration(Fields, gc=False, omit_defaults=True):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""
    toleration_seconds: int | None = None


class PodSpec(Fields):
    containers: list[Container] = []
    init_containers: list[Container] = []
    node_name: str = ""
    scheduler_name: str = ""
    priority: int = 0
    preemption_policy: str = ""
    termination_grace_period_seconds: int = 30
    overhead: dict[str, str] = {}
    affinity: dict[str, dict[str, Any]] = {}
    topology_spread_constraints: list[dict[str, Any]] = []
    resources: Resources = msgspec.field(default_factory=Resources)
    volumes: tuple[Volume, ...] = ()
    resource_claims: tuple[PodClaim, ...] = ()
    node_selector: dict[str, str] = {}
    tolerations: tuple[Toleration, ...] = ()
    scheduling_gates: tuple[dict[str, str], ...] = ()
    active_deadline_seconds: int | None = None

    @property
    def all_containers(self) -> list[Container]:
        """In the order in which the kubelet serves them: init containers and sidecars first."""
        return self.init_containers + self.containers

    @property
    def has_our_claims(self) -> bool:
        """The webhook leaves a pod with claims of gpuslice's alone, or with other drivers' alone."""
        return bool(self.resource_claims) and self.scheduler_name == names.CLAIMS_SCHEDULER

    @property
    def has_other_claims(self) -> bool:
        return bool(self.resource_claims) and not self.has_our_claims


class Condition(Fields):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""


class PodStatus(Fields):
    phase: str = ""
    nominated_node_name: str = ""


class Pod(Object):
    spec: PodSpec = msgspec.field(default_factory=PodSpec)
    status: PodStatus = msgspec.field(default_factory=PodStatus)

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def in_use(self) -> bool:
        """Whether it is an attach pod whose target has, or may have, the card."""
        return names.IN_USE in self.metadata.finalizers and names.HOLDER in self.metadata.labels

    @property
    def released(self) -> bool:
        """Whether its shares are free. Those of an attach pod stay taken for as long as the card is open."""
        return self.finished and not self.in_use

    @property
    def gpu_containers(self) -> list[str]:
        return [container.name for container in self.spec.all_containers if container.has_share]

    @property
    def slot_containers(self) -> list[str]:
        return [container.name for container in self.spec.all_containers if container.has_slot]


class Taint(Fields):
    key: str = ""
    effect: str = ""
    value: str = ""


class NodeSpec(Fields):
    taints: list[Taint] = []
    unschedulable: bool = False


class NodeStatus(Fields):
    allocatable: dict[str, str] = {}
    capacity: dict[str, str] = {}


class Node(Object):
    spec: NodeSpec = msgspec.field(default_factory=NodeSpec)
    status: NodeStatus = msgspec.field(default_factory=NodeStatus)


class ConfigMap(Object):
    data: dict[str, str] = {}


def seconds(timestamp: str) -> float:
    """Since 1970, or 0 for a text that is no time."""
    try:
        return datetime.datetime.fromisoformat(timestamp).timestamp()
    except ValueError:
        return 0


def annotation_bytes(annotations: Mapping[str, str | None]) -> int:
    return sum(len(f"{key}{value}".encode()) for key, value in annotations.items() if value is not None)
