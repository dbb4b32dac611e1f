"""Evicts the pods of cordoned cards, and waits until they have gone."""

from collections.abc import Collection, Iterator, Sequence

import click

from cli.cluster import own_pods
from gpuslice.api import attachments, objects, records
from gpuslice.k8s import evictions, informer, kube
from gpuslice.text import spelling

SOURCE = "gpuslice-drain"

_NAMED = 5
_RETRY_SECONDS = 5.0
_MOST_LATE = 2  # pods that may have been on their way when the cordon came
# The extender must hear of the cordon before replacements come, and a pod may have been on its way.
_SETTLE_SECONDS = 1.0


def pods_on(api: kube.Client, node: str, cards: Sequence[records.Card]) -> list[objects.Pod]:
    """Also those that have a card from another tool."""
    uuids, others = {card.uuid for card in cards}, {other.pod for card in cards for other in card.others}

    def is_there(pod: objects.Pod) -> bool:
        placement = pod.record(records.Placement) or records.Placement({})
        shares = (share for its in placement.containers.values() for share in its)
        return pod.key in others or any(share.uuid in uuids for share in shares)

    pods = informer.list_all(api, "/api/v1/pods", objects.Pod, {"fieldSelector": f"spec.nodeName={node}"})
    return [pod for pod in pods if not pod.released and is_there(pod)]


def check_replaced(pods: Sequence[objects.Pod]) -> None:
    bare = [
        pod.key for pod in pods if not (pod.metadata.controller or attachments.of(pod) or _is_ending(pod))
    ]
    if bare:
        raise click.ClickException(
            f"no controller would replace {spelling.listing(bare, _NAMED)}; add --force to evict all the same"
        )


def dry_run(api: kube.Client, pods: Sequence[objects.Pod]) -> Iterator[str]:
    evictor = evictions.Evictor(api, SOURCE)
    for pod in pods:
        try:
            evictor.check([pod.metadata])
            yield f"{_evicted(pod)} (dry run)"
        except kube.ApiError as error:
            yield f"{_blocked(pod, error)} (dry run)"


def drain(
    api: kube.Client, node: str, cards: Sequence[records.Card], *, force: bool, seconds: float
) -> Iterator[str]:
    """Yields lines to print."""
    evictor, which = evictions.Evictor(api, SOURCE), spelling.listing([card.uuid for card in cards], _NAMED)
    message = f"evicted, as an administrator drains card {which} of {node}"
    refused_at: dict[str, float] = {}
    pods: Sequence[objects.Pod] = pods_on(api, node, cards)
    first, late = {pod.metadata.uid for pod in pods}, set[str]()
    for elapsed in own_pods.poll(seconds + _SETTLE_SECONDS):
        if elapsed < _SETTLE_SECONDS:
            continue
        if not (pods := pods_on(api, node, cards)):
            return
        late |= {pod.metadata.uid for pod in pods} - first
        if len(late) > _MOST_LATE:
            raise click.ClickException(
                f"new pods keep getting card {which}, so the cordon does not hold; another tool may hand it "
                "out, or gpuslice is in another namespace; run `gpuslice doctor`"
            )
        if not force:
            check_replaced(pods)
        for pod in pods:
            uid = pod.metadata.uid
            if _is_ending(pod) or elapsed < refused_at.get(uid, -_RETRY_SECONDS) + _RETRY_SECONDS:
                continue
            try:
                evictor.evict(evictions.Eviction(pod.metadata, "CardDrained", message))
                yield _evicted(pod)
            except kube.ApiError as error:
                line = _blocked(pod, error)
                yield from [f"{line}; trying again every {_RETRY_SECONDS:g} s"] * (uid not in refused_at)
                refused_at[uid] = elapsed
    raise click.ClickException(_left(pods, refused_at, seconds))


def _is_ending(pod: objects.Pod) -> bool:
    return pod.finished or bool(pod.metadata.deletion_timestamp)


def _evicted(pod: objects.Pod) -> str:
    target = attachments.of(pod)
    return (
        f"pod {pod.metadata.namespace}/{target.pod} has its share detached"
        if target
        else f"pod {pod.key} evicted"
    )


def _blocked(pod: objects.Pod, error: kube.ApiError) -> str:
    """Raises the error again unless a disruption budget is its cause."""
    if error.status != evictions.BY_BUDGET:
        raise error
    return f"pod {pod.key} cannot be evicted now: {str(error).rstrip('.')}"


def _left(pods: Sequence[objects.Pod], refused: Collection[str], seconds: float) -> str:
    def state(pod: objects.Pod) -> str:
        if pod.in_use and _is_ending(pod):
            return "its target has the card open: see `gpuslice detach --force`"
        return (
            "a disruption budget" if pod.metadata.uid in refused and not _is_ending(pod) else "still ending"
        )

    left = spelling.listing([f"{pod.key} ({state(pod)})" for pod in pods], _NAMED)
    return f"after {seconds:g} s the card is still used by {left}; run this again, or raise --timeout"
