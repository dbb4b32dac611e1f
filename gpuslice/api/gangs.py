"""Which gang a pod belongs to, by gpuslice's annotations or by another scheduler's labels."""

import re
from typing import NamedTuple

from gpuslice.api import names, objects

MOST_MEMBERS = 1000  # each keeps a connection and a thread of the extender while it waits to be bound

_POD_GROUP = "scheduling.x-k8s.io/pod-group"
_VOLCANO = ("scheduling.k8s.io/group-name", "scheduling.volcano.sh/group-name")
_VOLCANO_SIZE = "scheduling.volcano.sh/group-min-member"
_KUEUE, _KUEUE_SIZE = "kueue.x-k8s.io/pod-group-name", "kueue.x-k8s.io/pod-group-total-count"
_LWS = "leaderworkerset.sigs.k8s.io/"
_LWS_GROUP = _LWS + "group-key"
_LABELS = frozenset((_POD_GROUP, _KUEUE, _LWS_GROUP))
_ANNOTATIONS = frozenset((names.GANG, names.GANG_SIZE, _KUEUE, *_VOLCANO))
_NUMBER = re.compile(r"\+?(\d{1,9})", re.ASCII)


class Reference(NamedTuple):
    """An object in the pod's namespace."""

    api_version: str
    resource: str
    name: str


class Gang(NamedTuple):
    key: str  # equal for the members of one gang, and for no other pods
    name: str  # for people
    size: int  # 0 where only the `source` has it
    source: Reference | None = None  # a PodGroup, or a LeaderWorkerSet that may start its leader first
    native: bool = False


def size_of(text: str) -> int | None:
    match = _NUMBER.fullmatch(text.strip())
    return int(match[1]) if match else None


def of(pod: objects.Metadata) -> Gang | None:
    """None for a pod that is placed alone, as is one of a gang of 1."""
    if pod.labels.keys().isdisjoint(_LABELS) and pod.annotations.keys().isdisjoint(_ANNOTATIONS):
        return None
    gang = _native(pod) or _foreign(pod)
    if not gang or gang.size == 1 or not (gang.size or gang.source):
        return None
    return gang._replace(key=f"{pod.namespace}/{gang.key}")


def _native(pod: objects.Metadata) -> Gang | None:
    if not (size := size_of(pod.annotations.get(names.GANG_SIZE, ""))):
        return None
    if name := pod.annotations.get(names.GANG, "").strip():
        return Gang(f"gang/{name}", name, size, native=True)
    owner = pod.controller
    return Gang(f"owner/{owner.uid}", owner.name, size, native=True) if owner else None


def _foreign(pod: objects.Metadata) -> Gang | None:
    labels, annotations = pod.labels, pod.annotations

    def size(key: str) -> int:
        return size_of(annotations.get(key, "")) or 0

    if name := labels.get(_POD_GROUP):
        return Gang(f"group/{name}", name, 0, Reference("scheduling.x-k8s.io/v1alpha1", "podgroups", name))
    if name := next(filter(None, map(annotations.get, _VOLCANO)), None):
        source = (
            None if size(_VOLCANO_SIZE) else Reference("scheduling.volcano.sh/v1beta1", "podgroups", name)
        )
        return Gang(f"volcano/{name}", name, size(_VOLCANO_SIZE), source)
    # Before Kueue's, since Kueue gives these pods a group too, and only the set says when its workers come.
    if (group := labels.get(_LWS_GROUP)) and size(_LWS + "size"):
        owner = labels.get(_LWS + "name", "")
        name = f"{owner}-{labels.get(_LWS + 'group-index', '')}"
        source = Reference("leaderworkerset.x-k8s.io/v1", "leaderworkersets", owner)
        return Gang(f"lws/{group}", name, size(_LWS + "size"), source)
    if name := labels.get(_KUEUE) or annotations.get(_KUEUE):
        return Gang(f"kueue/{name}", name, size(_KUEUE_SIZE))
    return None


def is_leader(pod: objects.Metadata) -> bool:
    """Of a group of a LeaderWorkerSet."""
    return _LWS_GROUP in pod.labels and _LWS + "leader-name" not in pod.annotations


def is_exclusive(pod: objects.Metadata) -> bool:
    """Such a LeaderWorkerSet makes no workers until their leader has a node."""
    return _LWS + "exclusive-topology" in pod.annotations
