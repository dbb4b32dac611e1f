"""One pod on one node, as they are or as they might be, and the first thing in the way."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import TypeVar

import msgspec

from cli.diagnose import facts, node_filters
from extender import public as extender
from gpuslice.api import attachments, names, records
from policies.api import policy_set, schema

_Item = TypeVar("_Item", facts.Pod, facts.Node)


@dataclasses.dataclass(frozen=True)
class Case:
    pod: facts.Pod
    node: facts.Node
    policies: policy_set.PolicySet
    claims: Mapping[str, extender.Claim]  # what is allocated and reserved on the node, by UID
    tenants: Mapping[str, facts.Pod]  # the node's pods, by UID
    taken: node_filters.Amounts
    cluster: extender.Snapshot | None = None  # its other nodes count against the quota
    budgets: Sequence[extender.Budget] = ()

    @property
    def policy(self) -> schema.PlacementPolicy:
        return self.policies.placement_for(self.pod.metadata.namespace, attachments.policy_labels(self.pod))

    @property
    def intent(self) -> records.Intent:
        return intent_of(self.pod) or records.Intent({})

    @property
    def inventory(self) -> records.Inventory | None:
        return inventory_of(self.node)

    @functools.cached_property
    def obstacle(self) -> node_filters.Obstacle | None:
        return next(node_filters.obstacles(self.pod, self.node, self.taken), None) or self.card_obstacle

    @functools.cached_property
    def card_obstacle(self) -> node_filters.Obstacle | None:
        if not self.pod.gpu_containers:
            return None
        name, cluster = self.node.metadata.name, self.cluster or extender.Snapshot(lambda: self.policies)
        trial = cluster.fork([name], self.policies)
        trial.ledger.replace_node(name, extender.read_node(self.node), self.claims)
        try:
            request = trial.within_quota(trial.resolve(self.pod))
            request = request._replace(demand=request.demand.for_feasibility())
            if not (reason := trial.explain(request, [name]).get(name)):
                trial.place(request, [name])  # the cards that it gets may still pass its quota
                return None
        except extender.Unplaceable as error:
            return node_filters.Obstacle(error.code, str(error), getattr(error, "what", ""))
        text = extender.reason_in_full(trial, request.demand, name, reason, self.pod.metadata.namespace)
        return node_filters.Obstacle(reason.code, text)

    def with_intent(self, intent: records.Intent) -> "Case":
        return dataclasses.replace(self, pod=_annotated(self.pod, names.INTENT, records.encode(intent)))

    def with_inventory(self, inventory: records.Inventory) -> "Case":
        return dataclasses.replace(
            self, node=_annotated(self.node, names.INVENTORY, records.encode(inventory))
        )

    def with_spec(self, **fields: object) -> "Case":
        spec = msgspec.structs.replace(self.pod.spec, **fields)
        return dataclasses.replace(self, pod=msgspec.structs.replace(self.pod, spec=spec))

    def with_policy(self, policy: schema.Policy) -> "Case":
        """In the place of the one of that kind and name."""
        others = [
            other for other in self.policies.all if (type(other), other.name) != (type(policy), policy.name)
        ]
        return dataclasses.replace(self, policies=self.policies.with_policies([*others, policy]))

    def without(self, *uids: str) -> "Case":
        tenants = {uid: pod for uid, pod in self.tenants.items() if uid not in uids}
        kept = {uid: claim for uid, claim in self.claims.items() if uid not in uids}
        return dataclasses.replace(
            self, claims=kept, tenants=tenants, taken=node_filters.total(tenants.values())
        )


def intent_of(pod: facts.Pod) -> records.Intent | None:
    return pod.record(records.Intent)


def inventory_of(node: facts.Node) -> records.Inventory | None:
    return node.record(records.Inventory)


def _annotated(item: _Item, key: str, value: str) -> _Item:
    metadata = msgspec.structs.replace(item.metadata, annotations=item.metadata.annotations | {key: value})
    return msgspec.structs.replace(item, metadata=metadata)
