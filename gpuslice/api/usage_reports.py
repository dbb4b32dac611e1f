"""What is used of a node's cards, as its agent reports it."""

import datetime
import urllib.parse

import msgspec

from gpuslice.api import names, objects, records

STALE_SECONDS = 150  # an agent reports at least once a minute


class Use(records.Value, frozen=True, omit_defaults=False):
    """One container on one card. Without a `pod`, the processes there that belong to no pod."""

    uuid: str
    pod: str = ""  # namespace/name
    uid: str = ""
    container: str = ""
    granted_mib: int = msgspec.field(default=0, name="grantedMiB")  # 0 on a card that it was not given
    granted_core: int = 0
    used_mib: int = msgspec.field(default=0, name="usedMiB")
    used_core: int = 0
    pids: tuple[int, ...] = ()
    core_known: bool = True  # if not, the driver does not say, and `used_core` means nothing
    idle_since: int = 0  # seconds since 1970; 0 unless its compute has been measured as low ever since


class ResizeCheck(records.Value, frozen=True):
    """Whether the node could follow a request to resize, by a measurement that is newer than the request."""

    uid: str
    answers: str  # the request's ID
    problem: str = ""


class Usage(records.Value, frozen=True, omit_defaults=False):
    cards: tuple[str, ...] = ()  # those that were measured; nothing is known of the others
    containers: tuple[Use, ...] = ()
    strays: tuple[Use, ...] = ()  # processes on cards that they were not given
    resizes: tuple[ResizeCheck, ...] = ()


class _Report(Usage, frozen=True):
    v: int = 0


class _LeaseSpec(objects.Fields):
    renew_time: datetime.datetime | None = None


class Lease(objects.Object):
    """An agent's report. It has the node's name, and the label `names.USAGE`."""

    spec: _LeaseSpec = msgspec.field(default_factory=_LeaseSpec)

    def usage(self, now: datetime.datetime, stale_seconds: float = STALE_SECONDS) -> Usage | None:
        """None if it is stale, or not readable by this release."""
        renewed = self.spec.renew_time
        if renewed is None or (now - renewed).total_seconds() > stale_seconds:
            return None
        try:
            report = msgspec.json.decode(self.metadata.annotations.get(names.USAGE, ""), type=_Report)
        except (msgspec.DecodeError, RecursionError):
            return None
        return report if report.v == records.VERSION else None


def leases(namespace: str) -> str:
    return f"/apis/coordination.k8s.io/v1/namespaces/{urllib.parse.quote(namespace, safe='')}/leases"


def encode(usage: Usage) -> str:
    def bare(uses: tuple[Use, ...]) -> tuple[Use, ...]:
        return tuple(msgspec.structs.replace(use, pids=()) for use in uses)

    report = _Report(usage.cards, bare(usage.containers), bare(usage.strays), usage.resizes, records.VERSION)
    return msgspec.json.encode(report).decode()
