"""Checks the GPU nodes: their agents, the kubelet's sockets, the cards, the hand-over mode and taints."""

import collections
import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from cli.checks import facts, pods
from cli.printers import cells
from gpuslice.api import names, records
from gpuslice.text import spelling

_SOCKET = re.compile(r"socket|\.sock\b|device-plugins|pod-resources")
_SOCKET_FIX = (
    "Set the Helm value agent.kubeletDir to the kubelet's root directory. "
    "If its device-plugins directory is elsewhere, set agent.devicePluginsDir too."
)
_DRIVER_FIX = (
    "Run nvidia-smi on the node, and install with your platform's values file from deploy/chart/platforms. "
    "If NVIDIA's runtime is not the node's default, set the Helm value agent.runtimeClassName."
)
_NO_CARD_FIX = (
    "Fix any agent or card that this check names. If it names none, "
    f"run `kubectl label node NODE {names.NODE}=true` for each GPU node."
)


class GpuNode(NamedTuple):
    name: str
    node: facts.Object
    inventory: records.Inventory


def agents(known: facts.Facts) -> Iterator[facts.Finding]:
    unready = _unready_agents(known)
    for name, (pod, why) in unready.items():
        fix = _DRIVER_FIX if "NVIDIA driver" in why else pods.how_to_inspect(known, pod)
        text = f"Agent pod {pod} on node {name} is not ready: {why}"
        yield facts.fault(text, _SOCKET_FIX if _SOCKET.search(why) else fix)
    yield from pods.unready(known, "mps")
    healthy = collections.Counter[str]()
    for name, node in _with_inventory(known).items():
        try:
            inventory = _inventory(node)
        except records.RecordError as error:
            fix = f"{facts.FIX_VERSION} If they already match, restart that node's agent."
            yield facts.fault(f"On node {name}, {error}", fix)
            continue
        yield from _cards(name, inventory)
        if not inventory.draining:
            healthy.update(name for card in inventory.cards if card.healthy)
        elif name not in unready:
            remove = f"`kubectl annotate node {name} {names.INVENTORY}-`"
            fix = f"During an upgrade, wait. If the node no longer uses gpuslice, run {remove}."
            yield facts.warning(f"Node {name} takes no GPU pods while its agent is stopped or starting.", fix)
    if healthy:
        cards = cells.count(healthy.total(), "healthy card")
        yield facts.ok(f"The agents offer {cards} on {cells.count(len(healthy), 'node')}.")
    else:
        yield facts.fault("No node offers a healthy card.", _NO_CARD_FIX)


def sockets(known: facts.Facts) -> Iterator[facts.Finding]:
    """A node has allocatable slots only once its agent has reached both sockets and registered."""
    broken = [node for node, (_, why) in _unready_agents(known).items() if _SOCKET.search(why)]
    for name in broken:
        yield facts.fault(f"The agent on node {name} cannot reach the kubelet's sockets.", _SOCKET_FIX)
    serving = {node.name for node in gpu_nodes(known) if node.inventory.cards and not node.inventory.draining}
    registered = 0
    for name, node in _with_inventory(known).items():
        if node.get("status", {}).get("allocatable", {}).get(names.SLOT, "0") != "0":
            registered += 1
        elif name not in broken and name in serving:
            text = f"The agent has not registered on node {name}: {names.SLOT} is not allocatable."
            yield facts.fault(text, f"Check that the agent and the kubelet are running. {_SOCKET_FIX}")
    if registered:
        yield facts.ok(f"The agent has registered with the kubelet on {cells.count(registered, 'node')}.")
    elif not broken:
        yield facts.unknown("No agent has registered with its kubelet.", facts.FIX_AGENTS)


def handover(known: facts.Facts) -> Iterator[facts.Finding]:
    modes = collections.defaultdict[str, list[str]](list)
    forced = collections.defaultdict[tuple[str, str], list[str]](list)
    for name, _, inventory in gpu_nodes(known):
        modes[inventory.handover or f"{records.ENVVAR} (an older agent)"].append(name)
        if inventory.detected_handover:
            forced[inventory.handover, inventory.detected_handover].append(name)
    for (mode, detected), where in forced.items():
        text = f"On {spelling.listing(where, 1)}, the mode is forced to {mode}, but {detected} was detected."
        yield facts.warning(text, f"Run `gpuslice doctor --probe`. If it fails: {use_auto_mode(detected)}")
    if modes:
        in_use = "; ".join(f"{mode} on {spelling.listing(modes[mode], 1)}" for mode in sorted(modes))
        yield facts.ok(f"Containers get their cards in the mode {in_use}.")
    else:
        yield facts.unknown("No agent has reported how its containers get their cards.", facts.FIX_AGENTS)


def use_auto_mode(detected: str) -> str:
    return f"Set the Helm value agent.handover to auto, which chooses {detected} here."


def taints(known: facts.Facts) -> Iterator[facts.Finding]:
    """Compares them with the dry-run pod, which has the tolerations that admission gives every GPU pod."""
    found = [(node.name, taint) for node in gpu_nodes(known) for taint in lasting_taints(node.node)]
    if found and isinstance(known.answers["probe"], facts.Failed):
        text = "The taints cannot be checked, because the dry-run GPU pod was refused."
        yield facts.unknown(text, "See the check `admission` below.")
        return
    tolerations = known.one("probe").get("spec", {}).get("tolerations", ()) if found else ()
    untolerated = collections.defaultdict[str, list[str]](list)
    for name, taint in found:
        if not any(_tolerates(toleration, taint) for toleration in tolerations):
            untolerated[taint["key"]].append(name)
    for key, where in untolerated.items():
        fix = "If every GPU pod may run there, add that key to the Helm value settings.tolerateTaints."
        yield facts.warning(f"GPU pods do not tolerate the taint {key} on {spelling.listing(where, 1)}.", fix)
    if not untolerated:
        yield facts.ok("No taint keeps GPU pods off a GPU node.")


def lasting_taints(node: facts.Object) -> list[facts.Object]:
    """The taints that keep pods away, except those that Kubernetes puts on a cordoned or unhealthy node."""
    return [
        taint
        for taint in node.get("spec", {}).get("taints", ())
        if taint["effect"] != "PreferNoSchedule" and not taint["key"].startswith("node.kubernetes.io/")
    ]


def gpu_nodes(known: facts.Facts) -> list[GpuNode]:
    """The nodes whose inventory can be read. The check `agents` reports the others."""
    found = []
    for name, node in _with_inventory(known).items():
        with contextlib.suppress(records.RecordError):
            found.append(GpuNode(name, node, _inventory(node)))
    return found


def _with_inventory(known: facts.Facts) -> dict[str, facts.Object]:
    return {
        node["metadata"]["name"]: node
        for node in known.all("nodes")
        if names.INVENTORY in node["metadata"].get("annotations", {})
    }


def _inventory(node: facts.Object) -> records.Inventory:
    return records.decode(records.Inventory, node["metadata"]["annotations"][names.INVENTORY])


def _tolerates(toleration: facts.Object, taint: facts.Object) -> bool:
    return (
        toleration.get("effect", "") in ("", taint["effect"])
        and toleration.get("key", "") in ("", taint["key"])
        and (toleration.get("operator") == "Exists" or toleration.get("value") == taint.get("value"))
    )


def _unready_agents(known: facts.Facts) -> dict[str, tuple[str, str]]:
    """By node, the name of each agent pod that is not ready, and why it is not."""
    found = {}
    for pod in known.pods("agent"):
        if not pods.is_ready(pod):
            why = _failed_mount(known, pod) or pods.trouble(pod)
            found[pod["spec"].get("nodeName") or pod["metadata"]["name"]] = (pod["metadata"]["name"], why)
    return found


def _failed_mount(known: facts.Facts, pod: facts.Object) -> str:
    """A missing directory keeps the container from being created, and only an Event says so."""
    if pod.get("status", {}).get("phase") != "Pending" or isinstance(known.answers["events"], facts.Failed):
        return ""
    events = (event for event in known.all("events") if "hostPath" in event.get("message", ""))
    uid = pod["metadata"]["uid"]
    return next((event["message"] for event in events if event["involvedObject"].get("uid") == uid), "")


def _cards(node: str, inventory: records.Inventory) -> Iterator[facts.Finding]:
    for card in inventory.cards:
        if not card.healthy:
            text = f"On {node}, {card.model} {card.uuid} is unhealthy: {card.problem or 'no reason is given'}"
            yield facts.warning(text, "Check it with nvidia-smi. It is offered again when it recovers.")
    for excluded in inventory.left_out:
        text = f"On {node}, {excluded.model} {excluded.uuid} is left out: {excluded.reason}"
        yield facts.warning(text, "To share this card, remove that cause. The agent then offers it.")
