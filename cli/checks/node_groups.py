"""Groups the GPU nodes by what decides how a container gets its card, and writes the probe pod for each."""

import collections
from typing import Any, NamedTuple

from cli.checks import facts, nodes
from gpuslice.api import names

LABEL = names.PREFIX + "probe"
CONTAINER = "probe"
PRIORITY_CLASS = "gpuslice-probe"
INSIDE_OPTION = "--report-to"

_MOST_CANDIDATES = 500  # each is a term of the pod's affinity
_TERMINATION_LOG = "/dev/termination-log"


class Kind(NamedTuple):
    handover: str
    detected: str
    runtime: str
    system: str
    architecture: str
    models: tuple[str, ...]  # of the cards on offer
    image: str  # the agent's, which is empty where no agent pod is seen
    simulated: bool


class Group(NamedTuple):
    kind: Kind
    nodes: list[nodes.Served]
    attachable: bool = False  # its probe pod asks for no share, and is to get the driver alone

    def describe(self, node: str = "") -> str:
        """Such as `node-1 and 2 like it (cdi; NVIDIA A10; containerd://2.1.4; Ubuntu 24.04)`."""
        kind, others = self.kind, len(self.nodes) - 1
        traits = (kind.handover, ", ".join(kind.models), kind.runtime, kind.system)
        like = f" and {others} like it" if others else ""
        return f"{node or self.nodes[0].name}{like} ({'; '.join(filter(None, traits)) or 'no cards'})"


def groups(known: facts.Facts) -> list[Group]:
    agents = {pod["spec"].get("nodeName"): pod["spec"]["containers"][0] for pod in known.pods("agent")}
    found = collections.defaultdict[Kind, list[nodes.Served]](list)
    for each in nodes.readable(known):
        info, agent = each.node.get("status", {}).get("nodeInfo", {}), agents.get(each.name, {})
        kind = Kind(
            each.inventory.handover,
            each.inventory.detected_handover,
            info.get("containerRuntimeVersion", ""),
            info.get("osImage", ""),
            info.get("architecture", ""),
            tuple(sorted({card.model for card in each.inventory.cards})),
            agent.get("image", ""),
            any(argument.startswith("--cards=") for argument in agent.get("args", ())),
        )
        found[kind].append(each)
    return [Group(kind, found[kind]) for kind in sorted(found)]


def resources(share: dict[str, str]) -> dict[str, dict[str, str]]:
    """With CPU and memory, on which a ResourceQuota may insist."""
    return {
        "requests": {"cpu": "100m", "memory": "128Mi"},
        "limits": {"cpu": "500m", "memory": "256Mi", **share},
    }


def manifest(group: Group, name: str, seconds: int) -> dict[str, Any]:
    """The scheduler picks a node with room. The pod passes the strictest Pod Security level."""
    candidates = sorted(group.nodes, key=lambda each: each.inventory.draining)[:_MOST_CANDIDATES]
    pins = [
        {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [each.name]}]}
        for each in candidates
    ]
    taints = {taint["key"] for each in candidates for taint in nodes.lasting_taints(each.node)}
    # A stated 0 keeps a policy's default compute away.
    share = {} if group.attachable else {names.MEMORY: "1Mi", names.CORE: "0"}
    container = {
        "name": CONTAINER,
        "image": group.kind.image,
        "imagePullPolicy": "IfNotPresent",  # the agent has brought it, so no pull secret is needed
        "args": ["doctor", f"{INSIDE_OPTION}={_TERMINATION_LOG}"],
        "terminationMessagePath": _TERMINATION_LOG,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "resources": resources(share),
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    spec = {
        "containers": [container],
        "restartPolicy": "Never",
        "activeDeadlineSeconds": seconds,
        "terminationGracePeriodSeconds": 1,
        "priorityClassName": PRIORITY_CLASS,
        "preemptionPolicy": "Never",  # the API server refuses the pod if the class says otherwise
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "affinity": {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": pins}}
        },
        "tolerations": [{"key": key, "operator": "Exists"} for key in sorted(taints)],
    }
    labels = {LABEL: "true"} | ({names.ATTACHABLE: "true"} if group.attachable else {})
    return {"metadata": {"name": name, "labels": labels}, "spec": spec}
