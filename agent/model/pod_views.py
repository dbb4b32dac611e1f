"""The node's pods as the kubelet lists them, and as the API server has them."""

import types
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuslice.api import objects


class Listed(NamedTuple):
    """A pod as the kubelet lists it, which is without its plain init containers."""

    key: str
    containers: frozenset[str]
    device_ids: frozenset[str] = frozenset()


class View(NamedTuple):
    """The node's pods according to the API server."""

    pods: Sequence[objects.Pod]
    deleted: Sequence[objects.Pod] = ()
    past_admission: frozenset[str] = frozenset()  # UIDs that the kubelet has accepted or rejected before
    changed_at: Mapping[str, int] = types.MappingProxyType({})  # by UID: when it came or, if deleted, went
