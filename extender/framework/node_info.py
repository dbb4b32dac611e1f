"""Counts one node: its cards under the card policies, less what its pods hold."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from extender.framework import node_arrays, pod_info, pod_requests
from gpuslice.api import names, objects, pod_allocations, reasons, records
from policies.api import node_capacity, policy_set

Reason = reasons.Reason


class Node(NamedTuple):
    uid: str
    labels: Mapping[str, str]
    host: pod_allocations.HostAmount
    cards: tuple[records.Card, ...] = ()
    fault: Reason | None = None
    totals: Mapping[str, int] | None = None  # where the node advertises them
    spec: objects.NodeSpec = objects.NodeSpec()
    extended: tuple[tuple[str, int], ...] = ()  # its resources of other device plugins


def read_node(node: objects.Node) -> Node:
    allocatable = node.status.allocatable
    bare = Node(
        node.metadata.uid,
        node.metadata.labels,
        pod_allocations.host_amounts(allocatable),
        spec=node.spec,
        extended=tuple(pod_allocations.extended_amounts(allocatable).items()),
    )
    if not (inventory := node.record(records.Inventory)):
        published = names.INVENTORY in node.metadata.annotations
        return bare._replace(fault=Reason.BAD_INVENTORY if published else Reason.NO_AGENT)
    fault = None if allocatable.get(names.SLOT, "0") != "0" else Reason.AGENT_AWAY
    fault = fault or (Reason.LEFT_OUT if inventory.left_out and not inventory.cards else None)
    fault = Reason.DRAINING if inventory.draining else fault
    return bare._replace(cards=inventory.cards, fault=fault, totals=node_capacity.advertised(allocatable))


def count(
    node: Node, tenants: Iterable[pod_info.Claim], policies: policy_set.PolicySet
) -> node_arrays.NodeState:
    fault = node.fault or _totals_fault(node, policies)
    cpu, memory = node.host
    loads: dict[str, list[tuple[str, pod_allocations.CardAmount]]] = {}
    for claim in tenants:
        cpu -= claim.host[0]
        memory -= claim.host[1]
        if claim.cards is None:
            fault = fault or Reason.BAD_PLACEMENT
            continue
        for uuid, load in claim.cards.items():
            loads.setdefault(uuid, []).append((claim.namespace, load))
    cards = [
        _card(card, policies.rules_for(node.labels, card), loads.get(card.uuid, [])) for card in node.cards
    ]
    return node_arrays.NodeState(tuple(cards), fault, pod_allocations.HostAmount(max(cpu, 0), max(memory, 0)))


def _totals_fault(node: Node, policies: policy_set.PolicySet) -> Reason | None:
    """The kubelet would fail a pod for good if an edit had raised a limit and not yet the total."""
    if not node.totals:
        return None
    needed = node_capacity.of_cards(node.cards, node.labels, policies)
    return Reason.TOTALS_BEHIND if any(node.totals[name] < needed[name] for name in node.totals) else None


def _card(
    card: records.Card, rules: policy_set.CardRules, loads: list[tuple[str, pod_allocations.CardAmount]]
) -> node_arrays.CardState:
    size_mib = max(card.memory_mib - rules.reserve_mib, 0)
    limit = pod_allocations.CardAmount(
        int(size_mib * rules.memory_factor + 1e-6),
        int(pod_allocations.WHOLE_CORE * rules.core_factor + 1e-6),
        rules.max_containers,
    )
    for other in card.others:  # in those tools, all of the compute keeps the card to itself
        count = pod_allocations.ALL_CONTAINERS if other.core >= pod_allocations.WHOLE_CORE else 1
        loads = [
            *loads,
            (other.pod.partition("/")[0], pod_allocations.CardAmount(other.memory_mib, other.core, count)),
        ]
    memory_mib = core = containers = 0
    for _, load in loads:
        whole = load.containers == 1 and pod_requests.takes_whole_card(load.memory_mib, load.core, size_mib)
        memory_mib += max(load.memory_mib, limit.memory_mib) if whole else load.memory_mib
        core += max(load.core, limit.core) if whole else load.core
        containers += (
            limit.containers if load.containers == pod_allocations.ALL_CONTAINERS else load.containers
        )
    owners = {namespace for namespace, _ in loads} if rules.one_namespace else set()
    owner = node_arrays.SEVERAL_OWNERS if len(owners) > 1 else "".join(owners)
    used = pod_allocations.CardAmount(memory_mib, core, containers)
    return node_arrays.CardState(card, size_mib, limit, used, rules.withdrawn, owner)
