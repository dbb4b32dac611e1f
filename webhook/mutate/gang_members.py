"""Checks the annotations that make a pod a member of a gang."""

from collections.abc import Iterator

from gpuslice.api import gangs, names, node_selection, objects
from webhook.model import pods, refusals


def is_member(pod: pods.Pod) -> bool:
    metadata = objects.Metadata(labels=pod.labels, annotations=pod.annotations)
    return names.GANG_SIZE in pod.annotations or gangs.of(metadata) is not None


def check(pod: pods.Pod, kind: str, *, has_gpu: bool) -> Iterator[str]:
    """Yields warnings. A pod without a GPU is never refused, so its mistakes are warnings too."""
    try:
        _check_annotations(pod, kind)
    except refusals.Refusal as refusal:
        if has_gpu:
            raise
        yield str(refusal)
    if not (has_gpu and is_member(pod)):
        return
    if kind == "StatefulSet":
        yield "a gang's members must all exist at once, so check that podManagementPolicy is Parallel"
    terms = ((pod.spec.affinity or {}).get("podAffinity") or {}).get(objects.REQUIRED_AFFINITY) or ()
    if not all(node_selection.selects_labels(term.get("labelSelector"), pod.labels) for term in terms):
        yield (
            "this member of a gang requires affinity to other pods; if those are GPU pods of the same gang, "
            "the gang will never start, so make the affinity preferred"
        )


def _check_annotations(pod: pods.Pod, kind: str) -> None:
    name, text = (pod.annotations.get(key, "").strip() for key in (names.GANG, names.GANG_SIZE))
    if not (name or text):
        return
    if not text:
        fix = f'add the number of its members, such as {names.GANG_SIZE}: "4"'
        raise refusals.of_annotation(names.GANG, name, f"has no size; {fix}")
    if not 1 <= (gangs.size_of(text) or 0) <= gangs.MOST_MEMBERS:
        fix = f"write a whole number from 1 to {gangs.MOST_MEMBERS}"
        raise refusals.of_annotation(names.GANG_SIZE, text, f"is not a number of members; {fix}")
    if "DaemonSet" in (kind, *pod.owner_kinds):
        raise refusals.of_annotation(names.GANG_SIZE, text, "cannot apply to a DaemonSet's pods; remove it")
    if not name and kind == "Pod" and not pod.owner_kinds:
        fix = f"give the same {names.GANG}: NAME to all members"
        raise refusals.of_annotation(names.GANG_SIZE, text, f"names no gang, as the pod has no owner; {fix}")
