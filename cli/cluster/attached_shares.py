"""Shows an attach pod's share under the container that has it."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from cli.cluster import fields, model, status_text
from cli.printers import cells
from gpuslice.api import attachments, records


class Held(NamedTuple):
    """An attach pod that has a share."""

    holder: fields.Pod
    shown: model.Pod
    attachment: records.Attachment


def with_holders(
    pods: Iterable[fields.Pod], holders: Iterable[fields.Pod], *, labelled: bool
) -> list[fields.Pod]:
    """Both lists as one. If a selector has narrowed `pods`, an attach pod passes only with its target."""
    found = {pod.metadata.uid: pod for pod in (*pods, *holders)}
    if not labelled:
        return list(found.values())
    return [pod for pod in found.values() if not (to := attachments.of(pod)) or to.uid in found]


def credit(shown: list[model.Pod], held: Sequence[Held], cardless: Mapping[str, model.Pod]) -> None:
    """Adds to the pods in `shown`, and adds the targets that it lacks. `cardless` is by UID."""
    by_uid = {pod.uid: pod for pod in shown}
    parts = collections.defaultdict[tuple[str, str, str], collections.Counter[str]](collections.Counter)
    for holder, its, to in held:
        if to.uid not in by_uid:
            # A target that is not listed has ended, or the attach pod has to stand in for it.
            target = cardless.get(to.uid) or msgspec.structs.replace(its, name=to.pod, uid=to.uid)
            by_uid[to.uid] = msgspec.structs.replace(target, target="", asks="", shares=[])
            shown.append(by_uid[to.uid])
        target = by_uid[to.uid]
        target.policy = target.policy or its.policy
        target.asks = " + ".join(filter(None, (target.asks, its.asks)))
        for share in its.shares:
            tenant = _tenant(target, to.container, share)
            sizes = parts[to.uid, to.container, share.uuid]
            sizes[status_text.attachment(holder)] += share.granted_mib
            tenant.granted_mib += share.granted_mib
            tenant.granted_core += share.granted_core
            tenant.holders += (its.name,)
            tenant.attachment = ", ".join(
                state if mib == tenant.granted_mib else f"{cells.size(mib)} {state}"
                for state, mib in sizes.items()
            )
    shown.sort(key=lambda pod: (pod.namespace, pod.name))


def _tenant(target: model.Pod, container: str, share: model.Tenant) -> model.Tenant:
    """One for each container and card, as the agent measures them."""
    for tenant in target.shares:
        if (tenant.container, tenant.uuid) == (container, share.uuid):
            return tenant
    made = msgspec.structs.replace(share, pod=target.name, container=container, granted_mib=0, granted_core=0)
    target.shares.append(made)
    return made
