"""Reads a cluster, and works out the steps of a move to gpuslice and of the way back."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from cli.migration import quotas, tools, workloads
from gpuslice.api import names
from gpuslice.k8s import informer, kube, resource_quotas
from policies.api import policy_set
from policies.cache import snapshot

Object = Mapping[str, Any]

_PLAIN_GPU = "nvidia.com/gpu"


class Step(NamedTuple):
    text: str
    commands: list[str]


class Plan(NamedTuple):
    tools: dict[str, list[str]]
    workloads: list[workloads.Workload]
    quotas: list[quotas.Gap]
    steps: list[Step]
    back: list[Step]


def make(api: kube.Client, namespace: str) -> Plan:
    def listed(path: str) -> list[Object]:
        return list(informer.list_all(api, path, dict[str, Any]))

    policies, nodes = snapshot.read(api, namespace), listed("/api/v1/nodes")
    items = [{**item, "kind": kind} for kind, path in workloads.PATHS.items() for item in listed(path)]
    serving = tools.on_nodes(nodes, policies)
    found = list(workloads.find(items, _taking_over(policies)))
    gaps = list(quotas.gaps(listed(resource_quotas.PATH), nodes, policies))
    moving = [node for node in nodes if any(node["metadata"]["name"] in its for its in serving.values())]
    daemon_sets = [item for item in items if item["kind"] == "DaemonSet"]
    switches = {node["metadata"]["name"]: list(tools.switches(node, daemon_sets)) for node in moving}
    namespaces = sorted({workload.namespace for workload in found if workload.requests})
    steps = [
        *_prepare(namespace, found, gaps),
        *_move(namespace, namespaces, switches, serving.get("hami", [])),
    ]
    return Plan(serving, found, gaps, steps, list(_back(namespace, namespaces, switches)))


def _taking_over(policies: policy_set.PolicySet) -> policy_set.PolicySet:
    """After the move nothing else serves a plain nvidia.com/gpu."""
    settings = msgspec.structs.replace(policies.settings, take_over_nvidia_gpu=True)
    return policies.with_policies([settings, *policies.placements, *policies.cards, *policies.queues])


def _helm(namespace: str, *values: str) -> str:
    where = ["deploy/chart", "-n", namespace, "--create-namespace", "--reset-then-reuse-values"]
    return shlex.join(
        ["helm", "upgrade", "--install", "gpuslice", *where, *(f"--set={value}" for value in values)]
    )


def _prepare(
    namespace: str, found: Sequence[workloads.Workload], gaps: Sequence[quotas.Gap]
) -> Iterator[Step]:
    take_over = ["settings.takeOverNvidiaGpu=true"] * any(
        _PLAIN_GPU in workload.requests for workload in found
    )
    text = "Install gpuslice beside the other tool. Add your image and your platform's values file."
    yield Step(text, [_helm(namespace, "migration.enabled=true", *take_over)])
    if gaps:
        files = (f"--from-literal={gap.namespace}.json={gap.policy_text}" for gap in gaps)
        commands = [
            shlex.join(["kubectl", "create", "configmap", "quotas", "-n", namespace, *files]),
            shlex.join(["kubectl", "label", "configmap", "quotas", "-n", namespace, f"{names.POLICY}=true"]),
        ]
        text = (
            "Give each old quota a policy. It replaces the namespace's other policies, so copy their rules."
        )
        yield Step(text, commands)
    if any(workload.refused or workload.differences for workload in found):
        yield Step("Correct the workloads that are listed above, and check each.", ["gpuslice explain FILE"])


def _move(
    namespace: str, namespaces: Sequence[str], switches: Mapping[str, list[tools.Switch]], hami: Sequence[str]
) -> Iterator[Step]:
    if namespaces:
        text = "Move the namespaces, one at a time. Their new pods come over once gpuslice has a card."
        yield Step(
            text, [f"kubectl label namespace {name} {names.MOVED}=true --overwrite" for name in namespaces]
        )
    for node, its in switches.items():
        commands = [switch.off for switch in its] + [f"kubectl annotate node {node} {names.HAMI_NODE}-"] * (
            node in hami
        )
        commands += [
            f"kubectl label node {node} {names.MOVED}=true --overwrite",
            f"kubectl gpuslice nodes {node}",
        ]
        prepare = [
            f"kubectl label node {node} {names.NODE}=true --overwrite",
            f"kubectl gpuslice nodes {node}",
        ]
        yield Step(f"Start the agent on {node}, and wait until its cards are listed as LeftOut.", prepare)
        by_hand = "" if its else " Its device plugin was not found, so first stop that yourself."
        yield Step(f"Move node {node}. Its pods keep running.{by_hand}", commands)
    text = (
        "Create again any pod that still waits for the other tool. Then remove that tool, and end the move."
    )
    yield Step(text, [_helm(namespace, "migration.enabled=false"), "gpuslice doctor"])


def _back(
    namespace: str, namespaces: Sequence[str], switches: Mapping[str, list[tools.Switch]]
) -> Iterator[Step]:
    unlabel = (f"kubectl label namespace {name} {names.MOVED}-" for name in namespaces)
    yield Step(
        "Give new pods to the other tool again.", [_helm(namespace, "migration.enabled=true"), *unlabel]
    )
    for node, its in switches.items():
        close = [
            f"kubectl label node {node} {names.MOVED}=false --overwrite",
            f"kubectl gpuslice nodes {node}",
        ]
        yield Step(f"Close node {node}, and wait until gpuslice's pods there have ended.", close)
        start = [switch.on or f"kubectl label node {node} {names.MOVED}-" for switch in its]
        yield Step(f"Start the other plugin on {node}. It does not know of gpuslice's shares.", start)
    yield Step("Remove gpuslice.", [f"helm uninstall gpuslice -n {namespace}"])
