"""The steps of preemption that read or change the books. Each is one step under the scheduler's lock."""

import contextlib
from collections.abc import Mapping, Sequence

from extender.allocator import quotas
from extender.cache import nominations
from extender.framework import pod_info, pod_requests
from extender.preemption import victims
from extender.scheduler import cycle
from gpuslice.api import objects, records


def may_preempt(scheduler: cycle.Scheduler, pod: objects.Pod) -> bool:
    """Not while the victims of its last preemption are still ending."""
    uid = pod.metadata.uid
    with scheduler.lock:
        return (
            min(scheduler.ledger.priorities, default=pod.spec.priority) < pod.spec.priority
            and pod.spec.preemption_policy != "Never"
            and uid in scheduler.waiting
            and not scheduler.nominations.is_pending(uid)
        )


def scenes(
    scheduler: cycle.Scheduler, pod: objects.Pod, doomed: Mapping[str, Sequence[str]]
) -> tuple[pod_requests.Demand, list[victims.Scene]]:
    """Copies of these nodes to plan on. `doomed` are the pods that the scheduler would evict anyway."""
    with scheduler.lock, scheduler.nominations.usable_by(pod.metadata.uid):
        scenes = []
        for name in doomed.keys() & scheduler.ledger.nodes.keys():
            tenants = dict(scheduler.ledger.by_node.get(name, {}))
            lower = [
                uid
                for uid, claim in tenants.items()
                if claim.cards
                and claim.priority < pod.spec.priority
                and uid not in scheduler.attempts
                and not claim.lingering
            ]
            leaving = [
                *doomed[name],
                *(uid for uid in lower if tenants[uid].ending or nominations.is_key(uid)),
            ]
            candidates = [uid for uid in lower if uid not in leaving]
            known = [uid for uid in leaving if uid in tenants]
            scenes.append(victims.Scene(name, scheduler.ledger.nodes[name], tenants, candidates, known))
        return scheduler.planner.demand(pod), sorted(scenes, key=lambda scene: scene.name)


def nominate(
    scheduler: cycle.Scheduler, pod: objects.Pod, nomination: records.Nomination, plan: victims.Plan
) -> bool:
    """False if the plan has been overtaken: the pod has a place, or the room would not be enough."""
    uid, ledger = pod.metadata.uid, scheduler.ledger
    with scheduler.lock:
        if uid in ledger.claims:
            return False
        scheduler.nominations.end(uid)
        with contextlib.ExitStack() as absent:
            for gone in plan.victims | plan.leaving:
                absent.enter_context(ledger.without(gone))
            try:
                policy = pod_requests.policy_of(pod, scheduler.planner.policies())
                quotas.check(pod_info.of_placed(pod, *plan.choice), policy, ledger)
            except pod_requests.Unplaceable:
                return False
            scheduler.nominations.add(pod, nomination)
            if uid not in scheduler.nominations or not ledger.is_sound(nominations.key(uid)):
                scheduler.nominations.end(uid)
                return False
        for displaced in filter(nominations.is_key, plan.leaving):
            scheduler.nominations.end(displaced)
        return True
