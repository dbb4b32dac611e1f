"""Groups the GPU nodes by what decides how a container gets its card, and writes a probe pod for a group."""

import collections
from typing import Any, NamedTuple

from cli.checks import facts, nodes
from cli.cluster import own_pods
from gpuslice.api import names

LABEL = names.PREFIX + "probe"
CONTAINER = "probe"
PRIORITY_CLASS = "gpuslice-probe"
REPORT_OPTION = "--report-to"

_MOST_CANDIDATES = 500  # each is a term of the pod's affinity
_TERMINATION_LOG = "/dev/termination-log"


class NodeKind(NamedTuple):
    handover: str
    detected: str  # the mode that the agent would have chosen, if another one was forced
    runtime: str
    system: str
    architecture: str
    models: tuple[str, ...]  # of the cards on offer
    image: str  # the agent's, which is empty where no agent pod is seen
    simulated: bool


class Group(NamedTuple):
    kind: NodeKind
    nodes: list[nodes.GpuNode]
    attachable: bool = False  # its probe pod asks for no share, and must get only the driver

    def label(self, finding: facts.Finding, node: str = "") -> facts.Finding:
        """Puts `node-1 and 2 like it (cdi; NVIDIA A10; containerd://2.1.4; Ubuntu 24.04)` before the text."""
        kind, others = self.kind, len(self.nodes) - 1
        traits = "; ".join(filter(None, (kind.handover, ", ".join(kind.models), kind.runtime, kind.system)))
        where = (node or self.nodes[0].name) + (f" and {others} like it" if others else "")
        return finding._replace(text=f"{where} ({traits or 'no cards'}): {finding.text}")


def groups(known: facts.Facts) -> list[Group]:
    agents = {pod["spec"].get("nodeName"): pod["spec"]["containers"][0] for pod in known.pods("agent")}
    found = collections.defaultdict[NodeKind, list[nodes.GpuNode]](list)
    for node in nodes.gpu_nodes(known):
        info, agent = node.node.get("status", {}).get("nodeInfo", {}), agents.get(node.name, {})
        kind = NodeKind(
            node.inventory.handover,
            node.inventory.detected_handover,
            info.get("containerRuntimeVersion", ""),
            info.get("osImage", ""),
            info.get("architecture", ""),
            tuple(sorted({card.model for card in node.inventory.cards})),
            agent.get("image", ""),
            any(argument.startswith("--cards=") for argument in agent.get("args", ())),
        )
        found[kind].append(node)
    return [Group(kind, found[kind]) for kind in sorted(found)]


def resources(share: dict[str, str]) -> dict[str, dict[str, str]]:
    """Adds CPU and memory, which a ResourceQuota may require."""
    limits = {"cpu": "500m", "memory": "256Mi", **share}
    return {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": limits}


def manifest(group: Group, name: str, seconds: int) -> dict[str, Any]:
    """The pod may run on any node of the group, so the scheduler picks one with room."""
    candidates = sorted(group.nodes, key=lambda node: node.inventory.draining)[:_MOST_CANDIDATES]
    pins = ({"key": "metadata.name", "operator": "In", "values": [node.name]} for node in candidates)
    required = {"nodeSelectorTerms": [{"matchFields": [pin]} for pin in pins]}
    taints = {taint["key"] for node in candidates for taint in nodes.lasting_taints(node.node)}
    container = {
        "name": CONTAINER,
        "image": group.kind.image,
        "args": ["doctor", f"{REPORT_OPTION}={_TERMINATION_LOG}"],
        "terminationMessagePath": _TERMINATION_LOG,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        # An explicit 0 keeps a policy from adding its default compute.
        "resources": resources({} if group.attachable else {names.MEMORY: "1Mi", names.CORE: "0"}),
    }
    spec = own_pods.restricted_spec(container) | {
        "restartPolicy": "Never",
        "activeDeadlineSeconds": seconds,
        "priorityClassName": PRIORITY_CLASS,
        "preemptionPolicy": "Never",  # the API server refuses the pod if the class says otherwise
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}},
        "tolerations": [{"key": key, "operator": "Exists"} for key in sorted(taints)],
    }
    labels = {LABEL: "true"} | ({names.ATTACHABLE: "true"} if group.attachable else {})
    return {"metadata": {"name": name, "labels": labels}, "spec": spec}
