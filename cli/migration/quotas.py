"""Finds the ResourceQuotas on other tools' resources, which a request in gpuslice's words would get past."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from gpuslice.api import names, pod_allocations
from gpuslice.text import units
from policies.api import policy_set, schema
from webhook import public as webhook

Object = Mapping[str, Any]

_GUESSED_CARD_MIB = 80 * 1024
_PRIORITY = 100
_CARD_SIZE = re.compile(r'(?:"memoryMiB":|"devmem":|GPU-[\w-]+,\d+,) ?(\d{1,9})')  # the last is older HAMi's


class Gap(NamedTuple):
    namespace: str
    hard: dict[str, str]  # of all the namespace's quotas, for other tools' resources
    card_mib: int  # what a whole card counts as
    policy: dict[str, Any]  # the PlacementPolicy that closes it

    @property
    def limits(self) -> str:
        return ", ".join(f"{key}: {amount}" for key, amount in self.hard.items())

    @property
    def policy_text(self) -> str:
        return json.dumps(self.policy)


def gaps(quotas: Iterable[Object], nodes: Iterable[Object], policies: policy_set.PolicySet) -> Iterator[Gap]:
    by_namespace: dict[str, dict[str, str]] = {}
    for quota in quotas:
        hard = by_namespace.setdefault(quota["metadata"]["namespace"], {})
        for key, amount in quota.get("spec", {}).get("hard", {}).items():
            hard[key] = min(amount, hard.get(key, amount), key=units.parse_quantity)
    card_mib = max(map(_card_mib, nodes), default=0) or _GUESSED_CARD_MIB
    for namespace, hard in sorted(by_namespace.items()):
        amounts = {key: found for key in hard if (found := _as_ours(key, hard[key], card_mib, policies))}
        usual = policies.placement_for(namespace, {}) if amounts else policy_set.NO_POLICY
        needed = dict(sorted(amounts.values(), reverse=True))  # the least of each field
        if not all(_is_bounded(field, amount, hard, usual.quota) for field, amount in needed.items()):
            yield Gap(
                namespace, {key: hard[key] for key in amounts}, card_mib, _policy(namespace, needed, usual)
            )


def _is_bounded(field: str, needed: int, hard: Mapping[str, str], quota: schema.Quota) -> bool:
    """Any bound shows a decision, except that a namespace that was barred must stay so."""
    resources = {names.CORE, names.PERCENT} if field == "core" else set(webhook.RESOURCES) - {names.CORE}
    bounds = [units.parse_quantity(hard[key]) for key in hard if key.removeprefix("requests.") in resources]
    own = getattr(quota, field)
    return any(needed or not bound for bound in (*bounds, own) if bound is not None)


def _card_mib(node: Object) -> int:
    """The largest card's size, as gpuslice, HAMi or NVIDIA's label gives it."""
    annotations = node["metadata"].get("annotations", {})
    records_of_cards = " ".join(annotations.get(key, "") for key in (names.INVENTORY, names.HAMI_NODE))
    label = node["metadata"].get("labels", {}).get("nvidia.com/gpu.memory", "")
    return max(map(int, (*_CARD_SIZE.findall(records_of_cards), label if label.isdecimal() else 0)))


def _as_ours(key: str, text: str, card_mib: int, policies: policy_set.PolicySet) -> tuple[str, int] | None:
    """The field of a policy's quota that allows as much, and its amount."""
    side, _, resource = key.partition(".")
    dialect, amount = webhook.tool_of(resource, policies), math.floor(units.parse_quantity(text))
    if side not in ("requests", "limits") or "/mig-" in resource:
        return None
    match (
        dialect.fields[resource] if dialect else webhook.is_nvidia_resource(resource) and webhook.Role.CARDS
    ):
        case webhook.Role.CARDS:
            return "memory", amount * card_mib
        case webhook.Role.MEMORY:
            return (
                "memory",
                amount * dialect.unit_mib if dialect and dialect.unit_mib else amount // units.MIB,
            )
        case webhook.Role.MEMORY_PERCENT | webhook.Role.PERCENT:
            return "memory", amount * card_mib // pod_allocations.WHOLE_CORE
        case webhook.Role.CORE:
            return ("core", amount) if amount else ("memory", 0)
    return None


def _policy(namespace: str, least: Mapping[str, int], usual: schema.PlacementPolicy) -> dict[str, Any]:
    return {
        "apiVersion": schema.API_VERSION,
        "kind": "PlacementPolicy",
        "name": f"quota-{namespace}",
        "priority": max(_PRIORITY, usual.priority + 1),
        "match": {"namespaces": [namespace]},
        "quota": {field: units.format_mib(n) if field == "memory" else n for field, n in least.items()},
    }
