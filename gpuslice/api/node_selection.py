"""Kubernetes' selectors, and those of kube-scheduler's tests of a node that do not depend on its pods."""

from collections.abc import Iterable, Mapping
from typing import Any

from gpuslice.api import objects

Labels = Mapping[str, str]
Selector = Mapping[str, Any]  # as the API has it

CORDON_TAINT = objects.Taint("node.kubernetes.io/unschedulable", "NoSchedule")


def admits(spec: objects.PodSpec, name: str, labels: Labels, node: objects.NodeSpec) -> bool:
    """By the pod's node selector, node affinity and tolerations."""
    return (
        spec.node_selector.items() <= labels.items()
        and selects_node(required_node_affinity(spec), name, labels)
        and not any(untolerated(spec, node))
    )


def required_node_affinity(spec: objects.PodSpec) -> Selector:
    return spec.affinity.get("nodeAffinity", {}).get(objects.REQUIRED_AFFINITY) or {}


def untolerated(spec: objects.PodSpec, node: objects.NodeSpec) -> list[objects.Taint]:
    """A cordon comes first, as `CORDON_TAINT`."""
    taints = [
        taint for taint in node.taints if taint.effect != "PreferNoSchedule" and taint.key != CORDON_TAINT.key
    ]
    return [
        taint
        for taint in [CORDON_TAINT] * node.unschedulable + taints
        if not _tolerates(spec.tolerations, taint)
    ]


def selects_node(selector: Selector, name: str, labels: Labels) -> bool:
    """An empty one selects every node."""
    return not selector or any(_matches(term, name, labels) for term in selector.get("nodeSelectorTerms", ()))


def selects_labels(selector: Selector | None, labels: Labels) -> bool:
    return (
        selector is not None
        and (selector.get("matchLabels") or {}).items() <= labels.items()
        and all(_holds(test, labels.get(test["key"])) for test in selector.get("matchExpressions") or ())
    )


def _tolerates(tolerations: Iterable[objects.Toleration], taint: objects.Taint) -> bool:
    return any(
        toleration.effect in ("", taint.effect)
        and toleration.key in ("", taint.key)
        and (toleration.operator == "Exists" or toleration.value == taint.value)
        for toleration in tolerations
    )


def _matches(term: Selector, name: str, labels: Labels) -> bool:
    tests = [
        *((test, labels) for test in term.get("matchExpressions", ())),
        *((test, {"metadata.name": name}) for test in term.get("matchFields", ())),
    ]
    return bool(tests) and all(_holds(test, known.get(test["key"])) for test, known in tests)


def _holds(test: Selector, value: str | None) -> bool:
    values = test.get("values") or []
    if test["operator"] in ("Gt", "Lt"):
        try:
            difference = int(value or "") - int(values[0])
        except (ValueError, IndexError):
            return False
        return difference > 0 if test["operator"] == "Gt" else difference < 0
    outcomes = {"In": value in values, "NotIn": value not in values, "Exists": value is not None}
    return outcomes.get(test["operator"], value is None)
