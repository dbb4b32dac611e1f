"""What a policy may say. Users store these documents, so a field never changes its name or meaning."""

from typing import Annotated

import msgspec

from gpuslice import records

API_VERSION = "gpuslice.io/v1"

Word = Annotated[str, msgspec.Meta(min_length=1, max_length=253)]
Labels = dict[str, str]


class Section(msgspec.Struct, frozen=True, kw_only=True, rename="camel", forbid_unknown_fields=True):
    pass


class PodMatch(Section, frozen=True):
    """Which pods a policy is about. All given conditions must hold; with none, it is about every pod."""

    namespaces: tuple[Word, ...] = ()
    pod_labels: Labels = {}


class Require(Section, frozen=True):
    """Which cards the pods may get."""

    models: tuple[Word, ...] = ()
    exclude_models: tuple[Word, ...] = ()
    uuids: tuple[Word, ...] = ()
    exclude_uuids: tuple[Word, ...] = ()

    @property
    def selector(self) -> records.Selector:
        return records.Selector(self.models, self.exclude_models, self.uuids, self.exclude_uuids)


class PlacementPolicy(Section, frozen=True):
    """Rules about pods. Of those that match a pod, the highest priority wins, then the first name."""

    name: Word
    priority: int = 0
    match: PodMatch = PodMatch()
    require: Require = Require()
    strategy: records.Strategy | None = None
    containers: records.Arrangement = "any"


class Exemption(Section, frozen=True):
    """Pods that keep their own view of the cards. Anyone can set a label, so namespaces are required."""

    namespaces: tuple[Word, ...]
    pod_labels: Labels = {}


class Settings(Section, frozen=True):
    """Choices for the whole cluster. There is at most one such document."""

    name: Word = "settings"
    exempt: tuple[Exemption, ...] = ()


Policy = PlacementPolicy | Settings
KINDS: dict[str, type[Policy]] = {"PlacementPolicy": PlacementPolicy, "Settings": Settings}
