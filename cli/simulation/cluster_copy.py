"""A copy of a real cluster under one set of policies, in which pods can be admitted and placed."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jsonpatch
import msgspec
import numpy as np

from cli.simulation import clusters
from extender.allocator import diagnosis, snapshots
from extender.framework import node_arrays, pod_info, pod_requests
from gpuslice.api import attachments, names, objects, records
from policies.api import policy_set, schema
from webhook.model import pods, refusals
from webhook.mutate import admission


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
        self._planner = snapshots.Planner(lambda: policies)
        self._ledger = self._planner.ledger
        self._node_of = {pod.metadata.uid: pod.spec.node_name for _, pod in live}
        for node in nodes:
            self._ledger.put_node(node)
        for _, pod in live:
            if claim := pod_info.of_bound(pod):
                self._ledger.book(pod.metadata.uid, claim)
            if pod.gpu_containers:
                self._planner.learn(pod)

    def policy_of(self, pod: Pod) -> schema.PlacementPolicy:
        return self._policies.placement_for(
            pod.typed.metadata.namespace, attachments.policy_labels(pod.typed)
        )

    def uuids_of(self, pod: Pod) -> tuple[str, ...]:
        claim = self._ledger.claims.get(pod.typed.metadata.uid)
        return tuple(sorted(claim.cards or ())) if claim else ()

    def admit(self, pod: Pod) -> Pod | str:
        """The pod as it would be stored if it were created again."""
        spec = {key: value for key, value in pod.body["spec"].items() if key != "nodeName"}
        body = {"metadata": pod.body["metadata"], "spec": spec}
        containers = (*pod.typed.spec.init_containers, *pod.typed.spec.containers)
        try:
            decision = admission.decide(
                msgspec.convert(body, pods.Pod),
                pod.typed.metadata.namespace,
                self._policies,
                attach=attachments.of(pod.typed),
                attaching=any(names.DRIVER in each.resources.limits for each in containers),
            )
        except refusals.Refusal as refusal:
            return str(refusal)
        admitted = jsonpatch.apply_patch(body, decision.patch)
        return Pod(admitted, msgspec.convert(admitted, objects.Pod))

    def keeps_cards(self, admitted: Pod, running: Pod) -> bool:
        """Whether the cards of the running pod would take its copy."""
        if not (uuids := self.uuids_of(running)):
            return False
        with self._ledger.without(running.typed.metadata.uid):
            try:
                demand = self._planner.demand(admitted.typed)
                selectors = (*demand.selectors, records.Selector(uuids=uuids))
                narrowed = msgspec.structs.replace(demand, selectors=selectors)
                rows = self._ledger.fleet().rows([running.typed.spec.node_name])
                return bool(np.isfinite(self._planner.costs(narrowed, rows)[0]))
            except pod_requests.Unplaceable:
                return False

    def try_again(self, pod: Pod) -> Spot | str:
        """Where the pod would go if it gave up its room first. Everything stays as it was."""
        uid = pod.typed.metadata.uid
        with self._ledger.without(uid):
            spot = self.place(pod)
            self._ledger.release(uid)
        return spot

    def place(self, pod: Pod) -> Spot | str:
        try:
            demand = self._planner.demand(pod.typed)
            rows = self._candidates(pod, demand)
            if choice := clusters.place(self._planner, pod.typed, demand, rows):
                return Spot(choice.node, self.uuids_of(pod))
            why = diagnosis.explain(self._ledger.fleet(), demand, rows, self._planner.costs(demand, rows))
        except pod_requests.Unplaceable as error:
            return str(error)
        counts = collections.Counter(reason.value for reason in why).most_common()
        return "; ".join(f"{count} node(s): {reason}" for reason, count in counts) or (
            "no node has the CPU, memory and labels that the pod needs"
        )

    def _candidates(self, pod: Pod, demand: pod_requests.Demand) -> node_arrays.Indexes:
        fleet = self._ledger.fleet()
        rows = clusters.roomy_rows(fleet, demand)
        if attachment := attachments.of(pod.typed):  # a holder is pinned to its target's node
            return np.intersect1d(rows, fleet.rows([self._node_of.get(attachment.uid, "")]))
        if wanted := pod.body["spec"].get("nodeSelector"):
            labelled = [
                name for name, node in self._ledger.nodes.items() if wanted.items() <= node.labels.items()
            ]
            return np.intersect1d(rows, fleet.rows(labelled))
        return rows
