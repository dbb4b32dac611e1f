"""A dialect is another tool's way of requesting a GPU. They are data: add a new one to `builtin`."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from policies.api import schema
from webhook.dialects import builtin, declarations

_FIELDS = {name: dialect for dialect in builtin.ALL for name in dialect.fields if name != builtin.NVIDIA_GPU}
# Under the default settings, any one of these makes a pod gpuslice's.
RESOURCES = tuple(name for name, dialect in _FIELDS.items() if not dialect.container_annotation)
ANNOTATIONS = tuple(name for name, dialect in _FIELDS.items() if dialect.container_annotation)

# Other tools' annotations that select cards or a strategy.
CHOICES = frozenset(key for dialect in builtin.ALL for key in dialect.choices)
SCHEDULERS = {dialect.scheduler: dialect.name for dialect in builtin.ALL if dialect.scheduler}


class Enabled(NamedTuple):
    """The dialects that a cluster's settings turn on, and its aliases."""

    dialects: tuple[declarations.Dialect, ...]
    by_resource: Mapping[str, declarations.Dialect]
    by_annotation: Mapping[str, declarations.Dialect]
    switched_off: frozenset[str]  # the resources of the other dialects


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
        fields = {alias.resource: declarations.Role.CARDS}
        by_resource[alias.resource] = declarations.Dialect(
            alias.resource, fields, cards_stand_alone=True, models=alias.models
        )
    return Enabled(dialects, by_resource, by_annotation, frozenset(RESOURCES).difference(by_resource))
