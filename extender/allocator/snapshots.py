"""The cluster as scheduling sees it. Every question of the form "would this pod fit?" is asked here."""

import collections
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Self

import numpy as np

from extender.allocator import allocate, diagnosis, kept_room, queues, quotas, replicas
from extender.cache import ledgers
from extender.framework import node_arrays, node_info, pod_info, pod_requests
from extender.score import forecasts
from gpuslice.api import objects, pod_allocations, reasons
from policies.api import policy_set, schema

_NO_LIMIT = schema.Amounts()


class Evaluation:
    """How well some nodes suit one demand. It holds until the snapshot changes."""

    def __init__(
        self, snapshot: "Snapshot", demand: pod_requests.Demand, nodes: Sequence[str], *, quick: bool = False
    ) -> None:
        self._fleet, self._demand, self._nodes = snapshot.ledger.fleet(), demand, nodes
        self._rows = self._fleet.rows(nodes)
        self._cost = snapshot.costs(demand, self._rows, quick=quick)

    def best(self) -> str | None:
        """Of equally good nodes, the first."""
        index = allocate.cheapest(self._cost)
        return None if index is None else self._nodes[index]

    def feasible(self) -> list[str]:
        return [self._nodes[index] for index in np.flatnonzero(np.isfinite(self._cost)).tolist()]

    def all_have_cards(self) -> bool:
        return bool(self._fleet.has_cards(self._rows).all())

    def explain(self) -> dict[str, reasons.Reason]:
        """For each node that cannot take the demand, the first thing in the way."""
        why = diagnosis.explain(self._fleet, self._demand, self._rows, self._cost)
        fits = np.isfinite(self._cost).tolist()
        return {node: reason for node, reason, fit in zip(self._nodes, why, fits, strict=True) if not fit}


class Snapshot:
    """Nodes, pods and policies. To ask "what if?", change a `fork`. Not thread-safe."""

    def __init__(self, policies: Callable[[], policy_set.PolicySet]) -> None:
        self.policies = policies
        self.ledger = ledgers.Ledger(policies)
        self.forecast = forecasts.Forecast()
        self.kept: kept_room.Kept | None = None
        self.searches: allocate.Searches | None = None  # set it before the first question, or never
        self._accounts: queues.Accounts | None = None

    @property
    def accounts(self) -> queues.Accounts:
        """What the queues hold now."""
        known, policies = self._accounts, self.policies()
        if not known or known.policies is not policies or known.version != self.ledger.fleet().version:
            known = self._accounts = queues.Accounts(self.ledger, policies)
        return known

    # Changing it

    def fork(
        self, nodes: Iterable[str] | None = None, policies: policy_set.PolicySet | None = None
    ) -> "Snapshot":
        """An independent copy, whose policies are fixed. It shares whatever neither side changes in place.

        With `nodes` it has only those, which is cheaper, but the pods of the rest still count against quotas.
        """
        fixed = policies or self.policies()
        fork = Snapshot(lambda: fixed)
        fork.ledger = self.ledger.fork(fork.policies, nodes)
        fork.kept, fork.searches = self.kept, self.searches
        if nodes is None:
            fork.forecast = self.forecast.copy()
        return fork

    def remove(self, *uids: str) -> Self:
        for uid in uids:
            self.ledger.release(uid)
        return self

    def place(
        self, request: pod_requests.Request, nodes: Sequence[str] | None = None
    ) -> pod_info.Choice | None:
        """Gives the pod the best cards on these nodes, or on any that has its CPU and memory.

        None if it fits nowhere. Raises `Unplaceable` if its policy forbids it whatever the node.
        """
        request = self.within_quota(request)
        node = (
            self.best_node(request.demand) if nodes is None else self.evaluate(request.demand, nodes).best()
        )
        return self._book(request, node)

    def place_among(self, request: pod_requests.Request, rows: node_arrays.Indexes) -> pod_info.Choice | None:
        """Like `place`, on those of these nodes that have its CPU, memory and other resources."""
        request, rows = self.within_quota(request), self.with_extended(request.pod, rows)
        return self._book(request, self.best_node(request.demand, rows, quick=True))

    def _book(self, request: pod_requests.Request, node: str | None) -> pod_info.Choice | None:
        if node is None or not (found := self.allocation(request, node)):
            return None
        choice, claim = found
        self.ledger.book(request.pod.metadata.uid, claim)
        return choice

    def hold(self, pod: objects.Pod, demand: pod_requests.Demand, node: str) -> pod_info.Choice | None:
        """Places a pod on one node, with a demand other than its own."""
        return self.place(self.resolve(pod)._replace(demand=demand), [node])

    def learn(self, pod: objects.Pod) -> None:
        """Adds the pod's demand to the forecast, whether or not it is placed. Call it once for a pod."""
        try:
            self.forecast.observe(self.resolve(pod).demand)
        except pod_requests.Unplaceable:
            return

    # What a pod asks for. These raise `Unplaceable`.

    def resolve(self, pod: objects.Pod, earlier: pod_requests.Request | None = None) -> pod_requests.Request:
        """The pod under its policy. An `earlier` answer stands, unless the policies have changed since."""
        policies = self.policies()
        return earlier if earlier and earlier.policies is policies else pod_requests.resolve(pod, policies)

    def within_quota(self, request: pod_requests.Request) -> pod_requests.Request:
        """Narrowed to the cards that its quota, its queue's limit, its replicas and kept room leave it."""
        metadata, queue = request.pod.metadata, request.queue
        demand = self.kept.narrow(request, self.accounts) if self.kept else request.demand
        demand = quotas.within(demand, metadata.namespace, request.policy, self.ledger, metadata.uid)
        if request.replicas != "any":
            demand = replicas.apart(demand, request, self.ledger)
        if queue.limit != _NO_LIMIT and demand.parts:
            own = self.ledger.claims.get(metadata.uid)
            held = self.accounts.held_by(own) if own else queues.Usage()
            demand = self.accounts.within(demand, queue, queues.bound_of(queue.limit), held)
        return request if demand is request.demand else request._replace(demand=demand)

    def check_quota(self, claim: pod_info.Claim, request: pod_requests.Request) -> None:
        """For cards that are chosen and not yet in the ledger."""
        quotas.check(claim, request.policy, self.ledger)
        if request.queue.limit != _NO_LIMIT:
            self.accounts.check(claim, request.queue)

    def demand(self, pod: objects.Pod, earlier: pod_requests.Request | None = None) -> pod_requests.Demand:
        """What the pod needs, under its policy and within what is left of its quota."""
        return self.within_quota(self.resolve(pod, earlier)).demand

    # Where it would fit. These change nothing.

    def evaluate(
        self, demand: pod_requests.Demand, nodes: Sequence[str], *, quick: bool = False
    ) -> Evaluation:
        return Evaluation(self, demand, nodes, quick=quick)

    def explain(self, request: pod_requests.Request, nodes: Sequence[str]) -> dict[str, reasons.Reason]:
        """For each of these nodes that cannot take the pod, the first thing in the way."""
        return self.evaluate(self.within_quota(request).demand, nodes).explain()

    def nodes_with_room(self, demand: pod_requests.Demand) -> list[str]:
        """The nodes with enough CPU and memory, which are those that kube-scheduler would pass on."""
        fleet = self.ledger.fleet()
        return [
            name
            for row in roomy_rows(fleet, demand).tolist()
            if (name := fleet.names[row]) in self.ledger.nodes
        ]

    def best_node(
        self, demand: pod_requests.Demand, among: node_arrays.Indexes | None = None, *, quick: bool = False
    ) -> str | None:
        """The best of `nodes_with_room`."""
        fleet = self.ledger.fleet()
        rows = roomy_rows(fleet, demand) if among is None else among[fleet.has_host(demand.host)[among]]
        best = allocate.cheapest(self.costs(demand, rows, quick=quick))
        return None if best is None else fleet.names[rows[best]]

    def with_extended(
        self, pod: objects.Pod, rows: node_arrays.Indexes, without: Collection[str] = ()
    ) -> node_arrays.Indexes:
        """Those of these nodes that have the pod's resources of other device plugins free."""
        if not (wanted := pod_allocations.extended_request(pod.spec)):
            return rows
        ledger, names = self.ledger, self.ledger.fleet().names

        def has_them(node: str) -> bool:
            free = collections.Counter(dict(ledger.nodes[node].extended if node in ledger.nodes else ()))
            for uid, claim in ledger.pods_on(node).items():
                if claim.extended and uid not in without and uid != pod.metadata.uid:
                    free.subtract(dict(claim.extended))
            return all(free[name] >= amount for name, amount in wanted)

        return np.array([row for row in rows.tolist() if has_them(names[row])], dtype=np.intp)

    def best_if_offered(self, demand: pod_requests.Demand, offered: Sequence[str]) -> str | None:
        """A short cut where most nodes are offered, since looking up every name would cost more."""
        if not demand.parts or 2 * len(offered) < len(self.ledger.fleet().nodes):
            return None
        node = self.best_node(demand, quick=True)
        return node if node in offered else None

    def choose_cards(self, demand: pod_requests.Demand, node: str) -> pod_info.Choice | None:
        row = int(self.ledger.fleet().rows([node])[0])
        if not self._placer.fits(demand, row):
            return None
        return self._placer.choice(demand, row)._replace(node=node)

    def allocation(
        self, request: pod_requests.Request, node: str
    ) -> tuple[pod_info.Choice, pod_info.Claim] | None:
        """The best cards on the node, and what the pod would then hold. Raises `Unplaceable`."""
        if not (choice := self.choose_cards(request.demand, node)):
            return None
        claim = pod_info.of_placed(request.pod, *choice)
        self.check_quota(claim, request)
        return choice, claim

    def fits_without(
        self,
        demand: pod_requests.Demand,
        cases: Sequence[tuple[str, Collection[str]]],
        *,
        with_host: bool = False,
    ) -> list[bool]:
        """For each node and UIDs, whether the demand would fit there with those pods gone.

        It answers as a fork for each case would, but in one pass over a scratch table with a row for each.
        """
        fleet, placer = self._scratch
        for number, (node, gone) in enumerate(cases):
            staying = (claim for uid, claim in self.ledger.pods_on(node).items() if uid not in gone)
            known = self.ledger.nodes.get(node)
            state = node_info.count(known, staying, self.policies()) if known else node_arrays.NodeState()
            fleet.put(str(number), state)
        rows = fleet.rows([str(number) for number in range(len(cases))])
        fits = np.isfinite(placer.costs(demand.for_feasibility(), rows))
        found: list[bool] = (fits & fleet.has_host(demand.host)[rows] if with_host else fits).tolist()
        return found

    def costs(
        self, demand: pod_requests.Demand, rows: node_arrays.Indexes, *, quick: bool = False
    ) -> node_arrays.Floats:
        """By row of the node arrays: the cost of placing there, which is finite where the demand fits."""
        fleet = self.ledger.fleet()
        cost = self._placer.costs(demand, rows, quick=quick)
        if not demand.parts and not (has_cards := fleet.has_cards(rows)).all():
            return np.where(has_cards, np.inf, 0)  # a pod without a GPU strands nothing on a node without one
        return cost

    @functools.cached_property
    def _placer(self) -> allocate.Placer:
        return allocate.Placer(self.ledger.fleet(), self.forecast, self.searches)

    @functools.cached_property
    def _scratch(self) -> tuple[node_arrays.Fleet, allocate.Placer]:
        fleet = node_arrays.Fleet()
        return fleet, allocate.Placer(fleet, forecasts.Forecast())


def roomy_rows(fleet: node_arrays.Fleet, demand: pod_requests.Demand) -> node_arrays.Indexes:
    return np.flatnonzero(fleet.has_host(demand.host))
