"""A dialect is another tool's way of requesting a GPU. They are data: add a new one to `builtin`."""

import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

from gpuslice.api import records
from policies.api import schema
from webhook.dialects import builtin, declarations

_FIELDS = {name: dialect for dialect in builtin.ALL for name in dialect.fields if name != builtin.NVIDIA_GPU}
# Under the default settings, any one of these makes a pod gpuslice's.
RESOURCES = tuple(name for name, dialect in _FIELDS.items() if not dialect.container_annotation)
ANNOTATIONS = tuple(name for name, dialect in _FIELDS.items() if dialect.container_annotation)
_MIG = re.compile(r"nvidia\.com/mig-(\d{1,2}g\.\d{1,4}gb([.-](me|me\.all|gfx))?)")

# Other tools' annotations that select cards or a strategy.
CHOICES = frozenset(key for dialect in builtin.ALL for key in dialect.choices)
SCHEDULERS = {dialect.scheduler: dialect.name for dialect in builtin.ALL if dialect.scheduler}


class Enabled(NamedTuple):
    """The dialects that a cluster's settings turn on, and its aliases."""

    dialects: tuple[declarations.Dialect, ...]
    by_resource: Mapping[str, declarations.Dialect]
    by_annotation: Mapping[str, declarations.Dialect]
    switched_off: frozenset[str]  # the resources of the other dialects
    reads_mig: bool = False

    def dialect_of(self, resource: str) -> declarations.Dialect | None:
        """NVIDIA's plugin has a resource for each MIG profile, so those cannot be listed."""
        if resource in self.by_resource or not (self.reads_mig and (found := _MIG.fullmatch(resource))):
            return self.by_resource.get(resource)
        return _whole_cards(schema.Alias(resource, (f"{records.MIG} {found[1]}",)))


def enabled(settings: schema.Settings) -> Enabled:
    units, renamed = tuple(settings.units.items()), tuple(settings.resource_names.items())
    return _enabled(settings.dialects, units, settings.aliases, settings.take_over_nvidia_gpu, renamed)


@functools.lru_cache(maxsize=8)
def _enabled(
    on: tuple[str, ...] | None,
    units: tuple[tuple[str, str], ...],
    aliases: tuple[schema.Alias, ...],
    take_over: bool,
    renamed: tuple[tuple[str, str], ...],
) -> Enabled:
    unit_mib = {name: schema.unit_mib(unit) for name, unit in units}
    dialects = tuple(
        dialect._replace(
            unit_mib=unit_mib.get(dialect.name, dialect.unit_mib),
            fields={dict(renamed).get(name, name): role for name, role in dialect.fields.items()},
        )
        for dialect in builtin.ALL
        if on is None or dialect.name in on
    )
    by_resource = {
        name: dialect
        for dialect in dialects
        for name in dialect.fields
        if name not in (*ANNOTATIONS, builtin.NVIDIA_GPU)
    }
    by_annotation = {name: dialect for dialect in dialects for name in dialect.fields if name in ANNOTATIONS}
    taken_over = [schema.Alias(resource=builtin.NVIDIA_GPU)] if take_over else []
    for alias in (*taken_over, *aliases):
        by_resource[alias.resource] = _whole_cards(alias)
    return Enabled(
        dialects, by_resource, by_annotation, frozenset(RESOURCES).difference(by_resource), take_over
    )


def _whole_cards(alias: schema.Alias) -> declarations.Dialect:
    fields = {alias.resource: declarations.Role.CARDS}
    return declarations.Dialect(alias.resource, fields, cards_stand_alone=True, models=alias.models)
