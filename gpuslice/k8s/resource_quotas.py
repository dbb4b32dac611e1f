"""Counts GPU pods against the ResourceQuotas that Kubernetes alone would let them past.

Kubernetes adds up resources by name, after the webhook has replaced another tool's names, and it does not
know that memory, percents and cards are the same thing.
"""

import collections
import contextlib
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import msgspec

from gpuslice import errors
from gpuslice.api import names, objects, records
from gpuslice.k8s import informer, kube
from gpuslice.text import units

PATH = "/api/v1/resourcequotas"
_REQUESTS, _LIMITS = "requests.", "limits."
_HAMI_CARDS, _HAMI_MEMORY, _HAMI_CORES = "nvidia.com/gpu", "nvidia.com/gpumem", "nvidia.com/gpucores"
# A number of cards, and the amounts that imply one card if it is absent.
_IMPLIED_COUNTS = {_HAMI_CARDS: (_HAMI_MEMORY, _HAMI_CORES), "volcano.sh/vgpu-number": ("volcano.sh/vgpu-",)}
_IN_MIB, _IN_PERCENT = (
    {_REQUESTS + names.MEMORY},
    {_REQUESTS + names.MEMORY_PERCENT, _REQUESTS + names.PERCENT},
)

# The keys that stand for memory and are counted from the request, so that they do not follow a resize.
_MEMORY_AS_WRITTEN = re.compile(r"mem|percent|koordinator[.]sh/gpu$")

Usage = collections.Counter[str]  # by a quota's key, such as requests.nvidia.com/gpu


class Exceeded(errors.UserError):
    """The pod is over a quota, or cannot be counted against it."""


class _Scope(objects.Fields):
    scope_name: str
    operator: str = "Exists"
    values: tuple[str, ...] = ()


class _ScopeSelector(objects.Fields):
    match_expressions: tuple[_Scope, ...] = ()


class _QuotaSpec(objects.Fields):
    hard: dict[str, str] = msgspec.field(default_factory=dict)
    scopes: tuple[str, ...] = ()
    scope_selector: _ScopeSelector = msgspec.field(default_factory=_ScopeSelector)


class _PodSpec(objects.PodSpec):
    priority_class_name: str = ""
    active_deadline_seconds: int | None = None


class Pod(objects.Pod):
    spec: _PodSpec = msgspec.field(default_factory=_PodSpec)


class Quota(objects.Object):
    spec: _QuotaSpec = msgspec.field(default_factory=_QuotaSpec)

    def covers(self, pod: Pod) -> bool:
        scopes = (*map(_Scope, self.spec.scopes), *self.spec.scope_selector.match_expressions)
        return all(_in_scope(pod, scope) for scope in scopes)


class _Written(objects.Fields):
    resources: dict[str, str] | None = None


class _Original(objects.Fields):
    containers: dict[str, _Written] = msgspec.field(default_factory=dict)


class Quotas:
    """Follows the quotas, so that only a namespace with one on GPUs costs a list of its pods."""

    def __init__(self, api: kube.Client) -> None:
        self._api = api
        self._known: dict[str, Mapping[str, Quota]] = {}  # by namespace and UID; replaced, for the readers
        self.watch = informer.Watch(api, PATH, Quota, self)

    def put(self, quota: Quota, /) -> None:
        if any("/" in key and not key.startswith("count/") for key in quota.spec.hard):
            namespace = quota.metadata.namespace
            self._known[namespace] = {**self._known.get(namespace, {}), quota.metadata.uid: quota}
        else:
            self.remove(quota)

    def remove(self, quota: objects.Object, /) -> None:
        namespace, gone = quota.metadata.namespace, quota.metadata.uid
        if rest := {uid: other for uid, other in self._known.get(namespace, {}).items() if uid != gone}:
            self._known[namespace] = rest
        else:
            self._known.pop(namespace, None)

    def of(self, namespace: str) -> Sequence[Quota]:
        return list(self._known.get(namespace, {}).values())

    def pods(self, namespace: str) -> list[Pod]:
        return list(informer.list_all(self._api, kube.namespaced(namespace, "pods"), Pod, objects.UNFINISHED))


def check(
    pod: Pod, quotas: Sequence[Quota], others: Callable[[], Iterable[Pod]], renamed: Mapping[str, str]
) -> None:
    """Raises `Exceeded` unless the admitted pod fits beside the `others` of its namespace.

    `renamed` has the cluster's own names for other tools' resources.
    """
    usual = {own: name for name, own in renamed.items()}
    wanted, covering = (
        usage(pod, usual),
        [_with_usual_names(quota, usual) for quota in quotas if quota.covers(pod)],
    )
    _check_countable(pod, wanted, covering)
    limiting = [quota for quota in covering if wanted.keys() & quota.spec.hard.keys()]
    counted = [(other, usage(other, usual)) for other in others()] if limiting else []
    for quota in limiting:
        used = sum((amounts for other, amounts in counted if quota.covers(other)), Usage())
        for key in sorted(wanted.keys() & quota.spec.hard.keys()):
            if used[key] + wanted[key] > units.parse_quantity(quota.spec.hard[key]):
                raise Exceeded(
                    f"exceeded quota: {quota.metadata.name}, requested: {key}={_show(key, wanted[key])}, "
                    f"used: {key}={_show(key, used[key])}, limited: {key}={quota.spec.hard[key]}; "
                    "request less, or wait for another pod of the namespace to end"
                )


def check_growth(
    pod: Pod,
    grown: records.Placement,
    quotas: Sequence[Quota],
    pods: Sequence[Pod],
    renamed: Mapping[str, str],
) -> None:
    """Like `check`, for a running pod that is to get more memory. Kubernetes would not notice that."""
    usual = {own: name for name, own in renamed.items()}
    annotations = {**pod.metadata.annotations, names.PLACEMENT: records.encode(grown)}
    pod = msgspec.structs.replace(
        pod, metadata=msgspec.structs.replace(pod.metadata, annotations=annotations)
    )
    counted = {key for key in usage(pod, usual).keys() - _IN_MIB if _MEMORY_AS_WRITTEN.search(key)}
    for quota in (_with_usual_names(quota, usual) for quota in quotas if quota.covers(pod)):
        for key in sorted(counted & quota.spec.hard.keys()):
            raise Exceeded(
                f"quota {quota.metadata.name} limits {key}, and growth cannot be counted in that; "
                "change the request, and create the pod again"
            )
    check(pod, quotas, lambda: (other for other in pods if other.metadata.uid != pod.metadata.uid), renamed)


def _with_usual_names(quota: Quota, usual: Mapping[str, str]) -> Quota:
    parts = ((*key.partition("."), amount) for key, amount in quota.spec.hard.items())
    hard = {side + dot + usual.get(name, name): amount for side, dot, name, amount in parts}
    return msgspec.structs.replace(quota, spec=msgspec.structs.replace(quota.spec, hard=hard))


def usage(pod: Pod, usual: Mapping[str, str]) -> Usage:
    """A pod that gpuslice has admitted counts both as it was written and as it was understood."""
    original, intent = _Original(), pod.record(records.Intent) if pod.gpu_containers else None
    with contextlib.suppress(msgspec.DecodeError, RecursionError):
        original = msgspec.json.decode(pod.metadata.annotations.get(names.ASKED, "{}"), type=_Original)
    placement, running, peak = pod.record(records.Placement), Usage(), Usage()
    for container in pod.spec.all_containers:
        written = original.containers.get(container.name, _Written()).resources
        stated = container.resources.limits | (written or {})
        amounts = _as_written({usual.get(name, name): text for name, text in stated.items()})
        if intent and (asks := intent.containers.get(container.name)):
            amounts += _as_understood(asks, placement.containers.get(container.name, ()) if placement else ())
        if _REQUESTS + _HAMI_CARDS in amounts:  # HAMi gives all compute to a request that names no amount
            amounts |= Usage({_LIMITS + _HAMI_CORES: amounts[_REQUESTS + names.CORE]})
        peak |= running + amounts
        if container.restart_policy == "Always" or container in pod.spec.containers:
            running += amounts
    return peak


def _as_written(resources: Mapping[str, str]) -> Usage:
    amounts: dict[str, int] = {}
    for name, text in resources.items():
        if "/" in name and names.PREFIX not in name:
            with contextlib.suppress(units.QuantityError):
                amounts[name] = math.ceil(units.parse_quantity(text))
    for count, prefix in _IMPLIED_COUNTS.items():
        if any(amount and name.startswith(prefix) for name, amount in amounts.items()):
            amounts.setdefault(count, 1)
    found = Usage({_REQUESTS + name: amount for name, amount in amounts.items()})
    for name in amounts.keys() & {_HAMI_MEMORY, _HAMI_CORES}:  # HAMi itself enforces these, over all cards
        found[_LIMITS + name] = amounts[name] * amounts.get(_HAMI_CARDS, 1)
    return +found


def _as_understood(asks: Sequence[records.Ask], shares: Sequence[records.Share]) -> Usage:
    amounts = {
        names.MEMORY: sum(part.memory_mib for part in shares or asks) * units.MIB,
        names.MEMORY_PERCENT: sum(ask.memory_percent for ask in asks),
        names.CORE: sum(ask.core for ask in asks),
        names.PERCENT: sum(max(ask.core, ask.memory_percent) for ask in asks),
        names.CARDS: len(asks),
    }
    return +Usage({_REQUESTS + name: amount for name, amount in amounts.items()})


def _check_countable(pod: Pod, wanted: Usage, quotas: Sequence[Quota]) -> None:
    """A size and a percent cannot be compared before a card is chosen, so a quota on one bars the other."""
    by_key = {key: quota.metadata.name for quota in quotas for key in quota.spec.hard}
    for key, fix in _uncountable(pod, wanted, set(by_key)):
        raise Exceeded(f"quota {by_key[key]} limits {key}, and this request cannot be counted in that; {fix}")


def _uncountable(pod: Pod, wanted: Usage, keys: set[str]) -> Iterator[tuple[str, str]]:
    intent = pod.record(records.Intent) or records.Intent({})
    asks = [ask for its_asks in intent.containers.values() for ask in its_asks]
    if any(ask.memory_percent for ask in asks) and not keys & _IN_PERCENT:
        yield from (
            (key, f"write the memory as a size, such as {names.MEMORY}: 8Gi") for key in keys & _IN_MIB
        )
        if _REQUESTS + _HAMI_CARDS in wanted and _LIMITS + _HAMI_MEMORY in keys:
            yield _LIMITS + _HAMI_MEMORY, f"write the memory in MiB, such as {_HAMI_MEMORY}: 8000"
    if any(ask.memory_mib for ask in asks) and not keys & _IN_MIB:
        fix = f"write the memory as a percent, such as {names.MEMORY_PERCENT}: 25"
        yield from ((key, fix) for key in sorted(keys & _IN_PERCENT))


def _in_scope(pod: Pod, scope: _Scope) -> bool:
    """A scope that is not known here counts as matching, so that no limit is lifted."""
    spec = pod.spec
    if scope.scope_name == "PriorityClass":
        has = spec.priority_class_name in scope.values if scope.values else bool(spec.priority_class_name)
        return has == (scope.operator in ("In", "Exists"))
    sized = any(
        {"cpu", "memory"} & {*container.resources.requests, *container.resources.limits}
        for container in spec.all_containers
    )
    ends = spec.active_deadline_seconds is not None
    matching = {
        "Terminating": ends,
        "NotTerminating": not ends,
        "BestEffort": not sized,
        "NotBestEffort": sized,
    }
    return matching.get(scope.scope_name, True)


def _show(key: str, amount: int) -> str:
    return units.format_mib(amount // units.MIB) if key in _IN_MIB else str(amount)
