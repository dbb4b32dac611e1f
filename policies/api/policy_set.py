"""The policies in force, and which of them applies."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

from gpuslice.api import records, selection
from policies.api import schema

T = TypeVar("T")
Ranked = TypeVar("Ranked", schema.PlacementPolicy, schema.CardPolicy, schema.Queue)

NO_POLICY = schema.PlacementPolicy(name="")
NO_QUEUE = schema.Queue(name="", min_runtime=0)  # it is guaranteed nothing, and has no limit


class UnknownNamespace(LookupError):
    """Raised by a `look_up` that lacks the namespace and may not ask the API server."""


class CardRules(NamedTuple):
    reserve_mib: int = 0
    memory_factor: float = 1.0
    core_factor: float = 1.0
    max_containers: int = 32
    one_namespace: bool = False
    withdrawn: bool = False
    mps: bool = False
    on_unhealthy: str = "report"


_PLAIN = CardRules()


class PolicySet:
    """Immutable: an edit makes a new set, so one decision never sees half of it."""

    def __init__(
        self,
        policies: Iterable[schema.Policy] = (),
        namespace_labels: Mapping[str, Mapping[str, str]] | None = None,
        look_up: Callable[[str], Mapping[str, str]] = lambda _: {},
    ) -> None:
        """`look_up` gives the labels of a namespace that `namespace_labels` lacks."""
        self._look_up = look_up
        self.all = tuple(policies)
        self.settings = next(
            (policy for policy in self.all if isinstance(policy, schema.Settings)), schema.Settings()
        )
        self.placements = _ranked(self.all, schema.PlacementPolicy)
        self.cards = _ranked(self.all, schema.CardPolicy)
        self.queues = _ranked(self.all, schema.Queue)
        self._queue_by_namespace: dict[str, schema.Queue] = {}
        self.keeps_namespaces_apart = any(policy.one_namespace for policy in self.cards)
        self.namespace_labels = namespace_labels or {}

    def with_policies(self, policies: Iterable[schema.Policy]) -> "PolicySet":
        return PolicySet(policies, self.namespace_labels, self._look_up)

    def exempts(self, namespace: str, pod_labels: Mapping[str, str]) -> bool:
        return any(
            namespace in exemption.namespaces and _has(pod_labels, exemption.pod_labels)
            for exemption in self.settings.exempt
        )

    def placement_for(self, namespace: str, pod_labels: Mapping[str, str]) -> schema.PlacementPolicy:
        for policy in self.placements:
            match = policy.match
            if (
                (not match.namespaces or namespace in match.namespaces)
                and _has(pod_labels, match.pod_labels)
                and (not match.namespace_labels or _has(self._labels_of(namespace), match.namespace_labels))
            ):
                return policy
        return NO_POLICY

    def queue_for(self, namespace: str) -> schema.Queue:
        if not self.queues:
            return NO_QUEUE
        if namespace not in self._queue_by_namespace:
            matching = (
                queue
                for queue in self.queues
                if (not queue.match.namespaces or namespace in queue.match.namespaces)
                and (not (wanted := queue.match.namespace_labels) or _has(self._labels_of(namespace), wanted))
            )
            self._queue_by_namespace[namespace] = next(matching, NO_QUEUE)
        return self._queue_by_namespace[namespace]

    @property
    def namespace_labels_in_use(self) -> set[tuple[str, str]]:
        """Those that a policy or a queue matches by."""
        matching: list[schema.PlacementPolicy | schema.Queue] = [*self.placements, *self.queues]
        return {pair for policy in matching for pair in policy.match.namespace_labels.items()}

    def all_labels_of(self, namespace: str) -> Mapping[str, str]:
        """`namespace_labels` may have only those that a policy matches by."""
        return self._look_up(namespace)

    def _labels_of(self, namespace: str) -> Mapping[str, str]:
        known = self.namespace_labels.get(namespace)
        return self._look_up(namespace) if known is None else known

    def rules_for(self, node_labels: Mapping[str, str], card: records.Card) -> CardRules:
        """Field by field, so that withdrawing one card does not take away the reserve of the rest."""
        matching = [policy for policy in self.cards if _covers(policy.match, node_labels, card)]
        if not matching:
            return _PLAIN
        return CardRules(
            _first((policy.reserve for policy in matching), _PLAIN.reserve_mib),
            _first((policy.overcommit.memory for policy in matching), _PLAIN.memory_factor),
            _first((policy.overcommit.core for policy in matching), _PLAIN.core_factor),
            _first((policy.max_containers for policy in matching), _PLAIN.max_containers),
            _first((policy.one_namespace for policy in matching), _PLAIN.one_namespace),
            any(_lists(policy.withdraw, card) for policy in matching),
            _first((policy.mps for policy in matching), _PLAIN.mps),
            _first((policy.on_unhealthy for policy in matching), _PLAIN.on_unhealthy),
        )

    def is_cordoned(self, card: records.Card) -> bool:
        return any(is_cordon(policy) and _lists(policy.withdraw, card) for policy in self.cards)


def cordon(uuid: str) -> schema.CardPolicy:
    """What `gpuslice cordon` stores. As a plain policy it binds every release of the extender."""
    return schema.CardPolicy(name=f"cordon-{uuid}", withdraw=(uuid,))


def is_cordon(policy: schema.CardPolicy) -> bool:
    return len(policy.withdraw) == 1 and policy == cordon(policy.withdraw[0])


def _ranked(policies: Iterable[schema.Policy], kind: type[Ranked]) -> list[Ranked]:
    return sorted(
        (policy for policy in policies if isinstance(policy, kind)),
        key=lambda policy: (-policy.priority, policy.name),
    )


def _first(values: Iterable[T | None], default: T) -> T:
    return next((value for value in values if value is not None), default)


def _covers(match: schema.CardMatch, node_labels: Mapping[str, str], card: records.Card) -> bool:
    return (
        _has(node_labels, match.node_labels)
        and (not match.models or any(selection.names_model(model, card.model) for model in match.models))
        and (not match.uuids or _lists(match.uuids, card))
    )


def _lists(uuids: Iterable[str], card: records.Card) -> bool:
    return not {*map(selection.uuid_key, card.uuids)}.isdisjoint(map(selection.uuid_key, uuids))


def _has(labels: Mapping[str, str], wanted: Mapping[str, str]) -> bool:
    return wanted.items() <= labels.items()


def unmatched_uuids(policies: Iterable[schema.Policy], uuids: Iterable[str]) -> Iterator[str]:
    """Names each entry that should keep pods off a card, and is none of these cards."""
    known = set(map(selection.uuid_key, uuids))
    for policy in policies if known else ():
        if isinstance(policy, schema.CardPolicy):
            field, listed = "withdraw", policy.withdraw
        elif isinstance(policy, schema.PlacementPolicy):
            field, listed = "require.excludeUuids", policy.require.exclude_uuids
        else:
            continue
        for uuid in listed:
            if selection.uuid_key(uuid) not in known and not uuid.isdecimal():
                yield f"policy {policy.name!r}: {field} lists {uuid!r}, and no node has that card"
