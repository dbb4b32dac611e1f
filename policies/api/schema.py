"""What a policy may say. Users store these documents, so a field never changes its name or meaning."""

import re
from typing import Annotated, Literal

import msgspec

from gpuslice.api import names, records, selection
from gpuslice.text import spelling, units
from policies.api import validation

API_VERSION = "gpuslice.io/v1"

Word = Annotated[str, msgspec.Meta(min_length=1, max_length=253)]
Labels = dict[str, str]
# Written as a quantity such as 20Gi, and held in MiB.
Size = Annotated[int, msgspec.Meta(ge=0, le=records.MAX_MIB, extra={"unit": "MiB"})]
# Written like 30s or 5m.
Seconds = Annotated[int, msgspec.Meta(ge=0, extra={"unit": "s"})]
# Written like 10% or as a size, and held as `10%` or `256Mi`.
Margin = Annotated[str, msgspec.Meta(extra={"unit": "margin"})]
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

_EXTENDED_RESOURCE = re.compile(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?/[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?", re.ASCII)


class Section(msgspec.Struct, frozen=True, kw_only=True, rename="camel", forbid_unknown_fields=True):
    pass


class PodMatch(Section, frozen=True):
    """Which pods a policy is about. All given conditions must hold; with none, it is about every pod."""

    namespaces: tuple[Word, ...] = ()
    namespace_labels: Labels = {}
    pod_labels: Labels = {}

    def __post_init__(self) -> None:
        validation.namespaces(self.namespaces)
        validation.labels(self.namespace_labels)
        validation.labels(self.pod_labels)


class Require(Section, frozen=True):
    """Which cards the pods may get."""

    models: tuple[Word, ...] = ()
    exclude_models: tuple[Word, ...] = ()
    uuids: tuple[Word, ...] = ()
    exclude_uuids: tuple[Word, ...] = ()
    min_memory: Size = 0
    max_memory: Size = 0
    level: records.Level | None = None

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
        return records.Selector(
            self.models,
            self.exclude_models,
            self.uuids,
            self.exclude_uuids,
            self.min_memory,
            self.max_memory,
            self.level or "",
        )


class Defaults(Section, frozen=True):
    """For a container that asks for a GPU and leaves this out."""

    core: records.Percent | None = None


class Limits(Section, frozen=True):
    """The most that one container may ask for."""

    memory: Size | None = None
    core: Count | None = None
    cards: Count | None = None


class Quota(Section, frozen=True):
    """The most that one namespace may be granted at a time. Further pods wait."""

    memory: Size | None = None
    core: Count | None = None


class PlacementPolicy(Section, frozen=True):
    """Rules about pods. Of those that match a pod, the highest priority wins, then the first name."""

    name: Word
    priority: int = 0
    match: PodMatch = PodMatch()
    require: Require = Require()
    strategy: records.Strategy | None = None
    containers: records.Arrangement = "any"
    defaults: Defaults = Defaults()
    limits: Limits = Limits()
    quota: Quota = Quota()
    cpu_only_pods: bool = False
    enforce: Literal["report", "evict"] = "report"
    tolerance: Margin = "5%"
    grace: Seconds = 10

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

    node_labels: Labels = {}
    models: tuple[Word, ...] = ()
    uuids: tuple[Word, ...] = ()

    def __post_init__(self) -> None:
        validation.labels(self.node_labels)
        validation.models(self.models)
        validation.uuids(self.uuids)


class Overcommit(Section, frozen=True):
    """How many times over a card may be granted."""

    memory: Factor | None = None
    core: Factor | None = None


class CardPolicy(Section, frozen=True):
    """Rules about cards. Each field comes from the highest-ranked matching policy that sets it."""

    name: Word
    priority: int = 0
    match: CardMatch = CardMatch()
    reserve: Size | None = None
    overcommit: Overcommit = Overcommit()
    max_containers: Annotated[int, msgspec.Meta(ge=1, le=1024)] | None = None
    one_namespace: bool | None = None
    withdraw: tuple[Word, ...] = ()
    mps: bool | None = None

    def __post_init__(self) -> None:
        validation.uuids(self.withdraw)


class Exemption(Section, frozen=True):
    """Pods that keep their own view of the cards. Anyone can set a label, so namespaces are required."""

    namespaces: tuple[Word, ...]
    pod_labels: Labels = {}

    def __post_init__(self) -> None:
        validation.namespaces(self.namespaces)
        validation.labels(self.pod_labels)


class Alias(Section, frozen=True):
    """A cluster's own resource name for whole cards of these models, or of any model."""

    resource: Word
    models: tuple[Word, ...] = ()

    def __post_init__(self) -> None:
        if not _EXTENDED_RESOURCE.fullmatch(self.resource) or self.resource.startswith(names.PREFIX):
            raise ValueError(
                f"{spelling.quote(self.resource)} cannot be an alias; "
                f"write a resource name outside {names.PREFIX}, such as example.com/a10"
            )
        validation.models(self.models)


class Settings(Section, frozen=True):
    """Choices for the whole cluster. There is at most one such document."""

    name: Word = "settings"
    exempt: tuple[Exemption, ...] = ()
    dialects: tuple[DialectName, ...] | None = None  # None is all of them
    units: dict[DialectName, Word] = {}
    aliases: tuple[Alias, ...] = ()
    take_over_nvidia_gpu: bool = False
    tolerate_taints: tuple[Word, ...] = ("nvidia.com/gpu",)

    def __post_init__(self) -> None:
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


Policy = PlacementPolicy | CardPolicy | Settings
KINDS: dict[str, type[Policy]] = {
    "PlacementPolicy": PlacementPolicy,
    "CardPolicy": CardPolicy,
    "Settings": Settings,
}
