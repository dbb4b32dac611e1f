"""What a container was given, and the check that it went to the container that it was meant for.

Each answer to Allocate carries its grant as a container annotation. The kubelet saves the answer
next to the pod UID and container that really got it, so the agent needs no record of its own.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import msgspec

from agent.model import container_edits
from gpuslice.api import names, records

ANNOTATION = names.PREFIX + "grant"


class Refusal(Exception):
    """A container must not have a card. The text reaches the pod's status."""


class Grant(records.Value, frozen=True, omit_defaults=False):
    """Outlives the agent that wrote it, so it changes by the rules of the records."""

    v: Literal[1] = 1
    uid: str = ""
    container: str = ""
    shares: tuple[records.Share, ...] = ()
    compatible: tuple[tuple[str, str], ...] = ()  # the variables of other tools, with their values
    variables: tuple[tuple[str, str], ...] = ()  # for frameworks and for the `means`
    mounts: tuple[tuple[str, str], ...] = ()  # the path in the container, and the node's
    means: tuple[str, ...] = ()  # the levels, beyond being watched, at which it is held to its share
    for_another: bool = False  # it is a holder's, whose own container gets no card
    handover: str = ""  # the mode in which `edits` were made
    edits: container_edits.ContainerEdits = container_edits.ContainerEdits()


NOTHING = Grant()


class Entry(NamedTuple):
    """A container that the kubelet has on record as served."""

    uid: str
    container: str
    device_ids: frozenset[str]
    grant: Grant = NOTHING

    @property
    def rightful(self) -> bool:
        return (self.grant.uid, self.grant.container) == (self.uid, self.container)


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
    mounts = tuple(container_edits.Mount(*each) for each in grant.mounts)
    return container_edits.ContainerEdits(tuple(variables(grant).items()), mounts) + grant.edits


def encode(grant: Grant) -> str:
    return msgspec.json.encode(grant).decode()


def decode(text: str) -> Grant:
    """An unreadable grant is no grant: its container does not start."""
    try:
        return msgspec.json.decode(text, type=Grant)
    except msgspec.DecodeError:
        return NOTHING


def verify(device_ids: Sequence[str], entries: Iterable[Entry]) -> None:
    """Refuses unless all containers with these IDs hold their own grants.

    There may be several, of one pod: the kubelet hands an init container's ID on.
    """
    holders = [entry for entry in entries if entry.device_ids.intersection(device_ids)]
    if not holders:
        raise Refusal(
            f"the kubelet records no holder of {', '.join(device_ids)}; delete the pod and create it again"
        )
    for entry in holders:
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


def widest(device_ids: Sequence[str], entries: Iterable[Entry]) -> Grant:
    """A grant that is enough for whichever of the containers with these IDs is about to start."""
    held = [entry.grant for entry in entries if entry.device_ids.intersection(device_ids)]
    if len(held) == 1:
        return held[0]
    by_size = sorted((share for each in held for share in each.shares), key=lambda share: share.memory_mib)
    return Grant(
        uid=held[0].uid,
        shares=tuple({share.uuid: share for share in by_size}.values()),
        mounts=tuple(mount for each in held for mount in each.mounts),
        means=tuple({level: None for each in held for level in each.means}),
    )
