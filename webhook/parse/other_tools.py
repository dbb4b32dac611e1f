"""Tells whether a pod is written for another tool, and whether that tool is there to serve it."""

import re
from collections.abc import Collection, Iterator

from gpuslice.api import names
from webhook import dialects
from webhook.dialects import builtin
from webhook.model import pods
from webhook.parse import container_request, native_resources, typos

_KAI_SCHEDULERS = ("kai-scheduler", "runai-scheduler")
_OUR_ANNOTATIONS = (names.REQUEST, names.ATTACHABLE, names.ATTACH_TO)
_PLUGINS_DIRECTORY = "/device-plugins"


def is_ours(pod: pods.Pod) -> bool:
    """Whether it asks in gpuslice's own words, also misspelt."""
    marked = pod.annotations.keys() & _OUR_ANNOTATIONS or names.ATTACHABLE in pod.labels
    return bool(marked) or any(names.PREFIX in name or typos.meant_for_us(name) for name in _resources(pod))


def request_of(pod: pods.Pod, enabled: dialects.Enabled) -> list[str]:
    """Its resources and annotations that ask another tool for a GPU, whether or not that dialect is on."""
    known = {*dialects.RESOURCES, *enabled.by_resource}
    resources = (
        name for name in _resources(pod) if name in known or container_request.NVIDIA_PLUGIN.fullmatch(name)
    )
    return [*dict.fromkeys(resources), *(key for key in dialects.ANNOTATIONS if key in pod.annotations)]


def belongs_to_one(pod: pods.Pod, enabled: dialects.Enabled) -> bool:
    """Whether it asks another tool for a GPU, names such a tool's scheduler, or is a device plugin."""
    mounts = (mount.mount_path for member in pod.members() for mount in member.container.volume_mounts or ())
    return (
        bool(request_of(pod, enabled))
        or pod.spec.scheduler_name in dialects.SCHEDULERS
        or any(path.rstrip("/").endswith(_PLUGINS_DIRECTORY) for path in mounts)
    )


def is_left_to_kai(pod: pods.Pod, enabled: dialects.Enabled) -> bool:
    """KAI sets NVIDIA's variable itself. It must schedule the pod, or anyone could keep that variable."""
    if pod.spec.scheduler_name not in _KAI_SCHEDULERS or pod.spec.node_name:
        return False
    written = request_of(pod, enabled)
    read = enabled.by_annotation.keys() | enabled.by_resource.keys()
    return read.isdisjoint(written) and any(
        re.search("[1-9]", pod.annotations.get(key, "")) for key in written
    )


def signs(annotations: Collection[str], allocatable: Collection[str]) -> frozenset[str]:
    """Of a node, given the resources of which it has any: what shows that another tool serves it."""
    served = frozenset(name for name in allocatable if "/" in name and names.PREFIX not in name)
    return served | {names.HAMI_NODE} if served and names.HAMI_NODE in annotations else served


def serving(pod: pods.Pod, enabled: dialects.Enabled, on_nodes: Collection[str]) -> str | None:
    """The name of the pod's own tool, if the `signs` of some node show it."""
    written = request_of(pod, enabled)
    for name in sorted(written, key=lambda name: name == builtin.NVIDIA_GPU):
        if name in enabled.by_annotation:
            runs = pod.spec.scheduler_name in _KAI_SCHEDULERS and builtin.NVIDIA_GPU in on_nodes
            return enabled.by_annotation[name].name if runs else None
        if dialect := enabled.dialect_of(name):
            # HAMi's nodes have only the count, under the name that NVIDIA's plugin uses too.
            shown_by = {names.HAMI_NODE, name} if dialect.name == builtin.HAMI.name else dialect.fields
            return dialect.name if any(sign in on_nodes for sign in shown_by) else None
    return None


def _resources(pod: pods.Pod) -> Iterator[str]:
    for member in pod.members():
        container = member.container
        yield from (
            name
            for name in container.limits | container.requests
            if not native_resources.is_zero(container.amount(name))
        )
