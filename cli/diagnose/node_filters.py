"""The commonest of kube-scheduler's own tests of a node. Its message names the others, such as volumes."""

import collections
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

from cli.diagnose import facts
from gpuslice.api import names, node_selection
from gpuslice.text import units

Amounts = Mapping[str, Fraction]

CORDON, TAINT, SELECTOR, AFFINITY, RESOURCE = (
    "cordoned",
    "taint",
    "node_selector",
    "node_affinity",
    "resource",
)


class Obstacle(NamedTuple):
    code: str
    text: str
    subject: str = ""  # the resource, taint or label


def obstacles(pod: facts.Pod, node: facts.Node, taken: Amounts) -> Iterator[Obstacle]:
    """`taken` is what the node's pods request."""
    spec, labels = pod.spec, node.metadata.labels
    for key, value in spec.node_selector.items():
        if labels.get(key) != value:
            yield Obstacle(SELECTOR, f"the node lacks the label {key}={value}, which the pod selects", key)
    required = node_selection.required_node_affinity(spec)
    if not node_selection.selects_node(required, node.metadata.name, labels):
        pins = ", ".join(sorted(_pins(required)))
        text = f"the pod is pinned to node {pins}" if pins else "the pod's node affinity rules the node out"
        yield Obstacle(AFFINITY, text, pins)
    for taint in node_selection.untolerated(spec, node.spec):
        if taint is node_selection.CORDON_TAINT:
            yield Obstacle(CORDON, "the node is cordoned")
        else:
            written = f"{taint.key}{f'={taint.value}' if taint.value else ''}:{taint.effect}"
            yield Obstacle(TAINT, f"the pod does not tolerate the taint {written}", taint.key)
    for name, amount in requests(spec).items():
        if amount and amount > (left := free(node, taken, name)):
            yield Obstacle(
                RESOURCE, f"needs {show(name, amount)} of {name}; {show(name, left)} is free", name
            )


def free(node: facts.Node, taken: Amounts, name: str) -> Fraction:
    return max(units.parse_quantity(node.status.allocatable.get(name, "0")) - taken.get(name, 0), Fraction())


def requests(spec: facts.Spec) -> dict[str, Fraction]:
    """As the scheduler adds them up. It leaves gpuslice's resources to the extender."""
    running: dict[str, Fraction] = collections.defaultdict(Fraction)
    peak: dict[str, Fraction] = collections.defaultdict(Fraction)
    for container in spec.init_containers:
        for name, amount in _parsed(container.resources.requests):
            peak[name] = max(peak[name], running[name] + amount)
            running[name] += amount * (container.restart_policy == "Always")
    for container in spec.containers:
        for name, amount in _parsed(container.resources.requests):
            running[name] += amount
    total = {name: max(amount, peak[name]) for name, amount in running.items()}
    total |= dict(_parsed(spec.resources.requests))
    for name, amount in _parsed(spec.overhead):
        total[name] = total.get(name, Fraction()) + amount
    return total | {"pods": Fraction(1)}


def total(pods: Iterable[facts.Pod]) -> Amounts:
    amounts: dict[str, Fraction] = collections.defaultdict(Fraction)
    for pod in (pod for pod in pods if not pod.finished):  # an ended attach pod keeps only its share
        for name, amount in requests(pod.spec).items():
            amounts[name] += amount
    return amounts


def show(name: str, amount: Fraction) -> str:
    """As a quantity, rounded down."""
    if name == "cpu" and amount.denominator > 1:
        return f"{int(amount * 1000)}m"
    return units.format_mib(amount // units.MIB) if amount >= units.MIB else str(int(amount))


def _parsed(quantities: Mapping[str, str]) -> Iterator[tuple[str, Fraction]]:
    for name, text in quantities.items():
        if not name.startswith(names.PREFIX) and name != names.INIT_SLOT:
            yield name, units.parse_quantity(text)


def _pins(required: Mapping[str, Any]) -> set[str]:
    """Admission turns a nodeName into these."""
    tests = (test for term in required.get("nodeSelectorTerms", ()) for test in term.get("matchFields", ()))
    return {name for test in tests if test["operator"] == "In" for name in test.get("values", ())}
