"""For each obstacle, the changes that could remove it, and the cheapest ways to combine them."""

import dataclasses
import itertools
import math
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from cli.cluster import status_text
from cli.diagnose import cases, changes, node_filters, node_remedies, request_remedies
from extender import public as extender
from gpuslice.api import attachments, gangs, names, objects, records
from gpuslice.text import spelling, units
from policies.api import policy_set, schema
from webhook import public as webhook

Change = changes.Change
Remedy = changes.Remedy
replace = msgspec.structs.replace

_MOST_CHANGES = 3
_MOST_ENDED = 8
_AGENT_FAULTS = ("agent_away", "draining", "totals_behind", "bad_inventory")
_SHORTAGES = ("no_memory", "no_core", "crowded", "no_combination", "other_namespace", "bad_placement")
_CURED_BY_ENDS = (
    *_SHORTAGES,
    "linked_in_use",
    "replica",
    "core_quota",
    "over_quota",
    "queue_limit",
    node_filters.RESOURCE,
)
_CHOICES = {
    "models": names.MODELS,
    "exclude_models": names.EXCLUDE_MODELS,
    "uuids": names.UUIDS,
    "exclude_uuids": names.EXCLUDE_UUIDS,
}


def plans(case: cases.Case, so_far: tuple[Remedy, ...] = ()) -> Iterator[tuple[Remedy, ...]]:
    """Each ends with the pod fitting, or with a change whose effect cannot be worked out."""
    obstacle = case.obstacle
    if obstacle is None:
        yield so_far
        return
    if len(so_far) == _MOST_CHANGES:
        return
    for source in (
        request_remedies.remedies,
        node_remedies.remedies,
        _of_the_cards,
        _of_the_choices,
        _of_the_policy,
        _of_the_cordons,
        _of_the_queue,
        _ending,
    ):
        for remedy in source(case, obstacle):
            if any(step.kind == remedy.kind for step in so_far):
                continue
            if remedy.after is None:
                yield (*so_far, remedy)
            elif remedy.after.obstacle != obstacle:
                yield from plans(remedy.after, (*so_far, remedy))


def _of_the_cards(case: cases.Case, obstacle: node_filters.Obstacle) -> Iterator[Remedy]:
    name, inventory = case.node.metadata.name, case.inventory
    command = f"kubectl label node {name} {names.NODE}=true --overwrite"
    if obstacle.code == "no_agent":
        text = f"run the agent on {name}, if it has cards; `gpuslice doctor` says why one does not start"
        yield Remedy("agent", 1.0, Change(text, command=command, checked=False), None)
    elif obstacle.code in _AGENT_FAULTS:
        change = Change(
            f"get the agent of {name} running again",
            command=command if case.node.metadata.labels.get(names.NODE) == "false" else "gpuslice doctor",
            checked=bool(inventory),
        )
        status = objects.NodeStatus(
            {k: v for k, v in case.node.status.allocatable.items() if not k.startswith(names.PREFIX)}
            | {names.SLOT: "1"}
        )
        back = dataclasses.replace(case, node=replace(case.node, status=status))
        yield Remedy(
            "agent",
            0.3,
            change,
            back.with_inventory(replace(inventory, draining=False)) if inventory else None,
        )
    elif inventory and obstacle is case.card_obstacle:
        failed = [card for card in inventory.cards if not card.healthy]
        for some in [[card] for card in failed] + [failed[:count] for count in range(2, len(failed) + 1)]:
            mended = tuple(replace(card, healthy=True) if card in some else card for card in inventory.cards)
            text = "; ".join(
                f"repair card {card.uuid} of {name}: {card.problem or 'it is unhealthy'}" for card in some
            )
            yield Remedy(
                "repair",
                0.2 + 0.1 * len(some),
                Change(text),
                case.with_inventory(replace(inventory, cards=mended)),
            )
        for left in inventory.left_out[:1] if obstacle.code != "over_quota" else ():
            change = Change(f"offer card {left.uuid} ({left.model}) of {name}: {left.reason}", checked=False)
            yield Remedy("offer", 1.0, change, None)


def _of_the_choices(case: cases.Case, obstacle: node_filters.Obstacle) -> Iterator[Remedy]:
    if obstacle is not case.card_obstacle:
        return
    intent, annotations = case.intent, case.pod.metadata.annotations
    asks = [ask for its in intent.containers.values() for ask in its]
    for field, key in _CHOICES.items():
        if case.pod.spec.has_our_claims and any(getattr(ask.select, field) for ask in asks):
            change = Change(f"remove the claim's selector on the {field.removeprefix('exclude_')[:-1]}")
            containers = {
                name: tuple(replace(ask, select=replace(ask.select, **{field: ()})) for ask in its)
                for name, its in intent.containers.items()
            }
            yield Remedy(
                f"claim {field}", 0.5, change, case.with_intent(replace(intent, containers=containers))
            )
        if getattr(intent.select, field):
            written = sorted(webhook.synonyms(key) & annotations.keys())
            text = "remove the annotation " + " and ".join(
                f"{name}: {spelling.quote(annotations[name])}" for name in written
            )
            change = Change(text, {"metadata": {"annotations": dict.fromkeys(written)}})
            if written:
                yield Remedy(
                    field,
                    0.5,
                    change,
                    case.with_intent(replace(intent, select=replace(intent.select, **{field: ()}))),
                )
    if intent.replicas == "apart":
        text, patch = f"set the annotation {names.REPLICAS}: prefer-apart", {names.REPLICAS: "prefer-apart"}
        change = Change(text, {"metadata": {"annotations": patch}})
        yield Remedy("replicas", 0.4, change, case.with_intent(replace(intent, replicas="prefer-apart")))
    if intent.linked:
        change = Change(
            f"remove the annotation {names.LINKS}", {"metadata": {"annotations": {names.LINKS: None}}}
        )
        if names.LINKS not in annotations:
            change = Change("remove the claim's constraint on nvlink")
        yield Remedy("links", 0.5, change, case.with_intent(replace(intent, linked=False)))
    if intent.arrangement in ("together", "apart"):
        change = Change(
            f"set the annotation {names.CONTAINERS}: any",
            {"metadata": {"annotations": {names.CONTAINERS: "any"}}},
        )
        yield Remedy("arrangement", 0.4, change, case.with_intent(replace(intent, arrangement="any")))


def _of_the_policy(case: cases.Case, obstacle: node_filters.Obstacle) -> Iterator[Remedy]:
    policy = case.policy

    def edit(
        which: schema.PlacementPolicy | schema.CardPolicy, cost: float, text: str, fields: dict[str, Any]
    ) -> Remedy:
        kind = type(which).__name__
        change = Change(
            f"in {kind} {which.name!r}, {text}", policy={"kind": kind, "name": which.name, "set": fields}
        )
        return Remedy(
            f"{which.name} {next(iter(fields))} {obstacle.subject}", cost, change, case.with_policy(which)
        )

    if obstacle.code == "over_quota":
        what = obstacle.subject

        def raised(amount: int) -> schema.PlacementPolicy:
            return replace(policy, quota=replace(policy.quota, **{what: amount}))

        def at(amount: int) -> cases.Case:
            # Without the other quota, so that this one alone is in the way.
            return case.with_policy(replace(policy, quota=schema.Quota(**{what: amount})))

        if least := changes.nearest(getattr(policy.quota, what), records.MAX_MIB, at, ["over_quota"]):
            shown = units.format_mib(least) if what == "memory" else least
            yield edit(raised(least), 0.7, f"raise quota.{what} to {shown}", {"quota": {what: shown}})
    elif obstacle is case.card_obstacle:
        if policy.require != schema.Require():
            yield edit(replace(policy, require=schema.Require()), 0.85, "loosen `require`", {"require": None})
        if policy.containers != "any":
            yield edit(
                replace(policy, containers="any"), 0.85, "set `containers: any`", {"containers": "any"}
            )
        for rules in case.policies.cards:
            if rules.withdraw and not policy_set.is_cordon(rules):
                yield edit(replace(rules, withdraw=()), 0.85, "empty `withdraw`", {"withdraw": None})


def _of_the_cordons(case: cases.Case, obstacle: node_filters.Obstacle) -> Iterator[Remedy]:
    here = case.inventory.uuids if case.inventory and obstacle is case.card_obstacle else []
    for cordon in filter(policy_set.is_cordon, case.policies.cards):
        if (uuid := cordon.withdraw[0]) in here:
            command = shlex.join(["kubectl", "gpuslice", "uncordon", case.node.metadata.name, "--card", uuid])
            change = Change(f"uncordon card {uuid}", command=command)
            yield Remedy(cordon.name, 0.6, change, case.with_policy(replace(cordon, withdraw=())))


def _of_the_queue(case: cases.Case, obstacle: node_filters.Obstacle) -> Iterator[Remedy]:
    if obstacle.code != "queue_limit":
        return
    queue = case.policies.queue_for(case.pod.metadata.namespace)
    for what, now in extender.bound_of(queue.limit).items():

        def at(amount: int, what: str = what) -> cases.Case:
            return case.with_policy(replace(queue, limit=replace(queue.limit, **{what: amount})))

        if least := changes.nearest(math.floor(now), records.MAX_MIB, at, [obstacle.code]):
            shown = units.format_mib(least) if what == "memory" else least
            policy = {"kind": "Queue", "name": queue.name, "set": {"limit": {what: shown}}}
            change = Change(f"in Queue {queue.name!r}, raise limit.{what} to {shown}", policy=policy)
            yield Remedy("limit", 0.7, change, at(least))


def _may_be_deleted(case: cases.Case, uids: Sequence[str]) -> bool:
    """Not if a budget protects them, a gang needs them, or the pod's own controller would replace them."""
    claims, own = [case.claims[uid] for uid in uids], case.pod.metadata.controller
    owners = (case.tenants[uid].metadata.controller for uid in uids)
    return not (
        any(claim.gang for claim in claims)
        or any(own and owner and owner.uid == own.uid for owner in owners)
        or extender.blocking_budgets(case.budgets, claims)
    )


def _ending(case: cases.Case, obstacle: node_filters.Obstacle) -> Iterator[Remedy]:
    """Pods whose end would make room: one if any will do, and else a set with none to spare."""
    if obstacle.code not in _CURED_BY_ENDS:
        return

    def helps(uids: Sequence[str]) -> bool:
        return case.without(*uids).obstacle is None

    def size(uid: str) -> tuple[bool, bool, int]:
        claim = case.claims[uid]
        return (
            not _may_be_deleted(case, [uid]),
            claim.namespace != case.pod.metadata.namespace,
            claim.memory_mib,
        )

    # Only GPU pods: the others are mostly the node's own daemons.
    uids = sorted(
        (uid for uid in case.tenants if uid in case.claims and case.claims[uid].cards != {}), key=size
    )
    if attachment := attachments.of(case.pod):
        uids = [uid for uid in uids if uid != attachment.uid]  # it would end with its target
    if gang := gangs.of(case.pod.metadata):
        uids = [uid for uid in uids if case.claims[uid].gang != gang.key]
    if not helps(uids):
        return
    ended = next(([uid] for uid in uids if helps([uid])), uids)
    for uid in reversed(uids) if len(ended) > 1 else ():
        if helps(fewer := [other for other in ended if other != uid]):
            ended = fewer
    if len(ended) <= _MOST_ENDED:
        pods = sorted(
            (case.tenants[uid].metadata.namespace, case.tenants[uid].metadata.name) for uid in ended
        )
        # Deleting an attach pod that is being released frees nothing: the card has to be closed.
        going = {
            (pod.metadata.namespace, pod.metadata.name)
            for pod in map(case.tenants.__getitem__, ended)
            if pod.in_use and status_text.attachment(pod) == status_text.RELEASING
        }
        deleted = [pod for pod in pods if pod not in going] if _may_be_deleted(case, ended) else []
        command = " && ".join(
            shlex.join(["kubectl", "delete", "pod", "-n", namespace, *(name for _, name in its)])
            for namespace, its in itertools.groupby(deleted, key=lambda pod: pod[0])
        )
        text = f"wait for {spelling.listing(['/'.join(pod) for pod in pods], _MOST_ENDED)} to end"
        yield Remedy("end", 0.7 + 0.1 * len(ended), Change(text, command=command), case.without(*ended))
