"""Whether a pod may be evicted for defragmenting or as idle. No other eviction asks this."""

from gpuslice.api import names, objects

DO_NOT_EVICT = {names.SAFE_TO_EVICT: "false", names.DO_NOT_DISRUPT: "true"}
_ALWAYS_REPLACE = ("ReplicaSet", "StatefulSet", "ReplicationController")


def protection(pod: objects.Metadata) -> str:
    """The annotation that protects the pod, as it would be written, or an empty text."""
    annotations = pod.annotations
    if annotations.keys().isdisjoint(DO_NOT_EVICT):
        return ""
    added = annotations.get(names.BLOCKS_SCALE_DOWN, "").split(",")
    for key, allowing in ((names.SAFE_TO_EVICT, "true"), (names.DO_NOT_DISRUPT, "false")):
        if key not in added and (value := annotations.get(key, allowing)).strip().lower() != allowing:
            return f"{key}: {value!r}"
    return ""


def will_be_replaced(pod: objects.Metadata) -> bool:
    """A Job counts an evicted pod as failed, and an operator may do anything, so their pods must say so."""
    if not (owner := pod.controller) or owner.kind in ("DaemonSet", "Node"):
        return False
    return owner.kind in _ALWAYS_REPLACE or pod.annotations.get(names.SAFE_TO_EVICT) == "true"
