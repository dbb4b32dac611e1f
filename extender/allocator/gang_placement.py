"""Places the members of a gang together, on a fork. Here a pod that waits alone is a gang of one."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from extender.allocator import greedy, snapshots
from extender.framework import node_arrays, pod_info, pod_requests
from gpuslice.api import names, node_selection, objects

# Takes pods away so that the request fits on one of these rows, and says whether it could.
Clear = Callable[[snapshots.Snapshot, pod_requests.Request, node_arrays.Indexes], bool]


class Member(NamedTuple):
    request: pod_requests.Request
    rows: node_arrays.Indexes  # the nodes that it may go to

    @property
    def uid(self) -> str:
        return self.request.pod.metadata.uid

    @property
    def likeness(self) -> tuple[pod_requests.Demand, int]:
        return self.request.demand, hash(self.rows.tobytes())


class Outcome(NamedTuple):
    fitting: int
    choices: dict[str, pod_info.Choice]  # by UID; empty unless enough members fit
    trial: snapshots.Snapshot | None = None  # with the members that fit. None if a glance was enough.
    problem: pod_requests.Unplaceable | None = None  # what stopped a member, whatever the node


def place_all(
    snapshot: snapshots.Snapshot, members: Sequence[Member], need: int, clear: Clear | None = None
) -> Outcome:
    """Places `need` of the members, or says how many fit. The snapshot stays as it is."""
    if need == len(members) > 1:  # otherwise the older members come first
        members = sorted(
            members,
            key=lambda member: (-snapshot.accounts.need(member.request.demand).cards, member.rows.size),
        )
    best = Outcome(0, {})
    for domain in _domains(snapshot, members, with_preferences=not clear):
        within = [member._replace(rows=member.rows[domain[member.rows]]) for member in members]
        try:
            most = need if clear else most_that_fit(snapshot, within)
        except pod_requests.Unplaceable as error:
            return Outcome(0, {}, None, error)
        outcome = Outcome(most, {}) if most < need else _place(snapshot.fork(), within, need, clear)
        if outcome.choices:
            return outcome
        best = outcome if outcome.fitting >= best.fitting else best
    return best


def most_that_fit(snapshot: snapshots.Snapshot, members: Sequence[Member]) -> int:
    """Never too few, and exact for members that are alike. It spares a gang that waits the trial."""
    fleet, count = snapshot.ledger.fleet(), 0
    alike = collections.defaultdict(list)
    for member in members:
        alike[member.likeness].append(member)
    for group in alike.values():
        demand, rows = snapshot.within_quota(group[0].request).demand, group[0].rows
        rows = rows[snapshot.costs(demand, rows, quick=True) != greedy.NO_FIT]
        view, first = fleet.view(rows), demand.parts[0]
        need = greedy.needs_of(view, demand)[0]
        by_card = _times(view.free, need.amount) * need.fits_alone
        by_node = by_card.sum(axis=0) // sum(
            part.ask == first.ask and part.stages == first.stages for part in demand.parts
        )
        count += min(
            int(np.minimum(by_node, _times(view.host, np.array(demand.host)[:, None])).sum()), len(group)
        )
    return count


def _times(free: node_arrays.Floats, amount: node_arrays.Floats) -> node_arrays.Floats:
    """How often the amount goes into what is free, in the scarcest resource."""
    times: node_arrays.Floats = np.where(amount > 0, free // np.maximum(amount, 1), np.inf).min(axis=0)
    return times


def _place(trial: snapshots.Snapshot, members: Sequence[Member], need: int, clear: Clear | None) -> Outcome:
    choices: dict[str, pod_info.Choice] = {}
    problem, misfits, apart = None, set(), _Apart(trial)
    for member in members:
        if len(choices) == need or member.likeness in misfits:
            continue
        request, rows, choice = member.request, apart.allowed(member), None
        for clearing in (False, True) if clear else (False,):
            try:
                if not choice and (not clearing or (clear and clear(trial, request, rows))):
                    choice = trial.place_among(request, rows)
            except pod_requests.Unplaceable as error:
                problem = error
        if choice:
            choices[member.uid] = choice
            apart.add(request.pod, choice.node)
        else:
            misfits.add(member.likeness)
    return (
        Outcome(need, choices, trial) if len(choices) == need else Outcome(len(choices), {}, trial, problem)
    )


class _Apart:
    """Keeps members out of the domains that their required anti-affinity or their host ports rule out."""

    def __init__(self, snapshot: snapshots.Snapshot) -> None:
        self._snapshot = snapshot
        self._taken: dict[object, node_arrays.Flags] = {}
        self._values: dict[str, Any] = {"": np.array(snapshot.ledger.fleet().names)}

    def allowed(self, member: Member) -> node_arrays.Indexes:
        rows, pod = member.rows, member.request.pod
        for rule, term in _rules_apart(pod):
            if rule not in self._taken:
                self._taken[rule] = self._domains_of(self._nodes_with_matching_pods(pod, term), term)
            rows = rows[~self._taken[rule][rows]]
        return rows

    def add(self, pod: objects.Pod, node: str) -> None:
        for rule, term in _rules_apart(pod):
            self._taken[rule] |= self._domains_of({node}, term)

    def _nodes_with_matching_pods(self, pod: objects.Pod, term: node_selection.Selector) -> set[str]:
        """kube-scheduler may have offered the member a node before such a pod came to it."""
        if not term or term.keys() - {"labelSelector", "topologyKey"}:
            return set()
        matches = functools.cache(
            lambda labels: node_selection.selects_labels(term["labelSelector"], dict(labels))
        )
        claims = self._snapshot.ledger.claims.values()
        return {
            claim.node
            for claim in claims
            if claim.namespace == pod.metadata.namespace and matches(claim.labels)
        }

    def _domains_of(self, nodes: set[str], term: node_selection.Selector) -> node_arrays.Flags:
        if (key := term.get("topologyKey", "")) not in self._values:
            self._values[key] = _label_values(self._snapshot, key)
        values = self._values[key]
        taken = values[self._snapshot.ledger.fleet().rows(sorted(nodes))]
        found: node_arrays.Flags = np.isin(values, taken[taken != ""])
        return found


def _rules_apart(pod: objects.Pod) -> Iterator[tuple[object, node_selection.Selector]]:
    """Each rule with its term, which is empty for a host port."""
    for term in terms_about_itself(pod, "podAntiAffinity"):
        yield msgspec.json.encode(term, order="sorted"), term
    for container in pod.spec.containers:
        yield from ((port.host_port, {}) for port in container.ports if port.host_port)


def terms_about_itself(pod: objects.Pod, kind: str) -> Iterator[node_selection.Selector]:
    for term in pod.spec.affinity.get(kind, {}).get(objects.REQUIRED_AFFINITY) or ():
        if node_selection.selects_labels(term.get("labelSelector"), pod.metadata.labels):
            yield term


def _label_values(snapshot: snapshots.Snapshot, key: str) -> Any:
    """By row."""
    nodes = snapshot.ledger.nodes
    return np.array(
        [nodes[name].labels.get(key, "") if name in nodes else "" for name in snapshot.ledger.fleet().names]
    )


def _domains(
    snapshot: snapshots.Snapshot, members: Sequence[Member], *, with_preferences: bool
) -> Iterator[node_arrays.Flags]:
    """By row, the sets of nodes to try in turn."""
    fleet = snapshot.ledger.fleet()
    keys = {
        term["topologyKey"]
        for member in members
        for term in terms_about_itself(member.request.pod, "podAffinity")
    }
    required = [np.ones(len(fleet.names), dtype=bool)]
    for key in sorted(keys):
        domains = _split(snapshot, key, members)
        required = [both for one in required for other in domains if (both := one & other).any()]
    if with_preferences:
        welcome = np.ones(len(fleet.names), dtype=bool)
        welcome[fleet.rows(sorted(snapshot.ledger.discouraged))] = False
        preferred = _split(snapshot, names.CLIQUE, members) if snapshot.ledger.has_cliques else []
        for wish in (*preferred, *([] if welcome.all() else [welcome])):
            yield from (domain & wish & welcome for domain in required)
    yield from required


def _split(snapshot: snapshots.Snapshot, key: str, members: Sequence[Member]) -> list[node_arrays.Flags]:
    values = _label_values(snapshot, key)
    return [values == value for value in np.unique(values[members[0].rows]) if value]
