"""A copy of a real cluster under one set of policies, in which pods can be admitted and placed."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgspec

from extender import public as extender
from gpuslice.api import attachments, objects, records
from policies.api import policy_set, schema
from webhook import public as webhook


class Pod(NamedTuple):
    body: dict[str, Any]
    typed: objects.Pod


class Spot(NamedTuple):
    node: str
    uuids: tuple[str, ...]

    def __str__(self) -> str:
        return f"node {self.node}, {', '.join(self.uuids)}"


class World:
    """Where a method answers with text, that is the reason why not."""

    def __init__(
        self, policies: policy_set.PolicySet, nodes: Iterable[objects.Node], live: Sequence[Pod]
    ) -> None:
        self._policies = policies
        self._snapshot = extender.snapshot_of(policies, nodes, (pod for _, pod in live if pod.spec.node_name))
        self._node_of = {pod.metadata.uid: pod.spec.node_name for _, pod in live}
        for _, pod in live:
            if pod.gpu_containers and not pod.spec.node_name:
                self._snapshot.learn(pod)

    def policy_of(self, pod: Pod) -> schema.PlacementPolicy:
        return self._policies.placement_for(
            pod.typed.metadata.namespace, attachments.policy_labels(pod.typed)
        )

    def queue_of(self, pod: Pod) -> schema.Queue:
        return self._snapshot.accounts.queue_of(pod.typed.metadata.namespace)

    def borrowing(self, pod: Pod) -> str:
        """What the running pod's queue borrows, if another has a guarantee to take back."""
        accounts, own = self._snapshot.accounts, self.queue_of(pod)
        owners = any(accounts.guarantee(queue) for queue in self._policies.queues if queue is not own)
        if not (owners and self.uuids_of(pod) and (cards := round(accounts.borrowed(own).cards, 6))):
            return ""
        amount = extender.show_amount("cards", cards)
        return f"queue {own.name!r} would borrow {amount}" if own.name else "it would be in no queue"

    def uuids_of(self, pod: Pod) -> tuple[str, ...]:
        claim = self._snapshot.ledger.claims.get(pod.typed.metadata.uid)
        return tuple(sorted(claim.cards or ())) if claim else ()

    def admit(self, pod: Pod) -> Pod | str:
        """The pod as it would be stored if it were created again."""
        try:
            admitted = webhook.admit_again(pod.body, self._policies)
        except webhook.Refusal as refusal:
            return str(refusal)
        return Pod(admitted, msgspec.convert(admitted, objects.Pod))

    def keeps_cards(self, admitted: Pod, running: Pod) -> bool:
        """Whether the cards of the running pod would take its copy."""
        if not (uuids := self.uuids_of(running)):
            return False
        try:
            demand = self._snapshot.demand(admitted.typed)
            narrowed = msgspec.structs.replace(
                demand, selectors=(*demand.selectors, records.Selector(uuids=uuids))
            )
            without_itself = (running.typed.spec.node_name, [running.typed.metadata.uid])
            return self._snapshot.fits_without(narrowed, [without_itself])[0]
        except extender.Unplaceable:
            return False

    def try_again(self, pod: Pod) -> Spot | str:
        """Where the pod would go if it gave up its room first. Everything stays as it was."""
        uid = pod.typed.metadata.uid
        claim = self._snapshot.ledger.claims.get(uid)
        # A fork for each of a cluster's pods would be slow, and this snapshot is our own.
        self._snapshot.remove(uid)
        spot = self.place(pod)
        self._snapshot.remove(uid)
        if claim:
            self._snapshot.ledger.book(uid, claim)
        return spot

    def place(self, pod: Pod) -> Spot | str:
        try:
            request = self._snapshot.resolve(pod.typed)
            nodes = self._candidates(pod, request.demand)
            if choice := self._snapshot.place(request, nodes):
                return Spot(choice.node, self.uuids_of(pod))
            why = self._snapshot.explain(request, nodes)
        except extender.Unplaceable as error:
            return str(error)
        counts = collections.Counter(reason.value for reason in why.values()).most_common()
        return "; ".join(f"{count} node(s): {reason}" for reason, count in counts) or (
            "no node has the CPU, memory and labels that the pod needs"
        )

    def _candidates(self, pod: Pod, demand: extender.Demand) -> list[str]:
        nodes = self._snapshot.nodes_with_room(demand)
        if attachment := attachments.of(pod.typed):  # an attach pod is pinned to its target's node
            return [name for name in nodes if name == self._node_of.get(attachment.uid)]
        if wanted := pod.body["spec"].get("nodeSelector"):
            return [
                name for name in nodes if wanted.items() <= self._snapshot.ledger.nodes[name].labels.items()
            ]
        return nodes
