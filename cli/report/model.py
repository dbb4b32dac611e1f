"""What a report says. None stands for what is not known."""

import datetime
import math

import msgspec

_HEADROOM = 1.1  # a peak between two scrapes is not seen
_MEMORY_STEP_MIB, _CORE_STEP = 256, 5
_WHOLE_CARD = 100  # in percent


class _Row(msgspec.Struct, frozen=True, rename="camel"):
    pass


class CardHours(_Row, frozen=True):
    """Of one namespace, queue or label value on one model."""

    group: str | None  # empty for the pods without a queue, or without the label
    model: str
    granted_card_hours: float
    used_card_hours: float | None
    unmeasured_card_hours: float  # those of the granted whose use is not known


class Workload(_Row, frozen=True):
    """One container of a workload. A peak without a suggestion is of only a part of the time."""

    namespace: str
    workload: str
    container: str
    memory_request_mib: int = msgspec.field(name="memoryRequestMiB")
    memory_peak_mib: int | None = msgspec.field(name="memoryPeakMiB")
    memory_suggested_mib: int | None = msgspec.field(name="memorySuggestedMiB")
    compute_request_percent: int
    compute_peak_percent: int | None
    compute_suggested_percent: int | None


class Report(_Row, frozen=True):
    start: datetime.datetime
    end: datetime.datetime
    by: str
    card_hours: list[CardHours]
    workloads: list[Workload]
    warnings: list[str]


def suggested_memory(request_mib: int, peak_mib: int) -> int:
    return _suggested(request_mib, peak_mib, _MEMORY_STEP_MIB)


def suggested_core(request: int, peak: int) -> int:
    """A container that asks for no compute needs to ask for none, and headroom never takes another card."""
    whole_cards = math.ceil(max(request, peak) / _WHOLE_CARD) * _WHOLE_CARD
    return min(_suggested(request, peak, _CORE_STEP), whole_cards) if request else 0


def _suggested(request: int, peak: int, step: int) -> int:
    """A request that was enough is never raised."""
    size = max(math.ceil(round(peak * _HEADROOM / step, 6)), 1) * step
    return min(size, request) if peak <= request else size
