"""An attachment is a holder pod, whose share goes to a container of another pod, its target."""

import contextlib
from collections.abc import Iterable, Mapping

from gpuslice.api import names, objects, records

HOLDERS = {"labelSelector": names.HOLDER}  # the query that lists them


def of(pod: objects.Object) -> records.Attachment | None:
    """None for a pod that is no holder."""
    if names.HOLDER in pod.metadata.labels:
        with contextlib.suppress(records.RecordError):
            return records.decode(records.Intent, pod.metadata.annotations.get(names.INTENT, "")).attach
    return None


def is_attachable(annotations: Mapping[str, str], labels: Mapping[str, str]) -> bool:
    return (annotations.get(names.ATTACHABLE) or labels.get(names.ATTACHABLE, "")).strip().lower() == "true"


def state_of(holder: objects.Object) -> records.Attached:
    try:
        return records.decode(records.Attached, holder.metadata.annotations.get(names.ATTACHED, ""))
    except records.RecordError:
        return records.Attached()


def policy_labels(pod: objects.Object) -> Mapping[str, str]:
    """A holder comes under its target's policy. It cannot wear those labels, or Services would select it."""
    attachment = of(pod)
    return attachment.labels if attachment else pod.metadata.labels


def summed(shares: Iterable[records.Share]) -> tuple[records.Share, ...]:
    """One share for each card."""
    found: dict[str, records.Share] = {}
    for each in shares:
        before = found.get(each.uuid, records.Share(each.uuid, 0))
        found[each.uuid] = records.Share(
            each.uuid, before.memory_mib + each.memory_mib, before.core + each.core
        )
    return tuple(found.values())
