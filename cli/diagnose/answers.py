"""Puts the answer together. `-o json` prints it, so a field never changes its name or meaning."""

import shlex
import time
from collections.abc import Sequence

import msgspec

from cli.checks import pods
from cli.cluster import status_text
from cli.diagnose import (
    attached,
    cases,
    changes,
    clusters,
    facts,
    node_filters,
    remedies,
    request_remedies,
    shares,
    standing_text,
)
from extender import public as extender
from gpuslice.api import attachments, names, pod_allocations, reasons, records
from gpuslice.text import spelling
from webhook import public as webhook

_NEAREST = 3
_SEARCHED = 6  # nodes, of the nearest, on which changes are tried
_PLANS = 3
_NO_GPU = [("containers", "no GPU")]


class Obstacle(records.Value, frozen=True):
    code: str
    text: str


class NearNode(records.Value, frozen=True):
    name: str
    obstacles: list[Obstacle]


class Plan(records.Value, frozen=True):
    node: str
    changes: list[changes.Change]


class Answer(records.Value, frozen=True, omit_defaults=False):
    pod: str
    state: str  # `waiting` until it has a node, and then its phase in lower case
    summary: str
    request: list[tuple[str, str]]
    policy: str
    shares: list[str]
    scheduler: str  # its own message
    nearest: list[NearNode]
    plans: list[Plan]  # the smallest first
    notes: list[str]
    missing: list[str]  # the rights that a full answer needs
    attached: tuple[str, ...] = ()  # a line for each of its attach pods
    holder_for: str = ""  # the container and pod that get its share
    queue: tuple[str, ...] = ()  # its queue, its place in line, kept room, and what stops it from evicting


def answer(known: facts.Facts) -> Answer:
    to = attachments.of(known.pod)
    return msgspec.structs.replace(
        _as_any_pod(known),
        attached=tuple(attached.lines(known)),
        holder_for=f"container {spelling.quote(to.container)} of pod {to.pod}" if to else "",
    )


def _as_any_pod(known: facts.Facts) -> Answer:
    pod = known.pod
    policy = known.policies and known.policies.placement_for(
        pod.metadata.namespace, attachments.policy_labels(pod)
    )
    described = webhook.describe_policy(policy) if policy else "unknown"
    intent = cases.intent_of(pod)
    request = webhook.describe_intent(intent) if intent else _foreign_request(pod)
    if pod.spec.node_name:
        state = "terminating" if pod.metadata.deletion_timestamp else pod.status.phase.lower()
        placed_under, granted = _placement(known)
        if placed_under is not None and (not policy or placed_under != policy.name):
            described = f"{placed_under or 'none'} when it was placed" + (
                f"; now {described}" if policy else ""
            )
        fine = pod.status.phase == "Succeeded" or pods.is_ready({"status": known.status})
        trouble = "" if fine else f": {known.status.get('message') or pods.trouble({'status': known.status})}"
        summary = f"is {state} on {pod.spec.node_name}{trouble}"
        if pod.in_use and status_text.attachment(pod) == status_text.RELEASING:
            summary += "; its share stays taken until the card is closed"
        return Answer(pod.key, state, summary, request, described, granted, "", [], [], [], known.missing)
    said = _scheduler_message(known)
    if known.nodes is None or known.pods is None or known.policies is None:
        summary = _apart_from_nodes(pod, said) or "is waiting"
        return Answer(pod.key, "waiting", summary, request, described, [], said, [], [], [], known.missing)
    cluster = clusters.Cluster(known.nodes, known.pods, known.policies, pod, known.budgets or (), known.gang)
    ranked = [
        cluster.case(node) for node in cluster.nearest_first(wants_cards=request != _NO_GPU)[:_SEARCHED]
    ]
    if fitting := [case.node.metadata.name for case in ranked if case.obstacle is None]:
        summary = f"has room on {spelling.listing(fitting[:_NEAREST], _NEAREST)}, so " + (
            "the scheduler is about to try again, or its message names the cause"
            if said
            else "it should start soon"
        )
        ranked = []
    else:
        summary = (
            f"is waiting: {ranked[0].obstacle.text}"
            if ranked and ranked[0].obstacle
            else "has no node to go to"
        )
    nearest = [NearNode(case.node.metadata.name, _obstacles(case)) for case in ranked[:_NEAREST]]
    standing = cluster.standing
    summary = _apart_from_nodes(pod, said) or (f"is waiting: {standing.gang}" if standing.gang else summary)
    notes = list(cluster.left_out()) if not fitting and request != _NO_GPU else []
    plans = _plans(ranked)
    if standing.gang and standing.members_missing != 1:  # a plan makes room for one member
        plans = list(map(_unchecked, plans))
    if standing.moves:
        plans = [_defragmenting(pod, standing), *plans][:_PLANS]
    notes += [
        f"it would fit if other pods were moved, but {budget.obstacle}"
        for budget in standing.budgets_against_moves
    ]
    found = Answer(
        pod.key, "waiting", summary, request, described, [], said, nearest, plans, notes, known.missing
    )
    return msgspec.structs.replace(found, queue=tuple(standing_text.lines(standing, pod.metadata.uid)))


def _defragmenting(pod: facts.Pod, standing: extender.Standing) -> Plan:
    moved = spelling.listing([f"{claim.namespace}/{claim.name}" for claim in standing.moves], _NEAREST)
    command = shlex.join(
        ["kubectl", "gpuslice", "defrag", "--for", pod.metadata.name, "-n", pod.metadata.namespace]
    )
    return Plan(
        standing.node, [changes.Change(f"move {moved} to other cards, which have room", command=command)]
    )


def _unchecked(plan: Plan) -> Plan:
    return Plan(plan.node, [msgspec.structs.replace(change, checked=False) for change in plan.changes])


def _foreign_request(pod: facts.Pod) -> list[tuple[str, str]]:
    return [
        (f"container {spelling.quote(container.name)}", f"{name}: {amount}, which is left to NVIDIA's plugin")
        for container in pod.spec.all_containers
        for name, amount in container.resources.limits.items()
        if webhook.is_nvidia_resource(name)
    ] or (
        [("containers", f"unknown: {names.INTENT} is missing or unreadable")]
        if pod.gpu_containers
        else _NO_GPU
    )


def _placement(known: facts.Facts) -> tuple[str | None, list[str]]:
    if not known.pod.gpu_containers:
        return None, []
    try:
        placement = pod_allocations.placement_of(known.pod)
    except records.RecordError as error:
        return None, [str(error)]
    cards = shares.cards(known)
    return placement.policy, [
        f"container {spelling.quote(name)} has {shares.text(share, cards.get(share.uuid))}"
        for name, its in placement.containers.items()
        for share in its
    ]


def _scheduler_message(known: facts.Facts) -> str:
    conditions = known.status.get("conditions", ())
    message: str = next(
        (condition.get("message", "") for condition in conditions if condition["type"] == "PodScheduled"), ""
    )
    return reasons.tidy(message)


def _apart_from_nodes(pod: facts.Pod, said: str) -> str:
    if gates := [gate.get("name", "") for gate in pod.spec.scheduling_gates]:
        return (
            f"is held by the scheduling gate {spelling.listing(gates, _NEAREST)}; whoever set it removes it"
        )
    nomination = pod.record(records.Nomination)
    if (nomination and nomination.expires > time.time()) or pod.status.nominated_node_name:
        return "has preempted other pods, and waits for them to end"
    if not said:
        return f"is yet to be tried by scheduler {pod.spec.scheduler_name}; `gpuslice doctor` checks ours"
    return ""


def _obstacles(case: cases.Case) -> list[Obstacle]:
    every = [*node_filters.obstacles(case.pod, case.node, case.taken), case.card_obstacle]
    return [Obstacle(obstacle.code, obstacle.text) for obstacle in every if obstacle]


def _plans(ranked: Sequence[cases.Case]) -> list[Plan]:
    found = [(plan, case) for case in ranked for plan in remedies.plans(case)]
    found.sort(
        key=lambda pair: (
            any(not step.change.checked for step in pair[0]),
            sum(step.cost for step in pair[0]),
        )
    )
    kept: dict[frozenset[str], Plan] = {}
    for plan, case in found:
        kinds = frozenset(step.kind for step in plan)
        if not any(other <= kinds for other in kept):
            kept[kinds] = Plan(case.node.metadata.name, request_remedies.combined(case, plan))
    return list(kept.values())[:_PLANS]
