"""A model of how Kueue computes a pod's charge. It imports nothing of gpuslice.

It follows `totalRequestsFromPodSets` in Kueue's `pkg/workload/workload.go`, and the checks of
`pkg/config/validation.go`.
"""

import collections
import math
import re
from fractions import Fraction

SCALES = {"": 1, "m": Fraction(1, 1000), "k": 10**3, "M": 10**6, "G": 10**9, "Mi": 2**20, "Gi": 2**30}


def quantity(text):
    number, suffix = re.fullmatch(r"([\d.]+)(\w*)", str(text)).groups()
    return Fraction(number) * SCALES[suffix]


def load(configuration):
    """The transformations by input. Kueue does not start with an unknown field or a repeated input."""
    assert list(configuration) == ["resources"]
    assert list(configuration["resources"]) == ["transformations"]
    by_input = {}
    for entry in configuration["resources"]["transformations"]:
        assert entry.keys() <= {"input", "strategy", "multiplyBy", "outputs"}
        assert entry["strategy"] in ("Retain", "Replace")
        assert entry["input"] not in by_input
        by_input[entry["input"]] = entry
    return by_input


def pod_requests(spec, of_container):
    """Kubernetes' rule for a pod, which takes each resource by itself. It keeps zeros."""
    steady, starting = collections.Counter(), []
    for container in spec.get("initContainers", ()):
        now = steady.copy()
        now.update(of_container(container))
        starting.append(now.copy())
        if container.get("restartPolicy") == "Always":
            steady = now
    for container in spec["containers"]:
        steady.update(of_container(container))
    moments = [steady, *starting]
    return {name: max(other[name] for other in moments) for moment in moments for name in moment}


def stated(container):
    resources = container.get("resources", {})
    amounts = resources.get("limits", {}) | resources.get("requests", {})
    return {name: quantity(text) for name, text in amounts.items()}


def charge(spec, transformations):
    """One pass over the pod's totals, so an output is never an input. The results are rounded up."""
    asked, result = pod_requests(spec, stated), collections.Counter()
    for name, value in asked.items():
        entry = transformations.get(name, {"strategy": "Retain"})
        if entry["strategy"] == "Retain":
            result[name] += value
        for output, factor in entry.get("outputs", {}).items():
            result[output] += value * asked.get(entry.get("multiplyBy"), 1) * quantity(factor)
    return {name: math.ceil(value) for name, value in result.items() if value}
