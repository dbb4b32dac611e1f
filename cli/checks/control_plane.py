"""Checks the version of Kubernetes, the scheduler, the runtime class and the policies."""

import datetime
import re
from collections.abc import Iterator

import msgspec

from cli.checks import facts, nodes, pods
from extender import public as extender
from gpuslice.api import objects, records
from gpuslice.text import yaml_reader
from policies.api import policy_set
from policies.codec import loader

OLDEST, NEWEST = (1, 33), (1, 34)  # of the releases that gpuslice has been tested with
_CLOCK_SKEW = datetime.timedelta(seconds=30)  # the lease has the leader's time, and this machine its own


def kubernetes(known: facts.Facts) -> Iterator[facts.Finding]:
    version = known.one("version").get("gitVersion", "")
    if not (found := re.match(r"v?(\d+)\.(\d+)", version)):
        yield facts.unknown(f"The cluster's version, {version!r}, cannot be read.", "Run `kubectl version`.")
    elif (int(found[1]), int(found[2])) < OLDEST:
        text = (
            f"Kubernetes {version} is older than {OLDEST[0]}.{OLDEST[1]}, the oldest tested version. gpuslice"
            " relies on matchConditions, admission policies, sidecar containers and details of the kubelet."
        )
        yield facts.fault(text, "Upgrade the cluster.")
    elif (int(found[1]), int(found[2])) > NEWEST:
        text = (
            f"Kubernetes {version} is newer than {NEWEST[0]}.{NEWEST[1]}, the newest tested version. gpuslice"
            " relies on the order in which the kubelet admits pods, which a release may change."
        )
        yield facts.warning(text, "Run `gpuslice doctor --probe`, and upgrade gpuslice when you can.")
    else:
        yield facts.ok(f"Kubernetes {version} is supported.")


def scheduler(known: facts.Facts) -> Iterator[facts.Finding]:
    if not known.one("scheduler"):
        if known.runs_outside():
            text = "gpuslice runs outside the cluster, so its scheduler cannot be checked."
            yield facts.warning(text, "Create a GPU pod, and check that it gets a node.")
        else:
            yield facts.fault("Deployment gpuslice-scheduler is missing.", known.reinstall)
        return
    if ready := [pod["metadata"]["name"] for pod in known.pods("scheduler") if pods.is_ready(pod)]:
        yield _leadership(known, ready)
    else:
        fix = f"Run {known.kubectl('describe deployment gpuslice-scheduler')}."
        yield facts.fault("No scheduler pod is ready, so new GPU pods stay Pending.", fix)
    yield from pods.unready(known, "scheduler")
    yield from _version_skew(known)


def _version_skew(known: facts.Facts) -> Iterator[facts.Finding]:
    """kube-scheduler may be one minor release behind the API server, and never ahead of it."""
    images = (
        container.get("image", "")
        for container in known.containers("scheduler")
        if container.get("name") == "scheduler"
    )
    ours = re.search(r":v?1\.(\d+)\.\d+[^/]*$", next(images, ""))
    cluster = re.match(r"v?1\.(\d+)", known.one("version").get("gitVersion", ""))
    if ours and cluster and (behind := int(cluster[1]) - int(ours[1])):
        text = f"gpuslice runs kube-scheduler 1.{ours[1]}, and the cluster is 1.{cluster[1]}."
        fix = "Run `helm upgrade` with your values, or set the Helm value scheduler.image.tag to match."
        yield (facts.warning if behind == 1 else facts.fault)(text, fix)


def _leadership(known: facts.Facts, ready: list[str]) -> facts.Finding:
    lease = known.one("lease").get("spec", {})
    fix = f"If this lasts over 20 s, read {known.kubectl('logs deploy/gpuslice-scheduler -c scheduler')}."
    if not lease.get("holderIdentity") or not lease.get("renewTime"):
        return facts.fault("There is no leader: no scheduler holds the Lease gpuslice-scheduler.", fix)
    leader = lease["holderIdentity"].partition("_")[0]
    age = known.now - datetime.datetime.fromisoformat(lease["renewTime"])
    if age > datetime.timedelta(seconds=lease.get("leaseDurationSeconds", 0)) + _CLOCK_SKEW:
        text = f"Pod {leader} last renewed its Lease {age.total_seconds():.0f} s ago by this machine's clock."
        return facts.fault(text, fix)
    if leader not in ready:
        return facts.fault(f"Pod {leader} is the leader, but it is not ready.", fix)
    return facts.ok(f"The scheduler is ready in {len(ready)} of its pods, and {leader} is the leader.")


def runtime_class(known: facts.Facts) -> Iterator[facts.Finding]:
    """GPU pods need NVIDIA's runtime only in the hand-over mode envvar. The agent may need it in any mode."""
    existing = {item["metadata"]["name"] for item in known.all("runtime classes")}
    for_pods = known.flag("webhook", "--runtime-class")
    for_agent = _pod_spec(known, "agent").get("runtimeClassName", "")
    envvar = [node for node in nodes.gpu_nodes(known) if node.inventory.handover in ("", records.ENVVAR)]
    # Where envvar is forced on a node that needs another mode, a runtime class would not help.
    would_help = any(not node.inventory.detected_handover for node in envvar)
    choices = " or ".join([*sorted(existing), '""'])
    if for_pods and for_pods not in existing:
        text = f"RuntimeClass {for_pods} does not exist, so new GPU pods are refused."
        yield facts.fault(text, f"Create it, or set the Helm value runtimeClassName to {choices}.")
    elif for_agent and for_agent not in existing:
        text = f"RuntimeClass {for_agent} does not exist, so new agent pods are refused."
        yield facts.fault(text, f"Create it, or set the Helm value agent.runtimeClassName to {choices}.")
    elif not for_pods and would_help and (wanted := for_agent or "nvidia") in existing:
        text = f"GPU pods do not use RuntimeClass {wanted}, which nodes in hand-over mode envvar may need."
        fix = f"Unless NVIDIA's runtime is their default, set the Helm value runtimeClassName to {wanted}."
        yield facts.warning(text, fix)
    else:
        none = "name no class, so NVIDIA's runtime must be the nodes' default" if envvar else "need no class"
        agent = f" The agent uses {for_agent}." if for_agent not in ("", for_pods) else ""
        yield facts.ok(f"GPU pods {f'use RuntimeClass {for_pods}' if for_pods else none}.{agent}")


def _pod_spec(known: facts.Facts, workload: str) -> facts.Object:
    return dict(known.one(workload).get("spec", {}).get("template", {}).get("spec", {}))


def policies(known: facts.Facts) -> Iterator[facts.Finding]:
    accepted: list[loader.Located] = []
    faults = []
    for config_map in known.all("policies"):
        name = config_map["metadata"]["name"]
        edit = f"Correct it with {known.kubectl(f'edit configmap {name}')}."
        try:
            for key in config_map.get("binaryData", ()):
                raise yaml_reader.DocumentError(f"ConfigMap {name}, key {key}", None, loader.BINARY_DATA)
            found = loader.locate(config_map.get("data", {}), f"ConfigMap {name}")
            loader.unique([*accepted, *found])
        except yaml_reader.DocumentError as error:
            faults.append(facts.fault(str(error), f"{edit} Until then, its last good version applies."))
        else:
            accepted += found
            fix = f"{edit} The rest of this ConfigMap already applies."
            faults += [facts.fault(str(error), fix) for error in loader.card_indexes(found)]
    uuids = [uuid for node in nodes.gpu_nodes(known) for uuid in node.inventory.uuids] if accepted else []
    for problem in policy_set.unmatched_uuids((located.policy for located in accepted), uuids):
        fix = "Compare it with `gpuslice nodes -o wide`. The card that you meant still takes pods."
        faults.append(facts.warning(f"In {problem}.", fix))
    faults += _guarantees(known, policy_set.PolicySet([located.policy for located in accepted]))
    yield from faults or [facts.ok(f"No policy has an error. The number in force is {len(accepted)}.")]


def _guarantees(known: facts.Facts, in_force: policy_set.PolicySet) -> Iterator[facts.Finding]:
    if not in_force.queues:
        return
    every = (msgspec.convert(node, objects.Node) for node in known.all("nodes"))
    if (promised := extender.snapshot_of(in_force, every, ()).accounts.promised) > 1 + 1e-6:
        yield facts.warning(
            f"The queues' guarantees add up to {promised:.0%} of the cluster, so each is scaled down alike.",
            "Lower the guarantees, or add cards. `gpuslice queues` shows what each queue is left with.",
        )
