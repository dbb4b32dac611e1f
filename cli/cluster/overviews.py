"""Makes the overview from nodes, pods, usage reports and policies. Grants are the extender's count."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence

from cli.cluster import attached_shares, fields, model, status_text
from extender import public as extender
from gpuslice.api import attachments, names, pod_allocations, records, usage_reports
from policies.api import policy_set, schema
from policies.codec import printer


def overview(
    nodes: Iterable[fields.Node],
    pods: Iterable[fields.Pod],
    reports: Mapping[str, usage_reports.Usage],
    policies: policy_set.PolicySet | None,
    *,
    all_pods: bool,
) -> model.Overview:
    """`reports` are by node. `policies` is None where they could not be read."""
    in_force = policies or policy_set.PolicySet()
    by_name = {policy.name: policy for policy in in_force.placements}
    uses = {(use.uid, use.container, use.uuid): use for usage in reports.values() for use in usage.containers}
    shown, held, cardless = [], [], {}
    claimed = collections.defaultdict[str, list[extender.Claim]](list)
    tenants = collections.defaultdict[str, list[model.Tenant]](list)
    for pod in sorted(pods, key=lambda pod: (pod.metadata.namespace, pod.metadata.name)):
        one, claim = _pod(pod)
        if claim:
            claimed[one.node].append(claim)
        if attachment := attachments.of(pod):
            one.target = attachment.pod
        if attachment and one.shares:
            held.append(attached_shares.Held(pod, one, attachment))
        elif one.shares or pod.gpu_containers:
            shown.append(one)
        else:
            cardless[one.uid] = one
    if held:
        attached_shares.credit(shown, held, cardless)
    for one in shown:
        tenants[one.node] += one.shares
        for tenant in one.shares:
            if use := uses.get((one.uid, tenant.container, tenant.uuid)):
                _measure(tenant, use, by_name.get(one.policy, policy_set.NO_POLICY))
    return model.Overview(
        nodes=[
            _node(
                node,
                claimed[name],
                tenants[name],
                reports.get(name, usage_reports.Usage()),
                policies,
                all_pods,
            )
            for name, node in sorted({node.metadata.name: node for node in nodes}.items())
            if name in claimed or _is_ours(node)
        ],
        pods=shown,
        policies=[
            model.Policy(kind=type(policy).__name__, name=policy.name, fields=list(printer.fields(policy)))
            for policy in in_force.all
        ],
    )


def _is_ours(node: fields.Node) -> bool:
    return names.INVENTORY in node.metadata.annotations or node.status.capacity.get(names.SLOT, "0") != "0"


def _pod(pod: fields.Pod) -> tuple[model.Pod, extender.Claim | None]:
    metadata, node = pod.metadata, pod.spec.node_name
    phase = pod.status.phase if node else "Waiting"
    containers = pod.gpu_containers
    shown = model.Pod(
        namespace=metadata.namespace,
        name=metadata.name,
        uid=metadata.uid,
        phase="Terminating" if metadata.deletion_timestamp else phase,
        created=metadata.creation_timestamp,
        node=node,
    )
    if not containers:
        return shown, None
    shown.asks = status_text.asks(metadata.annotations.get(names.INTENT, ""))
    if not node:
        shown.reason = status_text.reason(pod.status)
        return shown, None
    try:
        placement = pod_allocations.placement_of(pod)
    except records.RecordError as error:
        shown.fault = str(error)
        return shown, extender.claim_of_held(pod, node, None)
    shown.policy = placement.policy
    inits = {init.name for init in pod.spec.init_containers if init.restart_policy != "Always"}
    shown.shares = [
        model.Tenant(
            namespace=metadata.namespace,
            pod=metadata.name,
            container=container,
            node=node,
            uuid=share.uuid,
            init=container in inits,
            granted_mib=share.memory_mib,
            granted_core=share.core,
        )
        for container in containers
        for share in placement.containers[container]
    ]
    return shown, extender.claim_of_placed(pod, node, placement)


def _measure(tenant: model.Tenant, use: usage_reports.Use, policy: schema.PlacementPolicy) -> None:
    tenant.used_mib, tenant.used_core = use.used_mib, use.used_core if use.core_known else None
    tenant.idle_since = use.idle_since or None
    excess = use.used_mib - tenant.granted_mib
    tenant.over = excess > 0 and excess > policy.tolerance_mib(tenant.granted_mib)


def _node(
    node: fields.Node,
    claimed: Sequence[extender.Claim],
    tenants: Sequence[model.Tenant],
    usage: usage_reports.Usage,
    policies: policy_set.PolicySet | None,
    all_pods: bool,
) -> model.Node:
    name = node.metadata.name
    read = extender.read_node(node)
    if policies is None:
        read = read._replace(totals=None)  # whether they are behind depends on the policies
    state = extender.count_node(read, claimed, policies or policy_set.PolicySet())
    cards = {card.card.uuid: _card(index, card) for index, card in enumerate(state.cards)}
    granted_known = all_pods and all(claim.cards is not None for claim in claimed)
    for card in cards.values():
        card.granted_known, card.limit_known = granted_known, policies is not None
    for tenant in tenants:
        if held := cards.get(tenant.uuid):
            tenant.model, tenant.index = held.model, held.index
            held.tenants.append(tenant)
    for index, counted in enumerate(read.cards):
        cards[counted.uuid].cordoned = bool(policies and policies.is_cordoned(counted))
        cards[counted.uuid].tenants += (
            _from_other_tool(name, index, counted, other) for other in counted.others
        )
    _add_usage(name, cards, usage)
    fault = "; ".join([*_closures(node), *([state.fault.value] if state.fault else [])])
    for card_state in state.cards:
        _add_room(cards[card_state.card.uuid], card_state, node_open=not fault)
    addresses = sorted(node.status.addresses, key=lambda address: address.type != "InternalIP")
    inventory = node.record(records.Inventory) or records.Inventory(())
    return model.Node(
        name=name,
        address=addresses[0].address if addresses else "",
        fault=fault,
        cards=list(cards.values()),
        left_out=inventory.left_out,
        handover=inventory.handover,
    )


def _closures(node: fields.Node) -> Iterator[str]:
    """kube-scheduler never offers such a node to the extender, which therefore sees no fault in it."""
    if any(each.type == "Ready" and each.status != "True" for each in node.status.conditions):
        yield "the node is NotReady"
    if node.spec.unschedulable:
        yield "the node is cordoned"


def _add_room(card: model.Card, state: extender.CardState, *, node_open: bool) -> None:
    # A card that several namespaces had before `oneNamespace` was set takes the pods of none.
    contested = state.owner and len({tenant.namespace for tenant in card.tenants}) > 1
    crowded = state.used.containers >= state.limit.containers
    card.kept_for = "" if contested else state.owner
    if not (node_open and card.healthy) or card.withdrawn or contested or crowded:
        card.free_mib = card.largest_share_mib = 0
    elif card.granted_known and card.limit_known:
        card.free_mib = max(card.limit_mib - card.granted_mib, 0)
        card.largest_share_mib = min(card.free_mib, state.size_mib)


def _from_other_tool(node: str, index: int, card: records.Card, share: records.OtherShare) -> model.Tenant:
    namespace, _, pod = share.pod.partition("/")
    return model.Tenant(
        namespace=namespace,
        pod=pod,
        container=share.container,
        node=node,
        uuid=card.uuid,
        model=card.model,
        index=index,
        granted_mib=share.memory_mib,
        granted_core=share.core,
        other_tool=True,
    )


def _card(index: int, state: extender.CardState) -> model.Card:
    card = state.card
    return model.Card(
        index=index,
        uuid=card.uuid,
        parent=card.mig.parent if card.mig else "",
        model=card.model,
        memory_mib=card.memory_mib,
        limit_mib=state.limit.memory_mib,
        limit_core=state.limit.core,
        granted_mib=state.used.memory_mib,
        granted_core=state.used.core,
        healthy=card.healthy,
        problem=card.problem,
        withdrawn=state.withdrawn,
        level=card.level,
    )


def _add_usage(node: str, cards: Mapping[str, model.Card], usage: usage_reports.Usage) -> None:
    for uuid in cards.keys() & usage.cards:
        cards[uuid].used_mib = cards[uuid].used_core = 0
    for use in (*usage.containers, *usage.strays):
        if card := cards.get(use.uuid):
            card.used_mib = (card.used_mib or 0) + use.used_mib
            card.used_core = min((card.used_core or 0) + use.used_core, pod_allocations.WHOLE_CORE)
    for uuid in cards.keys() & {use.uuid for use in (*usage.containers, *usage.strays) if not use.core_known}:
        cards[uuid].used_core = None
    for use in usage.strays:
        if card := cards.get(use.uuid):
            namespace, _, pod = use.pod.rpartition("/")
            stray = model.Tenant(
                namespace=namespace,
                pod=pod,
                container=use.container,
                node=node,
                uuid=use.uuid,
                model=card.model,
                index=card.index,
                used_mib=use.used_mib,
                used_core=use.used_core if use.core_known else None,
            )
            card.strays.append(stray)
