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
    TOTALS_BEHIND = "the node's advertised totals are yet to follow its cards and policies"
    BAD_INVENTORY = "the inventory record is unreadable"
    BAD_PLACEMENT = "a pod there has an unreadable placement, so what is free is unknown"
    LEFT_OUT = "its cards are left to another device plugin, or cannot be shared"
    NO_MATCH = "no card of the required model, size or UUID"
    NO_LEVEL = "no suitable card has the level of enforcement that the policy requires"
    TOO_LARGE = "no card is large enough"
    OVER_LIMIT = "on the suitable cards its percent would pass the policy's memory limit or quota"
    TOO_FEW_CARDS = "too few suitable cards"
    WITHDRAWN = "a CardPolicy has withdrawn the suitable cards"
    UNHEALTHY = "the suitable cards are unhealthy"
    OTHER_NAMESPACE = "the suitable cards are kept to other namespaces"
    NO_MEMORY = "not enough free memory on any one card"
    NO_CORE = "not enough free compute on any one card"
    CROWDED = "the cards with room have reached their limit of containers"
    NO_COMBINATION = "each share fits alone, but not all together"
    TOO_COMPLEX = "too many ways to combine the shares to try them all"

    @property
    def code(self) -> str:
        """For metrics and JSON."""
        return self.name.lower()


def nearest(texts: Iterable[str]) -> Reason | None:
    """Of the reasons that have these texts, the one that comes last."""
    given = set(texts)
    return next((each for each in reversed(Reason) if each.value in given), None)


def tidy(message: str) -> str:
    """The scheduler's message, without what it adds about preemption and claims whatever the cause."""
    return " ".join(_NOISE.sub("", message).split()).rstrip(",") or message
