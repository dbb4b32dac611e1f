"""Checks what holds for the whole cluster: its version, the scheduler, the runtime class and policies."""

import datetime
import re
from collections.abc import Iterator

from cli.checks import facts, nodes, pods
from gpuslice.api import records
from gpuslice.text import yaml_reader
from policies.codec import loader

OLDEST = (1, 33)
_CLOCK_SKEW = datetime.timedelta(seconds=30)  # the lease has the leader's time, and this machine its own
_CLASS_FLAG = "--runtime-class="


def kubernetes(known: facts.Facts) -> Iterator[facts.Finding]:
    version = known.one("version").get("gitVersion", "")
    if not (found := re.match(r"v?(\d+)\.(\d+)", version)):
        yield facts.Finding("unknown", f"cannot read the version {version!r}", "see `kubectl version`")
    elif (int(found[1]), int(found[2])) < OLDEST:
        text = (
            f"{version} is older than {OLDEST[0]}.{OLDEST[1]}. gpuslice relies on matchConditions, admission "
            "policies, sidecar containers and details of the kubelet, and is tested only from there on"
        )
        yield facts.Finding("FAULT", text, "upgrade the cluster")
    else:
        yield facts.Finding("ok", version)


def scheduler(known: facts.Facts) -> Iterator[facts.Finding]:
    if not known.one("scheduler"):
        if known.runs_outside():
            text = "gpuslice runs outside the cluster, where its scheduler cannot be seen"
            yield facts.Finding("warning", text, "create a GPU pod, and see that it gets a node")
        else:
            yield facts.Finding("FAULT", "Deployment gpuslice-scheduler is missing", known.reinstall)
        return
    ready = [each["metadata"]["name"] for each in known.pods("scheduler") if pods.is_ready(each)]
    if ready:
        yield _leadership(known, ready)
    else:
        fix = f"see {known.kubectl('describe deployment gpuslice-scheduler')}"
        yield facts.Finding("FAULT", "no scheduler pod is ready, so GPU pods wait", fix)
    yield from pods.unready(known, "scheduler")


def _leadership(known: facts.Facts, ready: list[str]) -> facts.Finding:
    lease = known.one("lease").get("spec", {})
    fix = f"try again in 20 s; then see {known.kubectl('logs deploy/gpuslice-scheduler -c scheduler')}"
    if not lease.get("holderIdentity") or not lease.get("renewTime"):
        return facts.Finding("FAULT", "no scheduler holds the Lease gpuslice-scheduler", fix)
    leader = lease["holderIdentity"].partition("_")[0]
    age = known.now - datetime.datetime.fromisoformat(lease["renewTime"])
    if age > datetime.timedelta(seconds=lease.get("leaseDurationSeconds", 0)) + _CLOCK_SKEW:
        text = f"{leader} last renewed the lease {age.total_seconds():.0f} s ago, by this machine's clock"
        return facts.Finding("FAULT", text, fix)
    if leader not in ready:
        return facts.Finding("FAULT", f"{leader} holds the lease, and is not ready", fix)
    return facts.Finding("ok", f"{len(ready)} ready, and {leader} leads")


def runtime_class(known: facts.Facts) -> Iterator[facts.Finding]:
    """GPU pods need NVIDIA's runtime only in the mode envvar. The agent may need it in any."""
    existing = {each["metadata"]["name"] for each in known.all("runtime classes")}
    containers = _pod_spec(known, "webhook").get("containers", ())
    arguments = (argument for each in containers for argument in each.get("args", ()))
    named = next((each.removeprefix(_CLASS_FLAG) for each in arguments if each.startswith(_CLASS_FLAG)), "")
    agents = _pod_spec(known, "agent").get("runtimeClassName", "")
    inventories = (each.inventory for each in nodes.readable(known))
    by_variable = [each for each in inventories if each.handover in ("", records.ENVVAR)]
    # Where that mode is forced against the node's own, the class is no cure.
    by_choice = any(not each.detected_handover for each in by_variable)
    choices = " or ".join([*sorted(existing), "nothing"])
    if named and named not in existing:
        fix = f"create it, or set the chart's runtimeClassName to {choices}"
        yield facts.Finding("FAULT", f"RuntimeClass {named} does not exist, so GPU pods are refused", fix)
    elif agents and agents not in existing:
        fix = f"create it, or set the chart's agent.runtimeClassName to {choices}"
        yield facts.Finding("FAULT", f"RuntimeClass {agents} does not exist, so new agents are refused", fix)
    elif not named and by_choice and (agents or "nvidia" in existing):
        wanted = agents or "nvidia"
        text = f"RuntimeClass {wanted} exists, and a GPU pod does not use it on nodes in the mode envvar"
        fix = f"unless NVIDIA's runtime is their default, set the chart's runtimeClassName to {wanted}"
        yield facts.Finding("warning", text, fix)
    else:
        none = "none, so NVIDIA's runtime must be the nodes' default" if by_variable else "GPU pods need none"
        own = f"; the agent has {agents}" if agents and agents != named else ""
        yield facts.Finding("ok", (named or none) + own)


def _pod_spec(known: facts.Facts, workload: str) -> facts.Object:
    spec: facts.Object = known.one(workload).get("spec", {}).get("template", {}).get("spec", {})
    return spec


def policies(known: facts.Facts) -> Iterator[facts.Finding]:
    accepted: list[loader.Located] = []
    sound = True
    for config_map in known.all("policies"):
        name = config_map["metadata"]["name"]
        try:
            for key in config_map.get("binaryData", ()):
                raise yaml_reader.DocumentError(f"ConfigMap {name}, key {key}", None, loader.BINARY_DATA)
            found = loader.locate(config_map.get("data", {}), f"ConfigMap {name}")
            loader.unique([*accepted, *found])
        except yaml_reader.DocumentError as error:
            sound = False
            fix = f"{known.kubectl(f'edit configmap {name}')}; until then, only its last good version counts"
            yield facts.Finding("FAULT", str(error), fix)
        else:
            accepted += found
            for index in loader.card_indexes(found):
                sound = False
                fix = f"{known.kubectl(f'edit configmap {name}')}; all else in it is in force"
                yield facts.Finding("FAULT", str(index), fix)
    if sound:
        yield facts.Finding("ok", f"{len(accepted)} valid")
