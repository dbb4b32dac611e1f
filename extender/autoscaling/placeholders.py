"""The manifest of a placeholder: a pod that never runs, and that an autoscaler can fit only on a new node.

Autoscalers compare sums of resources and ask no extender, so they cannot judge a GPU pod. A placeholder
requests no GPU. It selects the suitable node groups, and has an anti-affinity to a label that one pod on each
GPU node in use is given. Karpenter refuses a list of host names, and Cluster Autoscaler copies a node's own
labels to the nodes that it imagines, so neither of those could keep it off the full nodes.
"""

import hashlib
from typing import Any

import msgspec

from extender.autoscaling import planning
from gpuslice.api import names, objects, pod_allocations

_LOCKED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}


def manifests(nodes: list[planning.NewNode], image: str) -> dict[str, dict[str, Any]]:
    """By name. The same need gets the same name, so that a placeholder stays while its node starts."""
    found: dict[str, dict[str, Any]] = {}
    for node in nodes:
        spec = _spec(node, image)
        digest = hashlib.sha256(msgspec.json.encode(spec, order="sorted")).hexdigest()[:10]
        name = f"node-{digest}-{sum(digest in other for other in found)}"
        labels = {names.PLACEHOLDER: "true", names.OCCUPIES_NODE: "true"}
        metadata = {"name": name, "labels": labels, "annotations": {names.PLACEHOLDER: node.pods[0].key}}
        found[name] = {"metadata": metadata, "spec": spec}
    return found


def _spec(node: planning.NewNode, image: str) -> dict[str, Any]:
    first = node.pods[0]
    terms = [
        {
            "matchExpressions": [
                *term.get("matchExpressions", ()),
                *(
                    {"key": key, "operator": "In", "values": [value]}
                    for key, value in group.node_selector.items()
                ),
            ]
        }
        for group in node.groups
        for term in first.terms
    ]
    alone = {
        "labelSelector": {"matchLabels": {names.OCCUPIES_NODE: "true"}},
        "namespaceSelector": {},
        "topologyKey": "kubernetes.io/hostname",
    }
    # The smallest pod's, so that one which no node could run does not hold up the others.
    cpu, memory = min(pod_allocations.host_request(pod.spec) for pod in node.pods)
    resources = {"requests": {"cpu": f"{cpu}m", "memory": f"{memory}Mi"}}
    container = {"name": "placeholder", "image": image, "args": ["hold"], "resources": resources}
    return {
        "schedulerName": names.SCHEDULER,  # whose extender refuses it everywhere
        "nodeSelector": first.spec.node_selector,
        "tolerations": msgspec.to_builtins(list(first.spec.tolerations)),
        "affinity": {
            "nodeAffinity": {objects.REQUIRED_AFFINITY: {"nodeSelectorTerms": terms}},
            "podAntiAffinity": {objects.REQUIRED_AFFINITY: [alone]},
        },
        "containers": [container | {"securityContext": _LOCKED}],
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": 0,
    }
