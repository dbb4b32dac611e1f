"""What a policy may say. Users store these documents, so a field never changes its name or meaning."""

import re
from typing import Annotated, Literal, get_args

import msgspec

from gpuslice.api import names, records, selection
from gpuslice.text import spelling, units
from policies.api import validation

API_VERSION = "gpuslice.io/v1"

Word = Annotated[str, msgspec.Meta(min_length=1, max_length=253)]
Labels = dict[str, str]
# Written as a quantity such as 20Gi, and held in MiB.
Size = Annotated[int, msgspec.Meta(ge=0, le=records.MAX_MIB, extra_json_schema={"unit": "MiB"})]
# Written like 30s or 5m.
Seconds = Annotated[int, msgspec.Meta(ge=0, extra_json_schema={"unit": "s"})]
# Written like 10% or as a size, and held as `10%` or `256Mi`.
Margin = Annotated[str, msgspec.Meta(extra_json_schema={"unit": "margin"})]
# Written like 5%.
Percentage = Annotated[int, msgspec.Meta(extra_json_schema={"unit": "%"})]
Count = Annotated[int, msgspec.Meta(ge=0)]
Factor = Annotated[float, msgspec.Meta(ge=1, le=100)]
DialectName = Literal[
    "gpushare",
    "elastic-gpu",
    "nano-gpu",
    "hami",
    "volcano-vgpu",
    "volcano-gpu-share",
    "kai",
    "koordinator",
    "gpu-manager",
]
DialectResource = Literal[
    "aliyun.com/gpu-mem",
    "elasticgpu.io/gpu-core",
    "elasticgpu.io/gpu-memory",
    "elasticgpu.com/gpu-core",
    "elasticgpu.com/gpu-memory",
    "elasticgpu.com/gpu-percent",
    "elastic-gpu/gpu-percent",
    "nano-gpu/gpu-percent",
    "nano-gpu.io/gpu-core",
    "nano-gpu.io/gpu-memory",
    "nvidia.com/gpu",
    "nvidia.com/gpumem",
    "nvidia.com/gpumem-percentage",
    "nvidia.com/gpucores",
    "nvidia.com/priority",
    "volcano.sh/vgpu-number",
    "volcano.sh/vgpu-memory",
    "volcano.sh/vgpu-memory-percentage",
    "volcano.sh/vgpu-cores",
    "volcano.sh/gpu-memory",
    "volcano.sh/gpu-number",
    "koordinator.sh/gpu.shared",
    "koordinator.sh/gpu-memory",
    "koordinator.sh/gpu-memory-ratio",
    "koordinator.sh/gpu-core",
    "koordinator.sh/gpu",
    "tencent.com/vcuda-core",
    "tencent.com/vcuda-memory",
]

_EXTENDED_RESOURCE = re.compile(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?/[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?", re.ASCII)


def _doc(description: str) -> msgspec.Meta:
    return msgspec.Meta(description=description)


_Name = Annotated[Word, _doc("Unique among the documents of this kind.")]
_Priority = Annotated[int, _doc("The higher wins. Equal priorities go by name.")]
_Models = Annotated[tuple[Word, ...], _doc("Card models, by whole words: A10 is NVIDIA A10 and not A100.")]


class Section(msgspec.Struct, frozen=True, kw_only=True, rename="camel", forbid_unknown_fields=True):
    pass


class PodMatch(Section, frozen=True):
    """Which pods a policy is about. All given conditions must hold; with none, it is about every pod."""

    namespaces: Annotated[tuple[Word, ...], _doc("Names of namespaces, without wildcards.")] = ()
    namespace_labels: Annotated[Labels, _doc("Labels that the pod's namespace must all have.")] = {}
    pod_labels: Annotated[Labels, _doc("Labels that the pod must all have.")] = {}

    def __post_init__(self) -> None:
        validation.namespaces(self.namespaces)
        validation.labels(self.namespace_labels)
        validation.labels(self.pod_labels)


class Require(Section, frozen=True):
    """Which cards the pods may get."""

    models: _Models = ()
    exclude_models: Annotated[tuple[Word, ...], _doc("Never cards of these models.")] = ()
    uuids: Annotated[tuple[Word, ...], _doc("Only the cards with these UUIDs.")] = ()
    exclude_uuids: Annotated[tuple[Word, ...], _doc("Never the cards with these UUIDs.")] = ()
    min_memory: Annotated[Size, _doc("Only cards with at least this much after the reserve.")] = 0
    max_memory: Annotated[
        Size, _doc("Only cards with at most this much after the reserve. 0 is no bound.")
    ] = 0
    level: Annotated[
        records.Level | None, _doc("Only cards with this enforcement level. `hard` is driver or preload.")
    ] = None

    def __post_init__(self) -> None:
        validation.models((*self.models, *self.exclude_models))
        validation.uuids((*self.uuids, *self.exclude_uuids))
        if 0 < self.max_memory < self.min_memory:
            raise ValueError(
                f"minMemory {units.format_mib(self.min_memory)} is above maxMemory "
                f"{units.format_mib(self.max_memory)}, so no card could match; swap them"
            )
        excluded = set(map(selection.uuid_key, self.exclude_uuids))
        for both in (
            *(model for model in self.models if not selection.accepts_model(self.selector, model)),
            *(uuid for uuid in self.uuids if selection.uuid_key(uuid) in excluded),
        ):
            raise ValueError(f"{spelling.quote(both)} is both required and excluded; keep one")

    @property
    def selector(self) -> records.Selector:
        lists = (self.models, self.exclude_models, self.uuids, self.exclude_uuids)
        return records.Selector(*lists, self.min_memory, self.max_memory, self.level or "")


class Defaults(Section, frozen=True):
    """For a container that asks for a GPU and leaves this out."""

    core: Annotated[records.Percent | None, _doc("Compute in percent, where 100 is one card.")] = None


class Limits(Section, frozen=True):
    """The most that one container may ask for."""

    memory: Annotated[Size | None, _doc("Card memory, such as 20Gi.")] = None
    core: Annotated[Count | None, _doc("Compute in percent, where 100 is one card.")] = None
    cards: Annotated[Count | None, _doc("The number of cards.")] = None


class Quota(Section, frozen=True):
    """The most that one namespace may be granted at a time. Further pods wait."""

    memory: Annotated[Size | None, _doc("Card memory, such as 20Gi.")] = None
    core: Annotated[Count | None, _doc("Compute in percent, where 100 is one card.")] = None


IDLE_BELOW = 5


class Idle(Section, frozen=True):
    """What happens to a share whose compute is hardly used. What cannot be measured is never idle."""

    for_: Annotated[Seconds, _doc("How long it must be idle, such as 2h.")] = msgspec.field(name="for")
    below: Annotated[
        Percentage, _doc("Of its share of compute, or of the card if it has none. The default is 5%.")
    ] = IDLE_BELOW
    action: Annotated[
        Literal["report", "evict"],
        _doc("`evict` warns the pod first, and detaches an attached share. The default is report."),
    ] = "report"

    def __post_init__(self) -> None:
        if not self.for_:
            raise ValueError("`for` is 0, so every pod would be idle as it starts; write a time such as 2h")


class PlacementPolicy(Section, frozen=True):
    """Rules about pods. Of those that match a pod, the highest priority wins, then the first name."""

    name: _Name
    priority: _Priority = 0
    match: PodMatch = PodMatch()
    require: Require = Require()
    strategy: Annotated[
        records.Strategy | None, _doc("How nodes and cards are chosen. It overrides the pod's own choice.")
    ] = None
    containers: Annotated[
        records.Arrangement, _doc("Whether a pod's containers share cards. `any` leaves it to the pod.")
    ] = "any"
    defaults: Defaults = Defaults()
    limits: Limits = Limits()
    quota: Quota = Quota()
    cpu_only_pods: Annotated[
        bool, _doc("Also place matching pods that ask for no GPU, so that they strand no cards.")
    ] = False
    enforce: Annotated[
        Literal["report", "evict"],
        _doc("What happens to a pod that uses more memory than it was granted. The default is report."),
    ] = "report"
    tolerance: Annotated[
        Margin, _doc("How far over its share a container may be, such as 10% or 256Mi. The default is 5%.")
    ] = "5%"
    grace: Annotated[
        Seconds,
        _doc("How long a container may be over before it is evicted, such as 30s. The default is 10s."),
    ] = 10
    replicas: Annotated[
        records.Replicas, _doc("Whether the pods of one workload share cards. A pod may ask for stricter.")
    ] = "any"
    idle: Idle | None = None

    def __post_init__(self) -> None:
        if self.limits.core is not None and (self.defaults.core or 0) > self.limits.core:
            raise ValueError(
                f"defaults.core {self.defaults.core} is above limits.core {self.limits.core}, "
                "so the default would be refused; lower it"
            )

    def tolerance_mib(self, granted_mib: int) -> int:
        if self.tolerance.endswith("%"):
            return int(granted_mib * units.parse_quantity(self.tolerance[:-1]) / 100)
        return units.parse_quantity(self.tolerance) // units.MIB


class CardMatch(Section, frozen=True):
    """Which cards a policy is about. All given conditions must hold; with none, it is about every card."""

    node_labels: Annotated[Labels, _doc("Labels that the card's node must all have.")] = {}
    models: _Models = ()
    uuids: Annotated[tuple[Word, ...], _doc("Only the cards with these UUIDs.")] = ()

    def __post_init__(self) -> None:
        validation.labels(self.node_labels)
        validation.models(self.models)
        validation.uuids(self.uuids)


class Overcommit(Section, frozen=True):
    """How many times over a card may be granted."""

    memory: Annotated[Factor | None, _doc("1.5 grants one and a half times the card's memory.")] = None
    core: Annotated[Factor | None, _doc("2 grants twice the card's compute.")] = None


class CardPolicy(Section, frozen=True):
    """Rules about cards. Each field comes from the highest-ranked matching policy that sets it."""

    name: _Name
    priority: _Priority = 0
    match: CardMatch = CardMatch()
    reserve: Annotated[Size | None, _doc("Memory of each card that is never granted, such as 512Mi.")] = None
    overcommit: Overcommit = Overcommit()
    max_containers: Annotated[
        Annotated[int, msgspec.Meta(ge=1, le=1024)] | None,
        _doc("The most containers on one card. The default is 32."),
    ] = None
    one_namespace: Annotated[bool | None, _doc("A card serves one namespace at a time.")] = None
    withdraw: Annotated[tuple[Word, ...], _doc("UUIDs of cards that take no new pods.")] = ()
    mps: Annotated[
        bool | None, _doc("Run an MPS daemon on the card, which caps each process's compute and memory.")
    ] = None
    on_unhealthy: Annotated[
        Literal["report", "evict"] | None,
        _doc("What happens to the pods of a card that has failed. The default is report."),
    ] = None

    def __post_init__(self) -> None:
        validation.uuids(self.withdraw)


class QueueMatch(Section, frozen=True):
    """Whose pods a queue has. All given conditions must hold; with none, it has every namespace."""

    namespaces: Annotated[tuple[Word, ...], _doc("Names of namespaces, without wildcards.")] = ()
    namespace_labels: Annotated[Labels, _doc("Labels that the namespace must all have.")] = {}

    def __post_init__(self) -> None:
        validation.namespaces(self.namespaces)
        validation.labels(self.namespace_labels)


class Amounts(Section, frozen=True):
    """What a queue's pods hold together. What is left out sets no bound."""

    cards: Annotated[
        Annotated[float, msgspec.Meta(ge=0, le=1e6)] | None,
        _doc("Cards. A share counts as the larger of its parts of its card's memory and compute."),
    ] = None
    memory: Annotated[Size | None, _doc("Card memory, such as 160Gi.")] = None
    core: Annotated[Count | None, _doc("Compute in percent, where 100 is one card.")] = None


class Queue(Section, frozen=True):
    """A team's part of the cluster. A namespace is in the matching queue of the highest priority."""

    name: _Name
    priority: Annotated[int, _doc("Chooses among queues that match one namespace, and does no more.")] = 0
    match: QueueMatch = QueueMatch()
    guarantee: Annotated[Amounts, _doc("What the queue can take back by evicting borrowers.")] = Amounts()
    limit: Annotated[Amounts, _doc("The most that the queue may hold. Further pods wait.")] = Amounts()
    weight: Annotated[
        float,
        msgspec.Meta(ge=0.001, le=1e6),
        _doc("Its part of the room that no guarantee claims, against other queues. The default is 1."),
    ] = 1
    min_runtime: Annotated[
        Seconds, _doc("How long its pods run before another queue may evict them. The default is 10m.")
    ] = 600

    def __post_init__(self) -> None:
        for field, show in (("cards", "{:g}".format), ("memory", units.format_mib), ("core", str)):
            least, most = getattr(self.guarantee, field), getattr(self.limit, field)
            if least is not None and most is not None and least > most:
                raise ValueError(
                    f"guarantee.{field} {show(least)} is above limit.{field} {show(most)}, "
                    "so the queue could never use it; lower the guarantee or raise the limit"
                )


class Exemption(Section, frozen=True):
    """Pods that keep their own view of the cards. Anyone can set a label, so namespaces are required."""

    namespaces: Annotated[tuple[Word, ...], _doc("Names of namespaces, without wildcards.")]
    pod_labels: Annotated[Labels, _doc("Labels that the pod must all have.")] = {}

    def __post_init__(self) -> None:
        validation.namespaces(self.namespaces)
        validation.labels(self.pod_labels)


class Alias(Section, frozen=True):
    """A cluster's own resource name for whole cards of these models, or of any model."""

    resource: Annotated[Word, _doc("An extended resource name, such as example.com/a10.")]
    models: _Models = ()

    def __post_init__(self) -> None:
        if not _EXTENDED_RESOURCE.fullmatch(self.resource) or self.resource.startswith(names.PREFIX):
            raise ValueError(
                f"{spelling.quote(self.resource)} cannot be an alias; "
                f"write a resource name outside {names.PREFIX}, such as example.com/a10"
            )
        validation.models(self.models)


class Settings(Section, frozen=True):
    """Choices for the whole cluster. There is at most one such document."""

    name: _Name = "settings"
    exempt: Annotated[tuple[Exemption, ...], _doc("Pods that keep their own view of the cards.")] = ()
    dialects: Annotated[
        tuple[DialectName, ...] | None, _doc("The other tools whose requests are read. The default is all.")
    ] = None
    units: Annotated[
        dict[DialectName, Word], _doc("The unit of a dialect's memory, such as MiB, GiB or 10Mi.")
    ] = {}
    aliases: Annotated[tuple[Alias, ...], _doc("The cluster's own resource names for whole cards.")] = ()
    take_over_nvidia_gpu: Annotated[
        bool, _doc("Read a plain nvidia.com/gpu or nvidia.com/mig-* as a request for whole cards.")
    ] = False
    tolerate_taints: Annotated[
        tuple[Word, ...],
        _doc("Keys of the NoSchedule taints that GPU pods tolerate. The default is nvidia.com/gpu."),
    ] = ("nvidia.com/gpu",)
    resource_names: Annotated[
        dict[DialectResource, Word],
        _doc("For a dialect's resource, the name that this cluster uses instead."),
    ] = {}
    reserve_after: Annotated[
        Seconds, _doc("How long a pod or gang waits before room is kept for it. The default is 48h.")
    ] = 48 * 3600
    defragment: Annotated[bool, _doc("Move pods to other cards, unasked, so that a waiting pod fits.")] = (
        False
    )
    max_evictions_per_hour: Annotated[
        Count, _doc("For defragmenting and of idle pods, in the whole cluster. The default is 60.")
    ] = 60

    def __post_init__(self) -> None:
        taken = [*get_args(DialectResource), *(alias.resource for alias in self.aliases)]
        for usual, name in self.resource_names.items():
            if (
                not _EXTENDED_RESOURCE.fullmatch(name)
                or names.PREFIX in name
                or (name != usual and name in taken)
            ):
                raise ValueError(
                    f"resourceNames: {spelling.quote(name)} cannot stand for {usual}; "
                    "write a resource name that has no other meaning, such as example.com/vgpu"
                )
            taken.append(name)
        validation.taint_keys(self.tolerate_taints)
        for dialect, unit in self.units.items():
            if not unit_mib(unit):
                raise ValueError(
                    f"units.{dialect}: {spelling.quote(unit)} is not a unit; "
                    "write GiB, MiB, or a whole number of MiB such as 10Mi"
                )
        resources = [alias.resource for alias in self.aliases]
        for resource in resources:
            if resources.count(resource) > 1:
                raise ValueError(f"aliases: {resource!r} is listed twice; keep one, with all its models")


def unit_mib(unit: str) -> int | None:
    """The size of `GiB`, `MiB` or `10Mi`. None for anything that is not a whole number of MiB."""
    try:
        size = units.parse_quantity(units.size_as_quantity(f"1{unit}" if unit.isalpha() else unit))
    except units.QuantityError:
        return None
    mib, rest = divmod(size, units.MIB)
    return mib if 0 < mib <= records.MAX_MIB and not rest else None


Policy = PlacementPolicy | CardPolicy | Queue | Settings
KINDS: dict[str, type[Policy]] = {kind.__name__: kind for kind in get_args(Policy)}
