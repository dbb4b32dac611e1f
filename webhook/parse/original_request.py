"""Records what a pod requested before admission rewrote it, so that a copy keeps its meaning.

Anyone can write this record. It holds only what its writer could have requested directly, and is read
again by the same rules.
"""

from collections.abc import Mapping
from typing import Literal

import msgspec

from gpuslice.api import records
from webhook.model import pods
from webhook.parse import native_resources

_LONGEST_RECORD = 256 * 1024  # what Kubernetes allows for all annotations together


class ContainerRecord(records.Value, frozen=True):
    wrote: dict[str, str]  # the native resources that the container was given
    resources: dict[str, str] | None = None  # what they replaced; None for a part of the pod's request


class Record(records.Value, frozen=True, omit_defaults=False):
    v: Literal[1]
    containers: dict[str, ContainerRecord]
    annotations: dict[str, str]  # the pod's own request


NOTHING = Record(1, {}, {})


def decode(text: str | None) -> Record:
    if not text or len(text) > _LONGEST_RECORD:
        return NOTHING
    try:
        return msgspec.json.decode(text, type=Record)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return NOTHING


def encode(containers: dict[str, ContainerRecord], annotations: Mapping[str, str]) -> str | None:
    if not containers:
        return None
    return msgspec.json.encode(Record(1, containers, dict(annotations)), order="sorted").decode()


def has_resources(container: pods.Container, wrote: Mapping[str, str]) -> bool:
    """Whether the container's native resources are these, and no others."""
    limits, requests = container.limits, container.requests
    return any(name in limits for name in native_resources.RESOURCES if name in wrote) and all(
        native_resources.same(limits.get(name, 0), wanted)
        and native_resources.same(requests.get(name, wanted), wanted)
        for name in native_resources.RESOURCES
        for wanted in [wrote.get(name, "0")]
    )
