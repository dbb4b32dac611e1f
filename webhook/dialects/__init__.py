"""Other tools' ways of asking: `tools` declares them, and `engine` reads any declaration."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from policies.api import schema
from webhook.dialects import builtin, declarations

# What by itself makes a pod ours under the default settings.
RESOURCES = tuple(
    name
    for each in builtin.ALL
    if not each.container_annotation
    for name in each.fields
    if name != builtin.NVIDIA_GPU
)
ANNOTATIONS = tuple(name for each in builtin.ALL if each.container_annotation for name in each.fields)

CHOICES = frozenset(key for each in builtin.ALL for key in each.choices)

# Schedulers that go when their tool goes. Volcano's, KAI's and Koordinator's have other work, and may stay.
SCHEDULERS = {
    "hami-scheduler": "hami",
    "gpushare-scheduler": "gpushare",
    "elastic-gpu-scheduler": "elastic-gpu",
    "nano-gpu-scheduler": "nano-gpu",
}


class Spoken(NamedTuple):
    """The dialects as a cluster's settings have them."""

    dialects: tuple[declarations.Dialect, ...]
    by_resource: Mapping[str, declarations.Dialect]
    by_annotation: Mapping[str, declarations.Dialect]
    switched_off: frozenset[str]  # resources


def spoken(settings: schema.Settings) -> Spoken:
    units = tuple(settings.units.items())
    return _spoken(settings.dialects, units, settings.aliases, settings.take_over_nvidia_gpu)


@functools.lru_cache(maxsize=8)
def _spoken(
    on: tuple[str, ...] | None,
    units: tuple[tuple[str, str], ...],
    aliases: tuple[schema.Alias, ...],
    take_over: bool,
) -> Spoken:
    unit_mib = {name: schema.unit_mib(unit) for name, unit in units}
    dialects = tuple(
        each._replace(unit_mib=unit_mib.get(each.name, each.unit_mib))
        for each in builtin.ALL
        if on is None or each.name in on
    )
    by_resource = {name: each for each in dialects for name in each.fields if name in RESOURCES}
    by_annotation = {name: each for each in dialects for name in each.fields if name in ANNOTATIONS}
    taken_over = [schema.Alias(resource=builtin.NVIDIA_GPU)] if take_over else []
    for alias in (*taken_over, *aliases):
        fields = {alias.resource: declarations.Role.CARDS}
        by_resource[alias.resource] = declarations.Dialect(
            alias.resource, fields, cards_stand_alone=True, models=alias.models
        )
    return Spoken(dialects, by_resource, by_annotation, frozenset(RESOURCES).difference(by_resource))
