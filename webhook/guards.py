"""Closes the ways to a card that would go round the books.

A guard repairs the pod and warns. It refuses no valid pod, since a pod that asks for no GPU is never blocked.
"""

import copy
import posixpath
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from gpuslice import attachments, names, spelling
from webhook import asking, patches, pods, refusals

_DRIVER_ONLY = {"name": names.VISIBLE_DEVICES, "value": names.DRIVER_ONLY}
_VOID = {"name": names.VISIBLE_DEVICES, "value": names.NO_DEVICES}
# NVIDIA's container toolkit reads a mount below this directory as a request for the card of that name.
_DEVICE_MOUNT = re.compile(r"(/var)?/run/nvidia-container-devices(/|$)")
_CDI_ANNOTATION = re.compile(r"([^/]+\.)?cdi\.k8s\.io/")
_RECORDS = (names.PLACEMENT, names.NOMINATION, names.ATTACHED, names.DETACH)
_MIRROR_POD = "kubernetes.io/config.mirror"
# A pod with nodeName passes over such taints, and over a cordon, which is one.
_ANY_NO_SCHEDULE = {"operator": "Exists", "effect": "NoSchedule"}
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_Terms = list[dict[str, list[Any]]]


class Guarded(NamedTuple):
    annotations: dict[str, str | None]
    patch: list[patches.Operation]
    warnings: list[str]


def guard(pod: pods.Pod, request: asking.Request, *, exempt: bool) -> Guarded:
    """An exempt pod keeps its own view of the cards, but cannot change the books either."""
    stale = (key for key in pod.annotations if key in _RECORDS or key.startswith(names.DEVICES_PREFIX))
    result = Guarded(dict.fromkeys(stale), [], [])
    if _MIRROR_POD in pod.annotations and not request.intent:
        return result  # only a picture of a static pod: the kubelet does not run what it says
    # The kubelet admits a resource that its node does not have, and the image's `all` would then stand.
    elsewhere = not exempt and any(demand.served_elsewhere for demand in request.demands)
    if pod.spec.node_name and (request.intent or elsewhere):
        result.patch.extend(_node_name_to_affinity(pod.spec))
        result.warnings.append(f"nodeName {spelling.quote(pod.spec.node_name)} becomes node affinity")
    holds = bool(request.intent and request.intent.attach)
    result.patch.extend(_drop_marks_of_holders(pod, keep_label=holds))
    attachable = _is_attachable(pod, result) and not holds
    for demand in request.demands:
        if holds:  # its share is its target's to use
            _guard_container(asking.Demand(demand.member), result)
        elif attachable or not exempt:
            _guard_container(demand, result, _DRIVER_ONLY if attachable else _VOID)
        elif demand.asks:
            _unset_devices(demand.member, result)
    for key, value in pod.annotations.items():
        if not exempt and _CDI_ANNOTATION.match(key) and "nvidia.com/" in value:
            result.annotations[key] = None
            result.warnings.append(f"annotation {spelling.quote(key)} is removed, as it would add a card")
    return result


def guard_debuggers(pod: pods.Pod, before: pods.Pod) -> Guarded:
    """For the ephemeral containers that an update adds. Earlier ones cannot be changed."""
    result = Guarded({}, [], [])
    earlier = {container.name for container in before.spec.ephemeral_containers or ()}
    for index, container in enumerate(pod.spec.ephemeral_containers or ()):
        if container.name not in earlier:
            member = pods.Member(container, "ephemeral container", f"/spec/ephemeralContainers/{index}")
            _guard_container(asking.Demand(member), result)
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


def _guard_container(demand: asking.Demand, result: Guarded, no_card: dict[str, Any] = _VOID) -> None:
    member = demand.member
    if demand.asks and member.container.env_from:
        # envFrom wins over the agent's value and can change after admission. Only `env` wins over it.
        _set_devices(member, _from_binding(member), result)
    elif demand.asks or demand.served_elsewhere:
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
    if _ANY_NO_SCHEDULE not in (spec.tolerations or ()):
        tolerations = [*(spec.tolerations or ()), dict(_ANY_NO_SCHEDULE)]
        yield {"op": "add", "path": "/spec/tolerations", "value": tolerations}
