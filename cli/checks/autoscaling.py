"""Checks that a node autoscaler, if there is one, can see what GPU pods need."""

from collections.abc import Iterator

from cli.checks import facts, nodes
from gpuslice.api import names, node_groups, selection
from gpuslice.text import spelling, units

CLUSTER_AUTOSCALER, KARPENTER = "Cluster Autoscaler", "Karpenter"
# Cluster Autoscaler counts a node with its cloud's label and no nvidia.com/gpu as not ready.
_ACCELERATOR_LABELS = (
    "cloud.google.com/gke-accelerator",
    "kubernetes.azure.com/accelerator",
    "k8s.amazonaws.com/accelerator",
)
_GUIDE = "See docs/admins/autoscaling.md."


def autoscaler(known: facts.Facts) -> Iterator[facts.Finding]:
    text = known.flag("scheduler", node_groups.FLAG)
    groups, used = node_groups.parse(text or "[]"), _in_use(known)
    ours = [node for node in known.all("nodes") if names.INVENTORY in node["metadata"].get("annotations", {})]
    found = list(_wrong_groups(known, groups))
    if CLUSTER_AUTOSCALER in used:
        found += _unready(ours)
    if used and any(names.MEMORY in node.get("status", {}).get("capacity", {}) for node in ours):
        text = (
            f"With agent.nodeTotals, {used[0]} compares only sums, and adds no node when the cards are full."
        )
        found.append(facts.warning(text, f"Turn it off, and set autoscaling.nodeGroups. {_GUIDE}"))
    elif used and not groups:
        text = f"{used[0]} runs, but it will add no node for a waiting GPU pod."
        found.append(facts.warning(text, f"Set the Helm value autoscaling.nodeGroups. {_GUIDE}"))
    if groups:
        yield from found or [
            facts.ok("Waiting GPU pods ask for nodes of the groups in autoscaling.nodeGroups.")
        ]
    else:
        yield from found  # most clusters have no autoscaler, and need no line about it


def _in_use(known: facts.Facts) -> list[str]:
    status = known.answers.get("autoscaler status")
    labels = (node["metadata"].get("labels", {}) for node in known.all("nodes"))
    signs = {
        CLUSTER_AUTOSCALER: bool(status) and not isinstance(status, facts.Failed),
        KARPENTER: any("karpenter.sh/nodepool" in its for its in labels),
    }
    return [name for name, seen in signs.items() if seen]


def _unready(ours: list[facts.Object]) -> Iterator[facts.Finding]:
    for label in _ACCELERATOR_LABELS:
        affected = [
            node["metadata"]["name"]
            for node in ours
            if label in node["metadata"].get("labels", {})
            and node.get("status", {}).get("allocatable", {}).get("nvidia.com/gpu", "0") == "0"
        ]
        if affected:
            text = (
                f"{CLUSTER_AUTOSCALER} counts {spelling.listing(affected, 3)} as not ready, because of "
                f"the label {label}. With over three such nodes it stops growing their group."
            )
            yield facts.fault(text, f"Remove that label from the group, or give it a fixed size. {_GUIDE}")


def _wrong_groups(known: facts.Facts, groups: tuple[node_groups.NodeGroup, ...]) -> Iterator[facts.Finding]:
    labels = {node["metadata"]["name"]: node["metadata"].get("labels", {}) for node in known.all("nodes")}
    for index, group in enumerate(groups):
        for node in nodes.gpu_nodes(known):
            cards = node.inventory.cards
            good = sum(
                selection.names_model(group.model, card.model) and card.memory_mib >= group.memory_mib
                for card in cards
            )
            if cards and group.has(labels[node.name]) and good < group.cards:
                has = f"{len(cards)} of {cards[0].model} with {units.format_mib(cards[0].memory_mib)}"
                promised = f"{group.cards} of {group.model} with {group.memory}"
                text = f"autoscaling.nodeGroups[{index}] promises {promised}, but {node.name} has {has}."
                yield facts.fault(
                    text, "Correct the group, or nodes will be added for pods that they cannot run."
                )
                break
