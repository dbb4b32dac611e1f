"""Removes the variables, mounts and CDI annotations that would give a container a GPU it was not allocated.

Each rule repairs the pod and warns. None refuses a valid pod, as a pod without a GPU must never be blocked.
"""

import copy
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from gpuslice.api import attachments, names, objects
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
_RECORDS = (names.PLACEMENT, names.NOMINATION, names.ATTACHED, names.DETACH, names.EXPLAINED)
_FROM_BINDING = (names.DEVICES_PREFIX, names.MEMORY_PREFIX, names.CORE_PREFIX)
_MIRROR_POD = "kubernetes.io/config.mirror"
_REMOVED = "is removed, because it would add a card that the pod did not request"
_Terms = list[dict[str, list[Any]]]


class Edits(NamedTuple):
    annotations: dict[str, str | None]
    patch: list[patches.Operation]
    warnings: list[str]


def isolate(
    pod: pods.Pod,
    request: pod_request.Request,
    *,
    exempt: bool,
    taints: Sequence[str] = (),
    attaching: bool = False,
) -> Edits:
    """An exempt pod may see any card, but it too loses the annotations that only gpuslice may write.

    A pod that needs a GPU node tolerates the `taints`. `attaching` says that attaching is turned on.
    """
    stale = (key for key in pod.annotations if key in _RECORDS or key.startswith(_FROM_BINDING))
    edits = Edits(dict.fromkeys(stale), [], [])
    attachable, attach_pod = is_attachable(pod, request), bool(request.intent and request.intent.attach)
    if _MIRROR_POD in pod.annotations and not request.intent:
        return edits  # it only mirrors a static pod: the kubelet does not run what it says
    # The kubelet admits a resource that its node does not have, and the image's `all` would then apply.
    other_plugin = not exempt and any(demand.served_elsewhere for demand in request.demands)
    pinned = pod.spec.node_name and (request.intent or other_plugin)
    if pinned:
        edits.patch.extend(_node_name_to_affinity(pod.spec))
        node = spelling.quote(pod.spec.node_name)
        edits.warnings.append(f"nodeName {node} becomes node affinity, so that a scheduler checks for a card")
    edits.patch.extend(_remove_attach_pod_metadata(pod, keep_label=attach_pod))
    value = pod.annotations.get(names.ATTACHABLE, pod.labels.get(names.ATTACHABLE, "false"))
    if value.strip().lower() not in ("true", "false"):
        edits.warnings.append(f'{names.ATTACHABLE}: {spelling.quote(value)} has no effect; write "true"')
    # With nodeName, the pod would have ignored every NoSchedule taint, including a cordon.
    tolerated = [""] if pinned else taints if request.intent or attachable else ()
    edits.patch.extend(patches.tolerations(pod, tolerated))
    for demand in request.demands:
        if attach_pod:  # its share is for its target to use
            _isolate_container(pod_request.ContainerRequest(demand.member), edits)
        elif attachable and (not attaching or needs_driver(demand)):
            _isolate_container(demand, edits, _DRIVER_ONLY)
        elif attachable or not exempt:
            _isolate_container(demand, edits)
        elif demand.asks:
            _set_devices(demand.member, _from_binding(demand.member), edits)
    for key, value in pod.annotations.items():
        if not exempt and DEVICE_ANNOTATION.match(key) and NAMES_A_CARD.search(value):
            edits.annotations[key] = None
            edits.warnings.append(f"annotation {spelling.quote(key)} {_REMOVED}")
    return edits


def is_attachable(pod: pods.Pod, request: pod_request.Request) -> bool:
    """Whether a card can be attached to the pod while it runs. That is never so for an attach pod."""
    is_attach_pod = request.intent and request.intent.attach
    return not is_attach_pod and attachments.is_attachable(pod.annotations, pod.labels)


def needs_driver(demand: pod_request.ContainerRequest) -> bool:
    """In an attachable pod. A plain init container has ended before a card can be attached."""
    return not (demand.asks or demand.served_elsewhere or demand.member.role == "init container")


def isolate_debug_containers(pod: pods.Pod, before: pods.Pod) -> Edits:
    """Isolates the ephemeral containers that an update adds. Earlier ones cannot be changed."""
    edits = Edits({}, [], [])
    earlier = {container.name for container in before.spec.ephemeral_containers or ()}
    for index, container in enumerate(pod.spec.ephemeral_containers or ()):
        if container.name not in earlier:
            member = pods.PodContainer(container, "ephemeral container", f"/spec/ephemeralContainers/{index}")
            _isolate_container(pod_request.ContainerRequest(member), edits)
    return edits


def _remove_attach_pod_metadata(pod: pods.Pod, *, keep_label: bool) -> Iterator[patches.Operation]:
    """A copy of an attach pod has its finalizer and label, but nothing has been attached for it."""
    finalizers = (pod.metadata and pod.metadata.finalizers) or ()
    indexes = (index for index, finalizer in enumerate(finalizers) if finalizer == names.IN_USE)
    yield from patches.remove_items("/metadata/finalizers", indexes)
    if not keep_label:
        yield from patches.labels(pod, {names.HOLDER: None})


def _isolate_container(
    demand: pod_request.ContainerRequest, edits: Edits, no_card: dict[str, Any] = _VOID
) -> None:
    member = demand.member
    if demand.asks:
        # Only `env` wins over envFrom, and over the image's `all` if the kubelet loses the agent's answer.
        _set_devices(member, _from_binding(member), edits)
    elif demand.served_elsewhere:
        _set_devices(member, None, edits)  # its own value would win over the one from that plugin
    else:
        _set_devices(member, no_card, edits)  # CUDA images default to every card
    mounts = {
        index: mount.mount_path
        for index, mount in enumerate(member.container.volume_mounts or ())
        if _DEVICE_MOUNT.match(posixpath.normpath("/" + mount.mount_path.lstrip("/")))
    }
    edits.patch.extend(patches.remove_items(f"{member.pointer}/volumeMounts", mounts))
    edits.warnings.extend(
        f"{member.label}: mount {spelling.quote(path)} {_REMOVED}" for path in mounts.values()
    )


def _from_binding(member: pods.PodContainer) -> dict[str, Any]:
    return patches.from_annotation(names.VISIBLE_DEVICES, names.DEVICES_PREFIX + member.container.name)


def _set_devices(member: pods.PodContainer, wanted: dict[str, Any] | None, edits: Edits) -> None:
    """Sets the variable that lists the container's cards, or with None removes it."""
    entries = member.container.variables(names.VISIBLE_DEVICES)
    if wanted:
        edits.patch.extend(patches.variable(member, wanted))
    else:
        edits.patch.extend(patches.remove_items(f"{member.pointer}/env", dict(entries)))
    ours = ((names.NO_DEVICES, None), (names.DRIVER_ONLY, None), (None, _from_binding(member)["valueFrom"]))
    if any((entry.value, entry.value_from) not in ours for _, entry in entries):
        edits.warnings.append(
            f"{member.label}: its own {names.VISIBLE_DEVICES} is removed; it sees only the cards it requests"
        )


def _node_name_to_affinity(spec: pods.Spec) -> Iterator[patches.Operation]:
    """The pod then goes through a scheduler, and still runs on that node or nowhere."""
    affinity = copy.deepcopy(spec.affinity) or {}
    try:
        nodes = affinity["nodeAffinity"] = msgspec.convert(affinity.get("nodeAffinity") or {}, dict[str, Any])
        required = nodes[objects.REQUIRED_AFFINITY] = msgspec.convert(
            nodes.get(objects.REQUIRED_AFFINITY) or {}, dict[str, _Terms]
        )
    except msgspec.ValidationError as error:
        problem = f"spec.affinity.nodeAffinity is not valid: {error}; check its indentation"
        raise refusals.Refusal(problem) from error
    required["nodeSelectorTerms"] = required.get("nodeSelectorTerms") or [{}]
    pin = {"key": "metadata.name", "operator": "In", "values": [spec.node_name]}
    for term in required["nodeSelectorTerms"]:  # any one term is enough, so each must have the pin
        if pin not in term.setdefault("matchFields", []):
            term["matchFields"].append(copy.deepcopy(pin))
    yield {"op": "remove", "path": "/spec/nodeName"}
    yield {"op": "add", "path": "/spec/affinity", "value": affinity}
