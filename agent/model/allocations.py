"""What a container was given, and the check that it went to the container that it was meant for.

Each answer to Allocate carries its grant as a container annotation. The kubelet saves the answer
next to the pod UID and container that really got it, so the agent needs no record of its own.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import msgspec

from agent.model import container_edits
from gpuslice.api import names, objects, pod_allocations, records

ANNOTATION = names.PREFIX + "grant"


class Refusal(Exception):
    """A container must not have a card. The text reaches the pod's status."""


class Grant(records.Value, frozen=True, omit_defaults=False):
    """One container's allocation. A later agent must read it, so fields may be added but never renamed."""

    v: Literal[1] = 1
    uid: str = ""
    container: str = ""
    shares: tuple[records.Share, ...] = ()
    compatible: tuple[tuple[str, str], ...] = ()  # the variables of other tools, with their values
    variables: tuple[tuple[str, str], ...] = ()  # for frameworks and for the limiters
    mounts: tuple[tuple[str, str], ...] = ()  # the path in the container, and the node's
    means: tuple[str, ...] = ()  # the levels of the limiters that keep it within its share
    for_another: bool = False  # it is an attach pod's, whose own container gets no card
    handover: str = ""  # the mode in which `edits` were made
    edits: container_edits.ContainerEdits = container_edits.ContainerEdits()
    read_only: tuple[str, ...] = ()  # of the `mounts`, by the path in the container


NOTHING = Grant()


class Entry(NamedTuple):
    """A container that the kubelet has on record as served."""

    uid: str
    container: str
    device_ids: frozenset[str]
    grant: Grant = NOTHING

    @property
    def rightful(self) -> bool:
        """Whether the grant was made for this very container."""
        return (self.grant.uid, self.grant.container) == (self.uid, self.container)


def placement(pod: objects.Pod) -> records.Placement | None:
    """None for a pod whose placement is missing or unreadable."""
    try:
        return pod_allocations.placement_of(pod)
    except records.RecordError:
        return None


def resized(grant: Grant, pod: objects.Pod | None) -> Grant:
    """The kubelet keeps the first answer for good, so a later size is only in the placement."""
    found = placement(pod) if pod and grant.shares else None
    shares = found.containers.get(grant.container, ()) if found and found.resized else ()
    same_cards = shares and [share.uuid for share in shares] == [share.uuid for share in grant.shares]
    return msgspec.structs.replace(grant, shares=shares) if same_cards else grant


def placed_cards(pod: objects.Pod) -> set[str]:
    found = placement(pod)
    return {share.uuid for shares in found.containers.values() for share in shares} if found else set()


def variables(grant: Grant) -> dict[str, str]:
    if not grant.shares or grant.for_another:
        return {names.VISIBLE_DEVICES: names.NO_DEVICES}
    uuids = ",".join(share.uuid for share in grant.shares)
    return {
        **dict(grant.compatible),
        **dict(grant.variables),
        names.VISIBLE_DEVICES: uuids,
        names.CARDS_VARIABLE: uuids,  # a CDI spec overwrites NVIDIA's variable
        names.MEMORY_VARIABLE: ",".join(str(share.memory_mib) for share in grant.shares),
        names.CORE_VARIABLE: ",".join(str(share.core) for share in grant.shares),
    }


def all_edits(grant: Grant) -> container_edits.ContainerEdits:
    """The share's variables and mounts, with what the node needs to give the container its cards."""
    mounts = tuple(container_edits.Mount(*paths, paths[0] in grant.read_only) for paths in grant.mounts)
    return container_edits.ContainerEdits(tuple(variables(grant).items()), mounts) + grant.edits


def encode(grant: Grant) -> str:
    return msgspec.json.encode(grant).decode()


def decode(text: str) -> Grant:
    """An unreadable grant is no grant: its container does not start."""
    try:
        return msgspec.json.decode(text, type=Grant)
    except msgspec.DecodeError:
        return NOTHING


def _with_devices(device_ids: Sequence[str], entries: Iterable[Entry]) -> list[Entry]:
    """There may be several, of one pod: the kubelet passes an init container's ID on to the next."""
    return [entry for entry in entries if entry.device_ids.intersection(device_ids)]


def verify(device_ids: Sequence[str], entries: Iterable[Entry]) -> list[Entry]:
    """Returns the containers with these IDs, and refuses unless each has the grant that was meant for it."""
    found = _with_devices(device_ids, entries)
    if not found:
        raise Refusal(
            f"the kubelet has no record of a container with {', '.join(device_ids)}; "
            "delete the pod and create it again"
        )
    for entry in found:
        if not entry.grant.shares:
            raise Refusal(
                f"container {entry.container!r} got no card, because at admission its pod was deleted, "
                "finished or unknown to the API server; create the pod again, and not as a static pod"
            )
        if not entry.rightful:
            raise Refusal(
                f"container {entry.container!r} of pod {entry.uid} holds the share of container "
                f"{entry.grant.container!r} of pod {entry.grant.uid}; delete the pod and create it again"
            )
    return found


def widest(device_ids: Sequence[str], entries: Iterable[Entry]) -> Grant:
    """A grant that is enough for whichever of the containers with these IDs is about to start."""
    grants = [entry.grant for entry in _with_devices(device_ids, entries)]
    if len(grants) == 1:
        return grants[0]
    by_size = sorted(
        (share for grant in grants for share in grant.shares), key=lambda share: share.memory_mib
    )
    return Grant(
        uid=grants[0].uid,
        shares=tuple({share.uuid: share for share in by_size}.values()),
        mounts=tuple(mount for grant in grants for mount in grant.mounts),
        means=tuple({level: None for grant in grants for level in grant.means}),
    )
