"""Reads attach pods. An attach pod is scheduled for a share, which goes to a container of its target pod.

Stored labels and the commands' output call an attach pod a holder.
"""

from collections.abc import Iterable, Mapping

from gpuslice.api import names, objects, records

HOLDERS = {"labelSelector": names.HOLDER}  # the query that lists them


def of(pod: objects.Object) -> records.Attachment | None:
    """None for a pod that is not an attach pod."""
    intent = pod.record(records.Intent) if names.HOLDER in pod.metadata.labels else None
    return intent.attach if intent else None


def is_attachable(annotations: Mapping[str, str], labels: Mapping[str, str]) -> bool:
    return (annotations.get(names.ATTACHABLE) or labels.get(names.ATTACHABLE, "")).strip().lower() == "true"


def state_of(holder: objects.Object) -> records.Attached:
    return holder.record(records.Attached) or records.Attached()


def policy_labels(pod: objects.Object) -> Mapping[str, str]:
    """An attach pod has its target's policy. If it had the target's labels, Services would select it."""
    attachment = of(pod)
    return attachment.labels if attachment else pod.metadata.labels


def summed(shares: Iterable[records.Share]) -> tuple[records.Share, ...]:
    """Adds up the shares that are on the same card."""
    found: dict[str, records.Share] = {}
    for share in shares:
        before = found.get(share.uuid, records.Share(share.uuid, 0))
        found[share.uuid] = records.Share(
            share.uuid, before.memory_mib + share.memory_mib, before.core + share.core
        )
    return tuple(found.values())
