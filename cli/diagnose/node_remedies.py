"""Remedies for what kube-scheduler holds against a node."""

import bisect
import dataclasses
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import msgspec

from cli.diagnose import cases, changes, facts, node_filters
from gpuslice.api import attachments, objects
from gpuslice.text import spelling, units

Change = changes.Change
Remedy = changes.Remedy
replace = msgspec.structs.replace


def remedies(case: cases.Case, obstacle: node_filters.Obstacle) -> Iterator[Remedy]:
    node, spec, subject = case.node, case.pod.spec, obstacle.subject
    name = node.metadata.name
    match obstacle.code:
        case node_filters.CORDON:
            after = dataclasses.replace(
                case, node=replace(node, spec=replace(node.spec, unschedulable=False))
            )
            yield Remedy(
                "uncordon", 0.6, Change(f"uncordon {name}", command=f"kubectl uncordon {name}"), after
            )
        case node_filters.TAINT if subject.startswith("node.kubernetes.io/"):
            others = [taint for taint in node.spec.taints if taint.key != subject]
            after = dataclasses.replace(case, node=replace(node, spec=replace(node.spec, taints=others)))
            change = Change(
                f"repair {name}, which is tainted {subject}", command=f"kubectl describe node {name}"
            )
            yield Remedy(subject, 0.9, change, after)
        case node_filters.TAINT:
            tolerations = (*spec.tolerations, facts.Toleration(subject, "Exists"))
            written = [
                {k: v for k, v in msgspec.to_builtins(toleration).items() if v} for toleration in tolerations
            ]
            patch = {"spec": {"tolerations": [fields for fields in written if not _is_default(fields)]}}
            change = Change(f"let the pod tolerate the taint {subject}", patch)
            yield Remedy(subject, 0.4, change, case.with_spec(tolerations=tolerations))
        case node_filters.SELECTOR | node_filters.AFFINITY if attachments.of(case.pod):
            return  # an attach pod has to be where its target is
        case node_filters.SELECTOR:
            kept = {key: value for key, value in spec.node_selector.items() if key != subject}
            change = Change(
                f"take {subject} out of its nodeSelector", {"spec": {"nodeSelector": {subject: None}}}
            )
            yield Remedy(subject, 0.7, change, case.with_spec(node_selector=kept))
        case node_filters.AFFINITY:
            change = Change(
                "remove its nodeName" if subject else "remove its node affinity",
                {"spec": {"affinity": {"nodeAffinity": None}, "nodeName": None}},
            )
            yield Remedy("affinity", 0.8, change, case.with_spec(affinity={}))
        case node_filters.RESOURCE if subject in ("cpu", "memory", "ephemeral-storage"):
            yield from _requesting_less(case, subject)


def _is_default(toleration: dict[str, Any]) -> bool:
    """The API server adds these itself, with a time limit that is not read here."""
    return toleration.get("key") in ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")


def _requesting_less(case: cases.Case, resource: str) -> Iterator[Remedy]:
    """The highest ceiling on each container's request under which the pod fits."""
    spec = case.pod.spec
    step = Fraction(1, 1000) if resource == "cpu" else Fraction(units.MIB)
    groups = {"containers": spec.containers, "initContainers": spec.init_containers}

    def amount(container: objects.Container) -> Fraction:
        return units.parse_quantity(container.resources.requests.get(resource, "0"))

    def under(steps: int) -> cases.Case:
        def capped(container: objects.Container) -> objects.Container:
            requests = container.resources.requests | {resource: node_filters.show(resource, steps * step)}
            return (
                replace(container, resources=replace(container.resources, requests=requests))
                if amount(container) > steps * step
                else container
            )

        return case.with_spec(
            containers=[*map(capped, spec.containers)], init_containers=[*map(capped, spec.init_containers)]
        )

    def too_much(steps: int) -> bool:
        return node_filters.requests(under(steps).pod.spec)[resource] > node_filters.free(
            case.node, case.taken, resource
        )

    largest = max(amount(container) for members in groups.values() for container in members)
    steps = bisect.bisect_left(range(1, math.ceil(largest / step) + 1), True, key=too_much)
    if not steps:
        return
    ceiling = node_filters.show(resource, steps * step)
    cut = {
        group: [container for container in members if amount(container) > steps * step]
        for group, members in groups.items()
    }
    lowered = [container for members in cut.values() for container in members]
    edit = {"resources": {"requests": {resource: ceiling}}}
    patch = {
        group: [{"name": container.name, **edit} for container in members]
        for group, members in cut.items()
        if members
    }
    who = spelling.listing([spelling.quote(container.name) for container in lowered], len(lowered))
    change = Change(f"let container {who} request {resource}: {ceiling}", {"spec": patch})
    cost = changes.cost_of_cuts([float(steps * step / amount(container)) for container in lowered])
    yield Remedy(resource, cost, change, under(steps))
