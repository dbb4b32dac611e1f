"""Checks the GPU nodes: their agents, the kubelet's sockets, the cards and their hand-over."""

import collections
import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cli.checks import facts, pods
from gpuslice.api import names, records

_SOCKET = re.compile(r"socket|\.sock\b|device-plugins|pod-resources")
_SOCKET_FIX = "set the chart's agent.kubeletDir, and agent.devicePluginsDir if it differs, to the kubelet's"
_DRIVER_FIX = (
    "check nvidia-smi on the node, and install with your platform's file from deploy/chart/platforms; "
    "if NVIDIA's runtime is not the default, the agent needs the chart's agent.runtimeClassName"
)


class Served(NamedTuple):
    name: str
    node: facts.Object
    inventory: records.Inventory


def agents(known: facts.Facts) -> Iterator[facts.Finding]:
    troubles = _troubles(known)
    for name, (pod, why) in troubles.items():
        fix = f"see {known.kubectl(f'describe pod {pod}')} and its logs"
        fix = _SOCKET_FIX if _SOCKET.search(why) else _DRIVER_FIX if "NVIDIA driver" in why else fix
        yield facts.Finding("FAULT", f"{name}: agent {pod} is not ready: {why}", fix)
    yield from pods.unready(known, "mps")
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
            "mend any agent or card that is named here; "
            "else run `kubectl label node NODE gpuslice.io/node=true` for each GPU node"
        )
        yield facts.Finding("FAULT", "no node offers a healthy card", fix)


def sockets(known: facts.Facts) -> Iterator[facts.Finding]:
    """An agent that has registered has reached both sockets, and the slot shows that it has."""
    broken = {node: why for node, (_, why) in _troubles(known).items() if _SOCKET.search(why)}
    for name in broken:
        yield facts.Finding("FAULT", f"{name}: the agent cannot reach the kubelet's sockets", _SOCKET_FIX)
    serving = {each.name for each in readable(known) if each.inventory.cards and not each.inventory.draining}
    registered = 0
    for node in _served(known):
        name = node["metadata"]["name"]
        if node.get("status", {}).get("allocatable", {}).get(names.SLOT, "0") != "0":
            registered += 1
        elif name not in broken and name in serving:
            fix = f"see that its agent and kubelet run; else {_SOCKET_FIX}"
            yield facts.Finding("FAULT", f"{name}: {names.SLOT} is not allocatable", fix)
    if registered:
        yield facts.Finding("ok", f"kubelets with a registered agent: {registered}")
    elif not broken:
        yield facts.Finding("unknown", "no agent has registered with its kubelet", "mend the agents first")


def handover(known: facts.Facts) -> Iterator[facts.Finding]:
    modes = collections.defaultdict[str, list[str]](list)
    forced = collections.defaultdict[tuple[str, str], list[str]](list)
    for name, _, inventory in readable(known):
        modes[inventory.handover or f"{records.ENVVAR} (an older agent)"].append(name)
        if inventory.detected_handover:
            forced[inventory.handover, inventory.detected_handover].append(name)
    for (mode, detected), where in forced.items():
        text = f"{_listed(where)}: the mode is forced to {mode}, and the agent would choose {detected}"
        fix = f"unless `gpuslice doctor --probe` passes, {back_to_auto(detected)}"
        yield facts.Finding("warning", text, fix)
    if modes:
        yield facts.Finding("ok", "; ".join(f"{mode} on {_listed(modes[mode])}" for mode in sorted(modes)))
    else:
        yield facts.Finding("unknown", "no agent has named its mode", "mend the agents first")


def back_to_auto(detected: str) -> str:
    return f"set the chart's agent.handover to auto, which chooses {detected} here"


def taints(known: facts.Facts) -> Iterator[facts.Finding]:
    """Judged by the dry-run pod, which has what admission gives every GPU pod."""
    found = [(each.name, taint) for each in readable(known) for taint in lasting_taints(each.node)]
    pod = known.answers["probe"]
    if found and isinstance(pod, facts.Failed):
        yield facts.Finding("unknown", "no GPU pod was admitted to compare them with", "see admission below")
        return
    tolerations = known.one("probe").get("spec", {}).get("tolerations", ()) if found else ()
    repelling = collections.defaultdict[str, list[str]](list)
    for name, taint in found:
        if not any(_tolerates(each, taint) for each in tolerations):
            repelling[taint["key"]].append(name)
    for key, where in repelling.items():
        fix = "if every GPU pod may run there, add the key to the chart's settings.tolerateTaints"
        yield facts.Finding("warning", f"{_listed(where)}: GPU pods do not tolerate the taint {key}", fix)
    if not repelling:
        yield facts.Finding("ok", "none keeps GPU pods off a GPU node")


def lasting_taints(node: facts.Object) -> list[facts.Object]:
    """Those that keep pods away, without Kubernetes' own marks of a node that is cordoned or unwell."""
    return [
        each
        for each in node.get("spec", {}).get("taints", ())
        if each["effect"] != "PreferNoSchedule" and not each["key"].startswith("node.kubernetes.io/")
    ]


def readable(known: facts.Facts) -> list[Served]:
    """`agents` tells of the others."""
    found = []
    for node in _served(known):
        with contextlib.suppress(records.RecordError):
            inventory = records.decode(records.Inventory, node["metadata"]["annotations"][names.INVENTORY])
            found.append(Served(node["metadata"]["name"], node, inventory))
    return found


def _served(known: facts.Facts) -> list[facts.Object]:
    return [each for each in known.all("nodes") if names.INVENTORY in each["metadata"].get("annotations", {})]


def _listed(nodes: Sequence[str]) -> str:
    return f"{nodes[0]} and {len(nodes) - 1} more" if len(nodes) > 1 else nodes[0]


def _tolerates(toleration: facts.Object, taint: facts.Object) -> bool:
    return (
        toleration.get("effect", "") in ("", taint["effect"])
        and toleration.get("key", "") in ("", taint["key"])
        and (toleration.get("operator") == "Exists" or toleration.get("value") == taint.get("value"))
    )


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
