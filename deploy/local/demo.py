"""Runs the examples, and shows what each container sees of the cards and what happens to a greedy one."""

import concurrent.futures
import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from agent.controllers import watchdog
from deploy.local import cluster, layout, messages
from deploy.local.sandbox import runner
from gpuslice.api import names, records
from gpuslice.text import units

EXAMPLES = layout.CHECKOUT / "examples"
NAMESPACE = "default"
START_SECONDS = runner.WAIT_SECONDS
HEADINGS = ("POD", "CONTAINER", "CARD", "MODEL", "MEMORY", "CORE")
SHORT_UUID = len("GPU-01234567")
_UUID_TAIL = re.compile(r"(?<=GPU-\w{8})[\w-]+")

Row = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Container:
    pod: str
    name: str
    role: str = ""  # "init" or "sidecar", else an app container.


def run(local: cluster.Cluster) -> None:
    messages.say("applying examples/*.yaml")
    # Only real containers have processes that could use a card.
    greedy = ("--filename", EXAMPLES / "enforcement") if local.real_kubelet else ()
    local.kubectl("apply", *greedy, "--filename", EXAMPLES)
    try:
        local.processes.wait("the examples to run", lambda: _all_run(local), seconds=START_SECONDS)
    except messages.ClusterError as error:
        pods = local.kubectl("get", "pods").stdout
        warnings = local.kubectl("events", "--types=Warning").stdout
        raise messages.ClusterError(f"not all of the examples run:\n{pods}\n{warnings}") from error
    containers = [container for pod in _pods(local) for container in containers_of(pod)]
    cards = {card.uuid: card for card in local.inventory().cards}
    has_nodes = any(card.minor is not None for card in cards.values())

    def look(container: Container) -> list[Row]:
        place = (NAMESPACE, container.pod, container.name)
        return rows(
            container, local.environment(*place), cards, local.card_nodes(*place) if has_nodes else None
        )

    with concurrent.futures.ThreadPoolExecutor() as pool:
        lines = [row for found in pool.map(look, containers) for row in found]
    headings = (*HEADINGS, "DEVICE") if has_nodes else HEADINGS
    source = (
        "read from inside each container" if local.real_kubelet else "as the stand-in kubelet recorded it"
    )
    print(f"\nWho got what on {layout.NODE}, {source}:\n\n{table([headings, *lines])}\n", flush=True)
    if greedy:
        _show_enforcement(local)


def containers_of(pod: Mapping[str, Any]) -> list[Container]:
    name, spec = pod["metadata"]["name"], pod["spec"]
    early = [
        Container(name, init["name"], "sidecar" if init.get("restartPolicy") == "Always" else "init")
        for init in spec.get("initContainers", [])
    ]
    return early + [Container(name, app["name"]) for app in spec["containers"]]


def rows(
    container: Container,
    variables: Mapping[str, str],
    cards: Mapping[str, records.Card],
    nodes: Collection[str] | None = None,
) -> list[Row]:
    """One row for each card that the container sees. `nodes` are the devices that it can open."""
    who = (container.pod, f"{container.name} ({container.role})" if container.role else container.name)
    place = f"container {container.name} of pod {container.pod}"
    uuids = variables.get(names.CARDS_VARIABLE) or variables.get(names.VISIBLE_DEVICES, "")
    found: list[Row] = [(*who, "none", "-", "-", "-")]
    own: list[str] = []
    if uuids != names.NO_DEVICES:
        try:
            lists = (uuids, variables[names.MEMORY_VARIABLE], variables[names.CORE_VARIABLE])
            shares = zip(*(text.split(",") for text in lists), strict=True)
            found = [(*who, *_share(cards[uuid], int(mib), int(core))) for uuid, mib, core in shares]
        except (KeyError, ValueError) as error:
            raise messages.ClusterError(f"{place} holds no share of a card: {variables}") from error
        own = [f"/dev/nvidia{cards[uuid].minor}" for uuid in uuids.split(",")]
    if nodes is None:
        return found
    if set(nodes) != set(own):
        raise messages.ClusterError(f"{place} can open {sorted(nodes)}, and its cards are {own}")
    return [(*row, node) for row, node in zip(found, own or ["-"], strict=True)]


def table(lines: Sequence[Row]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("   ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _show_enforcement(local: cluster.Cluster) -> None:
    def events() -> list[Row]:
        found = local.api.get(
            f"/api/v1/namespaces/{NAMESPACE}/events", {"fieldSelector": "source=gpuslice-agent"}
        )
        ordered = sorted(found["items"], key=lambda event: int(event["metadata"]["resourceVersion"]))
        return [(event["involvedObject"]["name"], event["reason"], event["message"]) for event in ordered]

    local.processes.wait(
        "the greedy pod to be evicted",
        lambda: any(row[1] == watchdog.EVICTED for row in events()),
        seconds=START_SECONDS,
    )
    print("Pods greedy and modest were granted 1Gi each, under a policy with `enforce: evict`:\n")
    short = [(pod, reason, _UUID_TAIL.sub("", message)) for pod, reason, message in events()]
    print(f"{table([('POD', 'EVENT', 'MESSAGE'), *short])}\n")
    modest = local.api.get(f"/api/v1/namespaces/{NAMESPACE}/pods/modest")
    print(f"Pod modest is {modest['status']['phase']}.\n", flush=True)


def _share(card: records.Card, mib: int, core: int) -> Row:
    memory = f"{units.format_mib(mib)} of {units.format_mib(card.memory_mib)}"
    return card.uuid[:SHORT_UUID], card.model, memory, f"{core}%" if core else "-"


def _pods(local: cluster.Cluster) -> list[dict[str, Any]]:
    return list(
        local.api.get(f"/api/v1/namespaces/{NAMESPACE}/pods", {"labelSelector": "example!=enforcement"})[
            "items"
        ]
    )


def _all_run(local: cluster.Cluster) -> bool:
    # Deployments first: once they are available, none of their pods is still to be made.
    deployments = local.api.get(f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments")["items"]
    if any(
        deployment["status"].get("availableReplicas", 0) < deployment["spec"]["replicas"]
        for deployment in deployments
    ):
        return False
    return all(pod["status"]["phase"] in ("Running", "Succeeded") for pod in _pods(local))
