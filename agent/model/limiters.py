"""Defines a limiter: what keeps containers within their shares, as the driver's limit and MPS do."""

import types
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from agent.model import allocations
from gpuslice.api import frameworks, objects, records

# The variables that size a framework's pool as a fraction of the whole card.
JAX_FRACTION, PYTORCH_OPTIONS = "XLA_PYTHON_CLIENT_MEM_FRACTION", "PYTORCH_CUDA_ALLOC_CONF"
POD_UID = "<pod>"  # stands for it in a path of the node that a limiter mounts


class GpuContainer(NamedTuple):
    """A container of a live pod that the kubelet has on record with a share."""

    pod: objects.Pod
    container: str
    container_id: str  # the runtime's bare ID; empty until the pod's status shows one
    running: bool
    grant: allocations.Grant


class Edits(NamedTuple):
    """What a container must be started with for a limiter to apply."""

    variables: Mapping[str, str] = types.MappingProxyType({})
    mounts: Mapping[str, str] = types.MappingProxyType({})  # the node's path, by the path in the container
    read_only: frozenset[str] = frozenset()  # of those paths in the container


class Limiter(Protocol):
    """`step` has a thread of its own. The other methods are called from others, and must not wait for it."""

    level: str

    def covers(self, uuid: str) -> bool:
        """Whether it is known to work on this card now."""

    def starting(self, uuid: str) -> bool:
        """Whether it may cover this card in a moment, so that a new container had better wait."""

    def equip(self, shares: Sequence[records.Share]) -> Edits | None:
        """At Allocate. None if it will not limit a container with these shares."""

    def before_start(self, grant: allocations.Grant) -> None:
        """Before each start of a container that it gave edits. A `Refusal` makes the kubelet try later."""

    def step(self, cards: Sequence[records.Card], tenants: Sequence[GpuContainer] | None) -> None:
        """About once a second. `tenants` is None while they are not known, and then no limit is removed."""

    def stop(self) -> None:
        """The agent is ending. Its containers are not."""


@runtime_checkable
class InAnotherPod(Protocol):
    """What a limiter adds if a pod of its own does the work."""

    def obstacle(self, shares: Sequence[records.Share]) -> str:
        """Why it will not limit these shares though a policy wants that, with the fix. Else empty."""

    def owns(self, pid: int) -> bool:
        """Whether this process is that pod's, and holds memory on a card on behalf of containers."""


@runtime_checkable
class SharesExclusive(Protocol):
    """What a limiter adds if it lets containers share a card that admits only one process."""

    def shares_exclusive(self, left_out: records.LeftOut) -> bool:
        """Whether the card is left out only for that reason. It counts while the limiter covers the card."""


def has_fraction(given: Collection[str]) -> bool:
    """Whether these variables of ours size a framework's pool by the whole card."""
    return JAX_FRACTION in given or PYTORCH_OPTIONS in given


def sizes_by_whole_card(grant: allocations.Grant, pod: objects.Pod | None) -> bool:
    """Whether a framework or a model server in the container was told a fraction of the whole card."""
    intent = pod.record(records.Intent) if pod else None
    serves = not {frameworks.VLLM, frameworks.SGLANG}.isdisjoint((intent and intent.frameworks) or ())
    return has_fraction(dict(grant.variables)) or (serves and records.PRELOAD not in grant.means)
