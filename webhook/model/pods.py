"""The fields of a new pod that admission reads.

Unlike `gpuslice.api.objects`, these tell an absent map or list (None) from an empty one, because a JSON
patch must create the former before it adds to it.
"""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import msgspec

from gpuslice.api import objects
from gpuslice.text import spelling

Quantities = dict[str, str | int | float]


class Claim(objects.Fields):
    name: str = ""
    request: str | None = None


class Resources(objects.Fields):
    limits: Quantities | None = None
    requests: Quantities | None = None
    claims: list[Claim] | None = None


class Variable(objects.Fields):
    name: str = ""
    value: str | None = None
    value_from: dict[str, Any] | None = None


class Mount(objects.Fields):
    mount_path: str = ""


class Container(objects.Fields):
    name: str = ""
    resources: Resources | None = None
    env: list[Variable] | None = None
    env_from: list[Any] | None = None
    volume_mounts: list[Mount] | None = None
    restart_policy: str | None = None
    image: str | None = None
    command: list[str | int | float] | None = None  # `gpuslice explain` reads them before the API server has
    args: list[str | int | float] | None = None

    @property
    def command_line(self) -> list[str]:
        return [str(word) for word in (*(self.command or ()), *(self.args or ()))]

    def variables(self, name: str) -> list[tuple[int, Variable]]:
        return [(index, entry) for index, entry in enumerate(self.env or ()) if entry.name == name]

    @property
    def limits(self) -> Quantities:
        return (self.resources and self.resources.limits) or {}

    @property
    def requests(self) -> Quantities:
        return (self.resources and self.resources.requests) or {}

    def amount(self, resource: str) -> str | int | float | None:
        """Its limit of a resource, or else its request."""
        return self.limits.get(resource, self.requests.get(resource))


class PodContainer(NamedTuple):
    """A container, with its role and the JSON pointer to it in its pod."""

    container: Container
    role: Literal["container", "init container", "sidecar", "ephemeral container"]
    pointer: str

    @property
    def label(self) -> str:
        return f"{self.role} {spelling.quote(self.container.name)}"


class Owner(objects.Fields):
    kind: str = ""


class Metadata(objects.Fields):
    name: str | None = None
    generate_name: str | None = None
    namespace: str | None = None
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None
    finalizers: list[str] | None = None
    owner_references: list[Owner] | None = None


class Spec(objects.Fields):
    containers: list[Container] | None = None
    init_containers: list[Container] | None = None
    ephemeral_containers: list[Container] | None = None
    scheduler_name: str | None = None
    node_name: str | None = None
    runtime_class_name: str | None = None
    affinity: dict[str, Any] | None = None
    tolerations: list[dict[str, Any]] | None = None
    resource_claims: list[objects.PodClaim] | None = None


class Pod(objects.Fields):
    metadata: Metadata | None = None
    spec: Spec = msgspec.field(default_factory=Spec)

    @property
    def annotations(self) -> dict[str, str]:
        return (self.metadata and self.metadata.annotations) or {}

    @property
    def labels(self) -> dict[str, str]:
        return (self.metadata and self.metadata.labels) or {}

    @property
    def owner_kinds(self) -> list[str]:
        return [owner.kind for owner in (self.metadata and self.metadata.owner_references) or ()]

    def members(self) -> Iterator[PodContainer]:
        """In the order in which the kubelet starts them."""
        for index, container in enumerate(self.spec.init_containers or ()):
            is_sidecar = container.restart_policy == "Always"
            pointer = f"/spec/initContainers/{index}"
            yield PodContainer(container, "sidecar" if is_sidecar else "init container", pointer)
        for index, container in enumerate(self.spec.containers or ()):
            yield PodContainer(container, "container", f"/spec/containers/{index}")
