"""Why a node cannot take a pod. The texts are fixed, so that the scheduler's event counts nodes by them."""

import enum
import re
from collections.abc import Iterable

_NOISE = re.compile(r"\s*(?:\bno new claims to deallocate,?|\bpreemption: .*)", re.DOTALL)


class Reason(enum.Enum):
    """In the order of checking: the further down, the nearer the node came to taking the pod."""

    NO_AGENT = "no gpuslice agent has published cards"
    AGENT_AWAY = "the gpuslice agent is not registered with the kubelet"
    DRAINING = "the gpuslice agent is stopped or restarting"
    TOTALS_BEHIND = "the node's capacity has not yet been updated after a change of its cards or policies"
    BAD_INVENTORY = "the node's inventory record is unreadable"
    BAD_PLACEMENT = "a pod on the node has an unreadable placement, so gpuslice cannot tell what is free"
    LEFT_OUT = "the node's cards are left to another device plugin, or cannot be shared"
    NO_MATCH = "there is no card of the required model, size or UUID"
    NO_LEVEL = "no suitable card has the level of enforcement that the policy requires"
    NEEDS_SLOT = "the node cannot give an init container its card in the way chosen when the pod was created"
    TOO_LARGE = "no card is large enough"
    OVER_LIMIT = "the requested percent of a suitable card would exceed the policy's memory limit or quota"
    QUEUE_LIMIT = "on a card of this size, the pod would take its queue over the limit"
    CORE_QUOTA = "on these cards the pod's compute would exceed the quota, and on a MIG instance it would not"
    TOO_FEW_CARDS = "there are too few suitable cards"
    NO_LINK = "too few suitable cards are joined by NVLink"
    WITHDRAWN = "a CardPolicy has withdrawn the suitable cards"
    UNHEALTHY = "the suitable cards are unhealthy"
    OTHER_NAMESPACE = "the suitable cards are in use by other namespaces, and a policy forbids sharing them"
    REPLICA = "the suitable cards have a replica of the pod, and its replicas must be apart"
    NO_MEMORY = "there is not enough free memory on any one card"
    NO_CORE = "there is not enough free compute on any one card"
    CROWDED = "the cards with room have reached their limit of containers"
    LINKED_IN_USE = "the cards with room are not joined by NVLink"
    KEPT = "the room is kept for another pod or gang that waits"
    NO_COMBINATION = "each of the pod's shares fits alone, but they do not all fit together"
    TOO_COMPLEX = "there are too many ways to combine the pod's shares to try them all"

    @property
    def code(self) -> str:
        """For metrics and JSON."""
        return self.name.lower()


def nearest(texts: Iterable[str]) -> Reason | None:
    """Of the reasons that have these texts, the one that comes last."""
    given = set(texts)
    return next((reason for reason in reversed(Reason) if reason.value in given), None)


def tidy(message: str) -> str:
    """The scheduler's message, without what it adds about preemption and claims whatever the cause."""
    return " ".join(_NOISE.sub("", message).split()).rstrip(",") or message
