"""A model of what Cluster Autoscaler 1.36 and Karpenter 1.14 decide, written from their source.

It imports nothing of gpuslice. Both tools compare sums of resources, follow selectors, affinities and
taints, and ask no extender. They differ in how they imagine a node, and in what they refuse to read.
"""

import copy
import dataclasses
import re
from fractions import Fraction

HOSTNAME = "kubernetes.io/hostname"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
UNITS = {"": 1, "m": Fraction(1, 1000), "k": 1000, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}


def amount(text):
    number, unit = re.fullmatch(r"(\d+)(\D*)", text).groups()
    return int(number) * UNITS[unit]


def terms(pod):
    affinity = pod["spec"].get("affinity", {}).get("nodeAffinity", {})
    return affinity.get(REQUIRED, {}).get("nodeSelectorTerms", [{}])


@dataclasses.dataclass
class Node:
    labels: dict
    allocatable: dict
    pods: list = dataclasses.field(default_factory=list)

    def takes(self, pod):
        wanted = {name for container in pod["spec"]["containers"] for name in requests(container)}
        return (
            pod["spec"].get("nodeSelector", {}).items() <= self.labels.items()
            and any(all(map(self._holds, term.get("matchExpressions", ()))) for term in terms(pod))
            and not any(repels(pod, other) or repels(other, pod) for other in self.pods)
            and all(
                total([*self.pods, pod], name) <= amount(self.allocatable.get(name, "0")) for name in wanted
            )
        )

    def _holds(self, test):
        return (self.labels.get(test["key"]) in test["values"]) == {"In": True, "NotIn": False}[
            test["operator"]
        ]


def requests(container):
    return container.get("resources", {}).get("requests", {})


def total(pods, name):
    return sum(amount(requests(each).get(name, "0")) for pod in pods for each in pod["spec"]["containers"])


def repels(pod, other):
    return any(
        rule["topologyKey"] == HOSTNAME
        and rule["labelSelector"]["matchLabels"].items() <= other["metadata"].get("labels", {}).items()
        and (
            rule.get("namespaceSelector") == {}
            or pod["metadata"]["namespace"] == other["metadata"]["namespace"]
        )
        for rule in pod["spec"].get("affinity", {}).get("podAntiAffinity", {}).get(REQUIRED, ())
    )


class ClusterAutoscaler:
    """`groups` gives the labels of each group's nodes. The cloud knows nothing of gpuslice's resources."""

    keeps = ("cluster-autoscaler.kubernetes.io/safe-to-evict", "false")

    def __init__(self, groups, nodes, pods):
        self.groups = groups
        self.pods = [pod for pod in pods if pod["status"]["phase"] in ("Pending", "Running")]
        self.nodes = {
            node["metadata"]["name"]: Node(
                node["metadata"].get("labels", {}), node["status"].get("allocatable", {})
            )
            for node in nodes
        }
        for pod in self.pods:
            if pod["spec"].get("nodeName") in self.nodes:
                self.nodes[pod["spec"]["nodeName"]].pods.append(pod)

    def to_add(self):
        """The group of each node that it would ask the cloud for."""
        nodes, added = list(copy.deepcopy(self.nodes).values()), []
        for pod in filter(self.helps, self.pods):
            node = next((node for node in nodes if node.takes(pod)), None)
            for group in () if node else self.groups:
                if (imagined := self.template(group)).takes(pod):
                    nodes.append(node := imagined)
                    added.append(group)
                    break
            if node:
                node.pods.append(pod)
        return added

    def to_remove(self):
        """The nodes of its groups whose pods it believes to fit elsewhere, however little they are used."""
        return [name for name, node in self.nodes.items() if self.group_of(node) and self._can_drain(name)]

    def helps(self, pod):
        refused = any(each.get("reason") == "Unschedulable" for each in pod["status"].get("conditions", ()))
        return refused and not (pod["spec"].get("nodeName") or pod["status"].get("nominatedNodeName"))

    def group_of(self, node):
        return next(
            (group for group, labels in self.groups.items() if labels.items() <= node.labels.items()), None
        )

    def template(self, group):
        """A copy of one of the group's nodes, with its labels, or else what the cloud says."""
        live = next((node for node in self.nodes.values() if self.group_of(node) == group), None)
        return Node(live.labels | {HOSTNAME: "new"}, live.allocatable) if live else self.from_the_cloud(group)

    def from_the_cloud(self, group):
        return Node(self.groups[group], {"cpu": "64", "memory": "256Gi", "nvidia.com/gpu": "2"})

    def _can_drain(self, name):
        others = [node for other, node in copy.deepcopy(self.nodes).items() if other != name]
        for pod in self.nodes[name].pods:
            target = next((node for node in others if node.takes(pod)), None)
            if not target or self.keeps in pod["metadata"].get("annotations", {}).items():
                return False
            target.pods.append(pod)
        return True


class Karpenter(ClusterAutoscaler):
    keeps = ("karpenter.sh/do-not-disrupt", "true")

    def helps(self, pod):
        keys = [test["key"] for term in terms(pod) for test in term.get("matchExpressions", ())]
        restricted = HOSTNAME in keys or any(term.get("matchFields") for term in terms(pod))
        return super().helps(pod) and not restricted

    def template(self, group):
        return self.from_the_cloud(group)
