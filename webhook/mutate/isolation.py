"""Closes the ways to a card that would go round the books.

A guard repairs the pod and warns. It refuses no valid pod, since a pod that asks for no GPU is never blocked.
"""

import copy
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from gpuslice.api import attachments, names
from gpuslice.text import spelling
from webhook.model import patches, pods, refusals
from webhook.parse import pod_request

_DRIVER_ONLY = {"name": names.VISIBLE_DEVICES, "value": names.DRIVER_ONLY}
_VOID = {"name": names.VISIBLE_DEVICES, "value": names.NO_DEVICES}
# NVIDIA's container toolkit reads the rest of any mount path that begins so as the name of a card.
_DEVICE_MOUNT = re.compile(r"(/var)?/run/nvidia-container-devices")
# The annotations by which a runtime, NVIDIA's NRI plugin or GKE's injector adds devices. The chart's
# policy has the same two patterns. GKE's value is YAML, in which an escape or a tag could spell any path.
DEVICE_ANNOTATION = re.compile(r"^(([^/]+[.])?cdi[.]k8s[.]io|devices[.]gke[.]io)(/|$)")
NAMES_A_CARD = re.compile(r"nvidia[.]com/|gpuslice[.]io/|nvidia[0-9]|nvidia-cap|[\\!]")
_RECORDS = (names.PLACEMENT, names.NOMINATION, names.ATTACHED, names.DETACH)
_MIRROR_POD = "kubernetes.io/config.mirror"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_Terms = list[dict[str, list[Any]]]


class Guarded(NamedTuple):
    annotations: dict[str, str | None]
    patch: list[patches.Operation]
    warnings: list[str]


def guard(
    pod: pods.Pod,
    request: pod_request.Request,
    *,
    exempt: bool,
    taints: Sequence[str] = (),
    attaching: bool = False,
) -> Guarded:
    """An exempt pod keeps its own view of the cards, but cannot change the books either.

    A pod that needs a GPU node tolerates the `taints`. With `attaching`, agents serve attachable containers.
    """
    stale = (key for key in pod.annotations if key in _RECORDS or key.startswith(names.DEVICES_PREFIX))
    result = Guarded(dict.fromkeys(stale), [], [])
    if _MIRROR_POD in pod.annotations and not request.intent:
        return result  # only a picture of a static pod: the kubelet does not run what it says
    # The kubelet admits a resource that its node does not have, and the image's `all` would then stand.
    elsewhere = not exempt and any(demand.served_elsewhere for demand in request.demands)
    pinned = pod.spec.node_name and (request.intent or elsewhere)
    if pinned:
        result.patch.extend(_node_name_to_affinity(pod.spec))
        result.warnings.append(f"nodeName {spelling.quote(pod.spec.node_name)} becomes node affinity")
    holds = bool(request.intent and request.intent.attach)
    result.patch.extend(_drop_marks_of_holders(pod, keep_label=holds))
    attachable = _is_attachable(pod, result) and not holds
    # A pod with nodeName passes over every such taint, and over a cordon, which is one.
    tolerated = [""] if pinned else taints if request.intent or attachable else ()
    result.patch.extend(patches.tolerations(pod, tolerated))
    for demand in request.demands:
        if holds:  # its share is its target's to use
            _guard_container(pod_request.Demand(demand.member), result)
        elif attachable and (not attaching or gets_driver(demand)):
            _guard_container(demand, result, _DRIVER_ONLY)
        elif attachable or not exempt:
            _guard_container(demand, result)
        elif demand.asks:
            _set_devices(demand.member, _from_binding(demand.member), result)
    for key, value in pod.annotations.items():
        if not exempt and DEVICE_ANNOTATION.match(key) and NAMES_A_CARD.search(value):
            result.annotations[key] = None
            result.warnings.append(f"annotation {spelling.quote(key)} is removed, as it would add a card")
    return result


def gets_driver(demand: pod_request.Demand) -> bool:
    """Of an attachable pod's containers. A plain init container has ended before a card can be attached."""
    return not (demand.asks or demand.served_elsewhere or demand.member.role == "init container")


def guard_debuggers(pod: pods.Pod, before: pods.Pod) -> Guarded:
    """For the ephemeral containers that an update adds. Earlier ones cannot be changed."""
    result = Guarded({}, [], [])
    earlier = {container.name for container in before.spec.ephemeral_containers or ()}
    for index, container in enumerate(pod.spec.ephemeral_containers or ()):
        if container.name not in earlier:
            member = pods.Member(container, "ephemeral container", f"/spec/ephemeralContainers/{index}")
            _guard_container(pod_request.Demand(member), result)
    return result


def _drop_marks_of_holders(pod: pods.Pod, *, keep_label: bool) -> Iterator[patches.Operation]:
    """A copy has been granted nothing."""
    finalizers = (pod.metadata and pod.metadata.finalizers) or ()
    yield from patches.remove_items(
        "/metadata/finalizers", (n for n, each in enumerate(finalizers) if each == names.IN_USE)
    )
    if not keep_label:
        yield from patches.labels(pod, {names.HOLDER: None})


def _is_attachable(pod: pods.Pod, result: Guarded) -> bool:
    said = pod.annotations.get(names.ATTACHABLE, pod.labels.get(names.ATTACHABLE, "false"))
    if said.strip().lower() not in ("true", "false"):
        result.warnings.append(f'{names.ATTACHABLE}: {spelling.quote(said)} has no effect; write "true"')
    return attachments.is_attachable(pod.annotations, pod.labels)


def _guard_container(demand: pod_request.Demand, result: Guarded, no_card: dict[str, Any] = _VOID) -> None:
    member = demand.member
    if demand.asks:
        # Only `env` wins over envFrom, and over the image's `all` if the kubelet loses the agent's answer.
        _set_devices(member, _from_binding(member), result)
    elif demand.served_elsewhere:
        _unset_devices(member, result)
    else:
        _set_devices(member, no_card, result)  # CUDA images default to every card
    mounts = {
        index: mount.mount_path
        for index, mount in enumerate(member.container.volume_mounts or ())
        if _DEVICE_MOUNT.match(posixpath.normpath("/" + mount.mount_path.lstrip("/")))
    }
    result.patch.extend(patches.remove_items(f"{member.pointer}/volumeMounts", mounts))
    for path in mounts.values():
        result.warnings.append(
            f"{member.label}: mount {spelling.quote(path)} is removed, as it would add a card"
        )


def _from_binding(member: pods.Member) -> dict[str, Any]:
    path = f"metadata.annotations['{names.DEVICES_PREFIX}{member.container.name}']"
    return {"name": names.VISIBLE_DEVICES, "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": path}}}


def _set_devices(member: pods.Member, wanted: dict[str, Any], result: Guarded) -> None:
    result.patch.extend(patches.variable(member, wanted))
    _warn_of_own_value(member, result)


def _unset_devices(member: pods.Member, result: Guarded) -> None:
    """The pod's own value would win over the one that a device plugin hands out."""
    indexes = (index for index, _ in member.container.variables(names.VISIBLE_DEVICES))
    result.patch.extend(patches.remove_items(f"{member.pointer}/env", indexes))
    _warn_of_own_value(member, result)


def _warn_of_own_value(member: pods.Member, result: Guarded) -> None:
    ours = ((names.NO_DEVICES, None), (names.DRIVER_ONLY, None), (None, _from_binding(member)["valueFrom"]))
    entries = member.container.variables(names.VISIBLE_DEVICES)
    if any((entry.value, entry.value_from) not in ours for _, entry in entries):
        result.warnings.append(
            f"{member.label}: its own {names.VISIBLE_DEVICES} is removed; it sees only what it asks for"
        )


def _node_name_to_affinity(spec: pods.Spec) -> Iterator[patches.Operation]:
    """The pod then goes through a scheduler, and still runs on that node or nowhere."""
    affinity = copy.deepcopy(spec.affinity) or {}
    try:
        nodes = affinity["nodeAffinity"] = msgspec.convert(affinity.get("nodeAffinity") or {}, dict[str, Any])
        required = nodes[_REQUIRED] = msgspec.convert(nodes.get(_REQUIRED) or {}, dict[str, _Terms])
    except msgspec.ValidationError as error:
        raise refusals.Refusal(
            f"spec.affinity.nodeAffinity is not valid: {error}; check its indentation"
        ) from error
    required["nodeSelectorTerms"] = required.get("nodeSelectorTerms") or [{}]
    pin = {"key": "metadata.name", "operator": "In", "values": [spec.node_name]}
    for term in required["nodeSelectorTerms"]:  # any one term is enough, so each must have the pin
        if pin not in term.setdefault("matchFields", []):
            term["matchFields"].append(copy.deepcopy(pin))
    yield {"op": "remove", "path": "/spec/nodeName"}
    yield {"op": "add", "path": "/spec/affinity", "value": affinity}
