"""What a policy edit would do to today's pods. It works on a copy of the cluster, and does no I/O."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from cli.simulation import cluster_copy
from gpuslice.api import names, objects
from policies.api import policy_set, schema

Kind = Literal["policy", "refused", "waits", "moves", "runs", "scheduler", "queue", "borrows"]


class Snapshot(NamedTuple):
    policies: Sequence[schema.Policy]
    namespace_labels: Mapping[str, Mapping[str, str]]
    nodes: Sequence[objects.Node]
    pods: Sequence[dict[str, Any]]  # whole, as admission reads them


class Effect(msgspec.Struct, frozen=True):
    pod: str
    effect: Kind
    detail: str


def merged(stored: Sequence[schema.Policy], edit: Sequence[schema.Policy]) -> list[schema.Policy]:
    """A policy replaces the one of its kind and name. There is only one Settings, whatever its name."""
    by_key = {
        (type(policy), "" if isinstance(policy, schema.Settings) else policy.name): policy
        for policy in (*stored, *edit)
    }
    return list(by_key.values())


def effects(snapshot: Snapshot, edit: Sequence[schema.Policy]) -> list[Effect]:
    """Each pod is tried with and without the edit, so that only what the edit causes is reported."""
    pods = [cluster_copy.Pod(body, msgspec.convert(body, objects.Pod)) for body in snapshot.pods]
    live = [pod for pod in pods if not pod.typed.released]
    before, after = (
        cluster_copy.World(policy_set.PolicySet(policies, snapshot.namespace_labels), snapshot.nodes, live)
        for policies in (snapshot.policies, merged(snapshot.policies, edit))
    )
    staying = [pod for pod in live if not (pod.typed.finished or pod.typed.metadata.deletion_timestamp)]
    found = [effect for pod in staying for effect in _if_created_again(pod, before, after)]
    found += [
        effect for pod in staying if pod.typed.gpu_containers for effect in _in_queue(pod, before, after)
    ]
    waiting = [pod for pod in staying if pod.typed.gpu_containers and not pod.typed.spec.node_name]
    # These come last, since each takes its room, and in the order of the scheduler's queue.
    waiting.sort(
        key=lambda pod: (-pod.typed.spec.priority, pod.body["metadata"].get("creationTimestamp", ""))
    )
    found += [effect for pod in waiting for effect in _while_waiting(pod, before, after)]
    return sorted(found, key=lambda effect: effect.pod)


def _if_created_again(
    pod: cluster_copy.Pod, before: cluster_copy.World, after: cluster_copy.World
) -> Iterator[Effect]:
    key = pod.typed.key
    was, now = before.admit(pod), after.admit(pod)
    old, new = before.policy_of(pod), after.policy_of(pod)
    if old.name != new.name and (pod.typed.gpu_containers or old.cpu_only_pods or new.cpu_only_pods):
        yield Effect(key, "policy", f"from {old.name or '(none)'} to {new.name or '(none)'}")
    if isinstance(now, str):
        if not isinstance(was, str):
            yield Effect(key, "refused", now)
        return
    if not isinstance(was, str) and (was.typed.spec.scheduler_name in names.SCHEDULERS) != (
        now.typed.spec.scheduler_name in names.SCHEDULERS
    ):
        yield Effect(key, "scheduler", now.typed.spec.scheduler_name)
    if now.typed.gpu_containers and pod.typed.spec.node_name and not isinstance(was, str):
        yield from _if_placed_again(pod, (before, was), (after, now), anew=old.strategy != new.strategy)


def _in_queue(
    pod: cluster_copy.Pod, before: cluster_copy.World, after: cluster_copy.World
) -> Iterator[Effect]:
    old, new = (world.queue_of(pod).name or "(none)" for world in (before, after))
    if old != new:
        yield Effect(pod.typed.key, "queue", f"from {old} to {new}")
    if (borrowing := after.borrowing(pod)) and not before.borrowing(pod):
        yield Effect(pod.typed.key, "borrows", borrowing)


def _if_placed_again(
    pod: cluster_copy.Pod,
    before: tuple[cluster_copy.World, cluster_copy.Pod],
    after: tuple[cluster_copy.World, cluster_copy.Pod],
    *,
    anew: bool,
) -> Iterator[Effect]:
    """A pod whose cards still suit it is not said to move, unless `anew`: its strategy has changed."""
    could_stay, can_stay = (world.keeps_cards(admitted, pod) for world, admitted in (before, after))
    if can_stay and not anew:
        return
    was, now = (world.try_again(admitted) for world, admitted in (before, after))
    if isinstance(now, str):
        if not isinstance(was, str):
            yield Effect(pod.typed.key, "waits", now)
    elif now.uuids != after[0].uuids_of(pod) and (now != was or could_stay != can_stay):
        yield Effect(pod.typed.key, "moves", str(now))


def _while_waiting(
    pod: cluster_copy.Pod, before: cluster_copy.World, after: cluster_copy.World
) -> Iterator[Effect]:
    was, now = before.place(pod), after.place(pod)
    if isinstance(was, str) and not isinstance(now, str):
        yield Effect(pod.typed.key, "runs", str(now))
    elif isinstance(now, str) and not isinstance(was, str):
        yield Effect(pod.typed.key, "waits", now)
