"""Checks the GPU nodes: their agents, the kubelet's sockets and the cards."""

import re
from collections.abc import Iterator

from cli.checkup import facts, pods
from gpuslice import names, records

_SOCKET = re.compile(r"socket|\.sock\b|device-plugins|pod-resources")
_SOCKET_FIX = "set the chart's agent.kubeletDir, and agent.devicePluginsDir if it differs, to the kubelet's"
_DRIVER_FIX = (
    "check nvidia-smi on the node; if NVIDIA's runtime is not the default, set the chart's runtimeClassName"
)


def agents(known: facts.Facts) -> Iterator[facts.Finding]:
    troubles = _troubles(known)
    for name, (pod, why) in troubles.items():
        fix = f"see {known.kubectl(f'describe pod {pod}')} and its logs"
        fix = _SOCKET_FIX if _SOCKET.search(why) else _DRIVER_FIX if "NVIDIA driver" in why else fix
        yield facts.Finding("FAULT", f"{name}: agent {pod} is not ready: {why}", fix)
    usable = []
    for node in _served(known):
        name = node["metadata"]["name"]
        try:
            inventory = records.decode(records.Inventory, node["metadata"]["annotations"][names.INVENTORY])
        except records.RecordError as error:
            fix = "use the same release for this command and the agent; else restart that node's agent"
            yield facts.Finding("FAULT", f"{name}: {error}", fix)
            continue
        yield from _cards(name, inventory)
        if not inventory.draining:
            usable.append(sum(card.healthy for card in inventory.cards))
        elif name not in troubles:
            fix = (
                "wait if it is being upgraded; if the node has left gpuslice, "
                f"run `kubectl annotate node {name} {names.INVENTORY}-`"
            )
            yield facts.Finding("warning", f"{name} is draining, and takes no GPU pod", fix)
    if any(usable):
        yield facts.Finding("ok", f"healthy cards: {sum(usable)}; nodes: {sum(map(bool, usable))}")
    else:
        fix = (
            "mend any agent above; else run `kubectl label node NODE gpuslice.io/node=true` for each GPU node"
        )
        yield facts.Finding("FAULT", "no node offers a healthy card", fix)


def sockets(known: facts.Facts) -> Iterator[facts.Finding]:
    """An agent that has registered has reached both sockets, and the slot shows that it has."""
    broken = {node: why for node, (_, why) in _troubles(known).items() if _SOCKET.search(why)}
    for name in broken:
        yield facts.Finding("FAULT", f"{name}: the agent cannot reach the kubelet's sockets", _SOCKET_FIX)
    registered = 0
    for node in _served(known):
        name = node["metadata"]["name"]
        if node.get("status", {}).get("allocatable", {}).get(names.SLOT, "0") != "0":
            registered += 1
        elif name not in broken and _claims_to_serve(node):
            fix = f"see that its agent and kubelet run; else {_SOCKET_FIX}"
            yield facts.Finding("FAULT", f"{name}: {names.SLOT} is not allocatable", fix)
    if registered:
        yield facts.Finding("ok", f"kubelets with a registered agent: {registered}")
    elif not broken:
        yield facts.Finding("unknown", "no agent has registered with its kubelet", "mend the agents first")


def _served(known: facts.Facts) -> list[facts.Object]:
    return [each for each in known.all("nodes") if names.INVENTORY in each["metadata"].get("annotations", {})]


def _claims_to_serve(node: facts.Object) -> bool:
    try:
        inventory = records.decode(records.Inventory, node["metadata"]["annotations"][names.INVENTORY])
    except records.RecordError:
        return False
    return bool(inventory.cards) and not inventory.draining


def _troubles(known: facts.Facts) -> dict[str, tuple[str, str]]:
    """The name and the trouble of each agent that is not ready, by its node."""
    found = {}
    for pod in known.pods("agent"):
        if not pods.is_ready(pod):
            why = _failed_mount(known, pod) or pods.trouble(pod)
            found[pod["spec"].get("nodeName") or pod["metadata"]["name"]] = (pod["metadata"]["name"], why)
    return found


def _failed_mount(known: facts.Facts, pod: facts.Object) -> str:
    """A missing directory keeps the container from being made, and only an Event tells of it."""
    if pod.get("status", {}).get("phase") != "Pending" or isinstance(known.answers["events"], facts.Failed):
        return ""
    own = (
        each for each in known.all("events") if each["involvedObject"].get("uid") == pod["metadata"]["uid"]
    )
    return next((each["message"] for each in own if "hostPath" in each.get("message", "")), "")


def _cards(node: str, inventory: records.Inventory) -> Iterator[facts.Finding]:
    for card in inventory.cards:
        if not card.healthy:
            text = f"{node}: {card.model} {card.uuid} is unhealthy: {card.problem or 'no reason is given'}"
            yield facts.Finding("warning", text, "check it with nvidia-smi; it returns when it recovers")
    for left in inventory.left_out:
        text = f"{node}: {left.model} {left.uuid} is left out: {left.reason}"
        yield facts.Finding("warning", text, "to share it, remove that cause; the agent then takes it")
