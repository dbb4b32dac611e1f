"""Filter's answer for a pod that is placed alone."""

from collections.abc import Sequence
from typing import NamedTuple

from extender.allocator import snapshots
from extender.framework import pod_requests
from gpuslice.api import objects, reasons

_TEXTS = {reason: reason.value for reason in reasons.Reason}  # for thousands of nodes, `value` is slow


class Verdict(NamedTuple):
    nodes: list[str]
    refused: dict[str, str]


def only(node: str, offered: Sequence[str]) -> Verdict:
    if node in offered:
        return Verdict([node], {})
    return Verdict([], dict.fromkeys(offered, f"the pod is being bound to {node}"))


def choose(
    snapshot: snapshots.Snapshot,
    request: pod_requests.Request,
    nodes: Sequence[str],
    *,
    quick: bool,
    pick: bool,
) -> tuple[Verdict, str]:
    """The best node or, unless it must `pick`, all for kube-scheduler to weigh. A refusal has a code."""
    demand, tainted = request.demand, snapshot.ledger.discouraged
    has_preferences = _has_preferences(request.pod) or bool(tainted and not tainted.isdisjoint(nodes))
    has_preferences &= not pick
    if not has_preferences and (node := snapshot.best_if_offered(demand, nodes)):
        return Verdict([node], {}), ""
    evaluation = snapshot.evaluate(demand, nodes, quick=quick)
    if (best := evaluation.best()) is None:
        refused = {node: _TEXTS[reason] for node, reason in evaluation.explain().items()}
        nearest = reasons.nearest(refused.values())
        return Verdict([], refused), nearest.code if nearest else "other"
    if has_preferences or not (demand.parts or evaluation.all_have_cards()):
        return Verdict(evaluation.feasible(), {}), ""
    return Verdict([best], {}), ""


def _has_preferences(pod: objects.Pod) -> bool:
    """Whether the pod has a preferred affinity or spread, which only kube-scheduler can weigh."""
    spec = pod.spec
    return any(
        affinity.get("preferredDuringSchedulingIgnoredDuringExecution") for affinity in spec.affinity.values()
    ) or any(rule.get("whenUnsatisfiable") == "ScheduleAnyway" for rule in spec.topology_spread_constraints)
