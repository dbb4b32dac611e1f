"""Remedies for what kube-scheduler holds against a node."""

import dataclasses
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import msgspec

from cli.reasoning import cases, changes, facts, stock
from gpuslice import objects, spelling, units

Change = changes.Change
Remedy = changes.Remedy
replace = msgspec.structs.replace


def remedies(case: cases.Case, obstacle: stock.Obstacle) -> Iterator[Remedy]:
    node, spec, subject = case.node, case.pod.spec, obstacle.subject
    name = node.metadata.name
    match obstacle.code:
        case stock.CORDON:
            after = dataclasses.replace(
                case, node=replace(node, spec=replace(node.spec, unschedulable=False))
            )
            yield Remedy(
                "uncordon", 0.6, Change(f"uncordon {name}", command=f"kubectl uncordon {name}"), after
            )
        case stock.TAINT if subject.startswith("node.kubernetes.io/"):
            others = [each for each in node.spec.taints if each.key != subject]
            after = dataclasses.replace(case, node=replace(node, spec=replace(node.spec, taints=others)))
            change = Change(
                f"repair {name}, which is tainted {subject}", command=f"kubectl describe node {name}"
            )
            yield Remedy(subject, 0.9, change, after)
        case stock.TAINT:
            tolerations = (*spec.tolerations, facts.Toleration(subject, "Exists"))
            written = [{k: v for k, v in msgspec.to_builtins(each).items() if v} for each in tolerations]
            patch = {"spec": {"tolerations": [each for each in written if not _is_default(each)]}}
            change = Change(f"let the pod tolerate the taint {subject}", patch)
            yield Remedy(subject, 0.4, change, case.with_spec(tolerations=tolerations))
        case stock.SELECTOR:
            kept = {key: value for key, value in spec.node_selector.items() if key != subject}
            change = Change(
                f"take {subject} out of its nodeSelector", {"spec": {"nodeSelector": {subject: None}}}
            )
            yield Remedy(subject, 0.7, change, case.with_spec(node_selector=kept))
        case stock.AFFINITY:
            change = Change(
                "remove its node affinity", {"spec": {"affinity": {"nodeAffinity": None}, "nodeName": None}}
            )
            yield Remedy("affinity", 0.8, change, case.with_spec(affinity={}))
        case stock.RESOURCE if subject in ("cpu", "memory", "ephemeral-storage"):
            yield from _requesting_less(case, subject)


def _is_default(toleration: dict[str, Any]) -> bool:
    """The API server adds these itself, with a time limit that is not read here."""
    return toleration.get("key") in ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")


def _requesting_less(case: cases.Case, resource: str) -> Iterator[Remedy]:
    """All containers in proportion."""
    spec = case.pod.spec
    overhead = units.parse_quantity(spec.overhead.get(resource, "0"))
    room = stock.free(case.node, case.taken, resource) - overhead
    if room <= 0 or resource in spec.resources.requests:
        return
    part = room / (stock.requests(spec)[resource] - overhead)
    lowered: dict[str, str] = {}

    def less(container: objects.Container) -> objects.Container:
        requests = container.resources.requests
        if resource not in requests:
            return container
        lowered[container.name] = stock.show(resource, units.parse_quantity(requests[resource]) * part)
        resources = replace(container.resources, requests=requests | {resource: lowered[container.name]})
        return replace(container, resources=resources)

    groups = {
        "containers": [*map(less, spec.containers)],
        "initContainers": [*map(less, spec.init_containers)],
    }
    patch = {
        group: edits
        for group, members in groups.items()
        if (
            edits := [
                {"name": each.name, "resources": {"requests": {resource: lowered[each.name]}}}
                for each in members
                if each.name in lowered
            ]
        )
    }
    text = "; ".join(
        f"let container {spelling.quote(name)} request {resource}: {amount}"
        for name, amount in lowered.items()
    )
    after = case.with_spec(containers=groups["containers"], init_containers=groups["initContainers"])
    yield Remedy(resource, float(Fraction(1) - part) + 0.05, Change(text, {"spec": patch}), after)
