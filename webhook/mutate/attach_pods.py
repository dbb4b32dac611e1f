"""Checks an attach pod's target, makes that its owner, and pins the attach pod to the target's node."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec

from gpuslice.api import attachments, names, objects, records
from gpuslice.text import spelling
from webhook.model import patches, refusals
from webhook.parse import container_request

_DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"
_HOW_TO_ADD_AGENT = (
    "If NVIDIA's device plugin serves its cards, remove that from the node (GPU Operator: label it "
    f"nvidia.com/gpu.deploy.device-plugin=false). Label the node {names.NODE}=true to start the agent"
)


class _Variable(objects.Fields):
    name: str = ""
    value: str = ""


class _Security(objects.Fields):
    privileged: bool = False


class _Container(objects.Container):
    env: tuple[_Variable, ...] = ()
    security_context: _Security = msgspec.field(default_factory=_Security)


class _Spec(objects.Fields):
    containers: tuple[_Container, ...] = ()
    init_containers: tuple[_Container, ...] = ()
    node_name: str = ""
    host_users: bool = True


class Target(objects.Object):
    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: objects.PodStatus = msgspec.field(default_factory=objects.PodStatus)


class Setup(NamedTuple):
    """What the webhook needs to admit attach pods."""

    target: Callable[[str, str], Target]  # by namespace and name; it raises `Refusal`
    inventory: Callable[[str], records.Inventory | None]  # by node
    image: str  # for an attach pod that names none
    arguments: tuple[str, ...] = ()


def prepare(
    raw: Mapping[str, Any], namespace: str, setup: Setup | None
) -> tuple[records.Attachment, list[patches.Operation]]:
    """This patch is applied before the one that every GPU pod gets. Raises `Refusal`."""
    if setup is None:
        raise refusals.Refusal("attaching is off in this cluster; install the chart with attach.enabled=true")
    annotations = raw["metadata"]["annotations"]
    target = setup.target(namespace, annotations[names.ATTACH_TO])
    container = _container(target, annotations.get(names.ATTACH_CONTAINER, "").strip())
    _check_target(target, container)
    _check_node(target.spec.node_name, setup.inventory(target.spec.node_name))
    name, uid = target.metadata.name, target.metadata.uid
    pin = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [target.spec.node_name]}]}
    metadata = {
        "labels": (raw["metadata"].get("labels") or {}) | {names.HOLDER: uid},
        "ownerReferences": [
            {"apiVersion": "v1", "kind": "Pod", "name": name, "uid": uid, "controller": True}
        ],
    }
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [pin]}}
    spec = {
        "affinity": {"nodeAffinity": required},
        "tolerations": [{"operator": "Exists"}],  # no taint may keep it from its target's node
        "nodeName": None,
        "nodeSelector": None,
    }
    patch = [
        *patches.fields("/metadata", raw["metadata"], metadata),
        *patches.fields("/spec", raw["spec"], spec),
    ]
    for index, own in enumerate(raw["spec"].get("containers") or ()):
        if not own.get("image"):
            idle = {"image": setup.image, "args": list(setup.arguments) or None}
            patch += patches.fields(f"/spec/containers/{index}", own, idle)
    placement = target.record(records.Placement)
    shares = placement.containers.get(container.name, ()) if placement else ()
    return records.Attachment(name, uid, container.name, target.metadata.labels, shares), patch


def _container(target: Target, wanted: str) -> _Container:
    """Without a name, the one that `kubectl exec` would take."""
    sidecars = (init for init in target.spec.init_containers if init.restart_policy == "Always")
    running = {container.name: container for container in (*target.spec.containers, *sidecars)}
    usual = target.metadata.annotations.get(_DEFAULT_CONTAINER, "")
    name = wanted or (usual if usual in running else next(iter(running), ""))
    if name not in running:
        problem = f"pod {target.metadata.name} runs no container {spelling.quote(name)}"
        raise refusals.Refusal(f"{problem}; {spelling.advice(name, running)}")
    return running[name]


def _check_target(target: Target, container: _Container) -> None:
    metadata, pod = target.metadata, f"pod {target.metadata.name}"
    theirs = next(filter(container_request.NVIDIA_PLUGIN.fullmatch, container.resources.limits), "")
    prepared = container.has_slot or _Variable(names.VISIBLE_DEVICES, names.DRIVER_ONLY) in container.env
    state = "being deleted" if metadata.deletion_timestamp else target.status.phase
    for fault, problem in (
        (names.HOLDER in metadata.labels, f"{pod} is itself an attach pod; name its target instead"),
        (
            not attachments.is_attachable(metadata.annotations, metadata.labels),
            f"{pod} is not attachable, so it lacks the driver's libraries; "
            f'create it with the annotation {names.ATTACHABLE}: "true"',
        ),
        (
            theirs,
            f"container {container.name} gets {theirs} from NVIDIA's plugin; request it through gpuslice",
        ),
        (
            not prepared,
            f"{pod} lacks the driver's libraries: {names.ATTACHABLE} was added after its creation, "
            "or the webhook did not see the pod; create it again",
        ),
        (
            container.security_context.privileged,
            f"container {container.name} is privileged, so it already has every card",
        ),
        (not target.spec.host_users, f"{pod} has hostUsers: false, and no device can be added to such a pod"),
        (state != "Running", f"{pod} is {state}; a card can be attached only while it is Running"),
    ):
        if fault:
            raise refusals.Refusal(problem)


def _check_node(node: str, inventory: records.Inventory | None) -> None:
    if inventory is None:
        raise refusals.Refusal(f"the pod's node {node} has no gpuslice agent. {_HOW_TO_ADD_AGENT}")
    if inventory.left_out and not inventory.cards:
        raise refusals.Refusal(f"gpuslice manages no card of node {node}: {inventory.left_out[0].reason}")
    if not inventory.attaches:
        raise refusals.Refusal(f"the agent of node {node} runs without --attach; wait for it to be replaced")
