"""Moves pods so that waiting ones fit: when `gpuslice defrag` asks, or unasked if the Settings say so."""

import functools
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import msgspec

from extender.framework import pod_info, pod_requests
from extender.preemption import defragmenting, planning
from extender.scheduler import cycle, replacements
from gpuslice.api import defrag_requests, objects
from gpuslice.k8s import evictions, informer, kube
from gpuslice.server import logs
from policies.api import policy_set

log = logging.getLogger(__name__)

REASON = "Defragmented"

_SPARE_SECONDS = 60  # a StatefulSet makes the replacement only once the old pod has gone
_ROUND_SECONDS = 5.0
_MOST_OUTCOMES = 200
_NO_PLAN = (
    f"no {defragmenting.MOST_MOVES} or fewer pods that may be moved, and that have another place, "
    "would make room for it"
)

CarryOut = Callable[[planning.Preemption, str, Mapping[str, str]], bool]


class Defragmenter:
    """`step` must share its thread with preemption, so that the two never plan with the same pods."""

    def __init__(
        self,
        api: kube.Client,
        namespace: str,
        scheduler: cycle.Scheduler,
        policies: Callable[[], policy_set.PolicySet],
        evictor: evictions.Evictor,
        carry_out: CarryOut,
        budgets: Callable[[], planning.Budgets],
    ) -> None:
        self._api, self._scheduler, self._policies = api, scheduler, policies
        self._evictor, self._carry_out, self._budgets = evictor, carry_out, budgets
        self._config_maps = kube.namespaced(namespace, "configmaps")
        self._asked: objects.ConfigMap | None = None
        self._answered = ""  # the UID of the last request, which is carried out only once
        self._not_before = 0.0
        self._problems = logs.Problems(log)
        query = {"fieldSelector": f"metadata.name={defrag_requests.NAME}"}
        self.watch = informer.Watch(api, self._config_maps, objects.ConfigMap, self, query)

    @property
    def is_asked(self) -> bool:
        asked = self._asked
        return asked is not None and asked.metadata.uid != self._answered

    def put(self, config_map: objects.ConfigMap, /) -> None:
        self._asked = config_map if defrag_requests.request_in(config_map) else None

    def remove(self, config_map: objects.Object, /) -> None:
        if self._asked and self._asked.metadata.uid == config_map.metadata.uid:
            self._asked = None

    def step(self) -> None:
        if (asked := self._asked) and self.is_asked:
            self._answer(asked)
        elif self._policies().settings.defragment and time.monotonic() >= self._not_before:
            self._not_before = time.monotonic() + _ROUND_SECONDS
            for _ in self._run(defrag_requests.Request(), unasked=True):
                pass

    def _answer(self, asked: objects.ConfigMap) -> None:
        self._answered, request = asked.metadata.uid, defrag_requests.request_in(asked)
        age = time.time() - objects.seconds(asked.metadata.creation_timestamp or "")
        if not request or age > defrag_requests.VALID_SECONDS:
            return
        outcomes = list(self._run(request, unasked=False))
        outcomes.sort(key=lambda outcome: bool(outcome.problem))
        data = {defrag_requests.ANSWER: msgspec.json.encode(outcomes[:_MOST_OUTCOMES]).decode()}
        with kube.ignoring(404, 409, 422):  # the command has given up
            path = f"{self._config_maps}/{defrag_requests.NAME}"
            self._api.patch(path, {"metadata": {"uid": asked.metadata.uid}, "data": data})

    def _run(self, request: defrag_requests.Request, *, unasked: bool) -> Iterator[defrag_requests.Outcome]:
        if not (found := self._scheduler.to_defragment(time.monotonic(), unasked=unasked)):
            return
        (cluster, jobs), budgets, moved = found, self._budgets(), list[pod_info.Claim]()
        replacement, problems = replacements.finder(cluster.snapshot, self._reader()), dict[object, str]()
        for job in (job for job in jobs if not request.pod or request.pod in job.uids):
            if job.likeness not in problems:
                try:
                    plan = defragmenting.plan(cluster, job, replacement, budgets, moved)
                    if not plan:
                        problem = "" if unasked else _why_not(cluster, job, replacement, budgets, moved)
                except kube.ApiError as error:  # earlier jobs may have had pods moved, which must be told
                    plan, problem = None, f"the pods that might be moved cannot be read: {error}"
                if plan and not (problem := self._act(plan, request, len(moved), unasked=unasked)):
                    moved += [move.claim for move in plan.moves]
                    cluster.assume(plan.after)
                    yield defrag_requests.Outcome(job.name, tuple(map(_described, plan.moves)))
                    continue
                problems[job.likeness] = problem
            yield defrag_requests.Outcome(job.name, problem=problems[job.likeness])

    def _act(
        self, plan: defragmenting.Plan, request: defrag_requests.Request, earlier: int, *, unasked: bool
    ) -> str:
        """Returns what stopped it, if anything did."""
        if not plan.moves:
            return "it will fit without that, once the pods that are ending have gone"
        try:
            pods = [move.replacement.request.pod.metadata for move in plan.moves]
            originals = [
                msgspec.structs.replace(pod, name=move.claim.name, uid=move.uid)
                for pod, move in zip(pods, plan.moves, strict=True)
            ]
            self._evictor.admit(originals, dry_run=request.dry_run, planned=earlier * request.dry_run)
            if request.dry_run or self._move(plan, unasked=unasked):
                self._problems.report(None)
                return ""
        except (evictions.Withheld, kube.ApiError) as error:
            self._problems.report(f"cannot defragment for {plan.preemption.job.name}: {error}")
            done = [move.claim.name for move in plan.moves if self._evictor.has_evicted(move.uid)]
            return f"{error}" + f" (only {', '.join(done)} had been evicted by then)" * bool(done)
        return "the cluster has changed meanwhile; try again"

    def _move(self, plan: defragmenting.Plan, *, unasked: bool) -> bool:
        expires = time.time() + max(move.claim.grace_seconds for move in plan.moves) + _SPARE_SECONDS
        messages = {
            move.uid: f"evicted so that {plan.preemption.job.name} fits; "
            f"room on {move.choice.node} is held for the pod that replaces it"
            for move in plan.moves
        }
        try:
            held = self._scheduler.hold_replacements(plan, expires, time.monotonic(), unasked=unasked)
            return held and self._carry_out(plan.preemption, REASON, messages)
        finally:
            for move in plan.moves:
                if not self._evictor.has_evicted(move.uid):
                    self._scheduler.end_nomination(move.replacement.uid)
                    self._evictor.uncount()

    def _reader(self) -> replacements.ReadPod:
        """The ledger has too little of a running pod to place it again."""

        @functools.cache
        def on_node(node: str) -> dict[str, objects.Pod]:
            query = {"fieldSelector": f"spec.nodeName={node}"}
            return {
                pod.metadata.uid: pod
                for pod in informer.list_all(self._api, "/api/v1/pods", objects.Pod, query)
            }

        return lambda uid, claim: on_node(claim.node).get(uid)


def _why_not(
    cluster: planning.Cluster,
    job: planning.Job,
    replacement: defragmenting.Replacement,
    budgets: planning.Budgets,
    moved: Sequence[pod_info.Claim],
) -> str:
    try:
        cluster.snapshot.within_quota(job.members[0].request)
    except pod_requests.Unplaceable as error:
        return f"moving pods would not help: {error}"
    blocking = defragmenting.blocking_budgets(cluster, job, replacement, budgets, moved)
    return next((f"pods could be moved, but {its.obstacle}" for its in blocking), _NO_PLAN)


def _described(move: defragmenting.Move) -> defrag_requests.Move:
    cards = dict.fromkeys(
        share.uuid for shares in move.choice.placement.containers.values() for share in shares
    )
    name = f"{move.claim.namespace}/{move.claim.name}"
    return defrag_requests.Move(name, move.claim.node, move.choice.node, tuple(cards))
