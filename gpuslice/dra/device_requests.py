"""Reads what a ResourceClaim asks for. The webhook and the extender both go by this.

Without the feature gate DRAConsumableCapacity the API server drops a request's `capacity`, which would turn
a share into a whole card. The webhook sees the claim before that, and copies the amounts to an annotation.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from gpuslice.api import names, pod_allocations, records
from gpuslice.dra import resource_claims, selectors
from gpuslice.text import spelling, units

ClaimError = selectors.ClaimError
Amounts = dict[str, dict[str, str]]  # by request and capacity

_CAPACITIES = ("memory", "core")
_MOST_CARDS = 32  # Kubernetes' limit for the devices of one claim
_OURS = f"{names.DRA_DRIVER}/"


class Request(NamedTuple):
    """The amounts are of each card."""

    cards: int = 1
    memory_mib: int = 0  # 0 is all of it
    core: int | None = None
    select: records.Selector = records.Selector()
    linked: bool = False

    @property
    def is_whole(self) -> bool:
        return not self.memory_mib and self.core is None

    def is_met_by(self, asks: Sequence[records.Ask], intent: records.Intent) -> bool:
        """A policy may have added the compute."""
        core = pod_allocations.WHOLE_CORE if self.is_whole else self.core
        return (
            len(asks) == self.cards
            and intent.linked >= self.linked
            and all(
                (ask.memory_mib, ask.memory_percent) == (self.memory_mib, 0 if self.memory_mib else 100)
                and core in (None, ask.core)
                and self.select == msgspec.structs.replace(ask.select, by_variable=False)
                for ask in asks
            )
        )


def amounts(claim: resource_claims.Claim) -> Amounts:
    """As written or, for a request that has lost them, as they were noted."""
    noted = _noted(claim) or {}
    return {
        request.name: {name: str(amount) for name, amount in request.exactly.capacity.requests.items()}
        if request.exactly.capacity
        else noted.get(request.name, {})
        for request in claim.spec.devices.requests
        if request.exactly
    }


def note(claim: resource_claims.Claim) -> str:
    """The value for the annotation `names.CAPACITY`."""
    return msgspec.json.encode(amounts(claim), order="sorted").decode()


def read(claim: resource_claims.Claim, *, stored: bool = True) -> dict[str, Request]:
    """By name, for a claim of ours. One that is not yet `stored` has lost nothing. Raises `ClaimError`."""
    devices, given = claim.spec.devices, amounts(claim)
    if any(config.opaque.driver == names.DRA_DRIVER for config in devices.config):
        raise ClaimError(
            "config: gpuslice takes no parameters; write the amounts under exactly.capacity.requests"
        )
    found = {}
    for request in devices.requests:
        try:
            exactly = _checked(request)
            lacks_amounts = not exactly.capacity and request.name not in (_noted(claim) or {})
            if lacks_amounts and not stored and _noted(claim):
                raise ClaimError(
                    f"the annotation {names.CAPACITY} has amounts only for other requests; "
                    "remove it, and write them under exactly.capacity.requests"
                )
            if lacks_amounts and stored:
                raise ClaimError(
                    "it has no amounts, and the API server may have dropped them, "
                    "as gpuslice's webhook has not seen it; create it again"
                )
            select = selectors.read(selector.cel.expression for selector in exactly.selectors)
            count = exactly.count or 1
            linked = _linked(request.name, devices) and count > 1
            found[request.name] = Request(count, *_capacity(given[request.name]), select, linked)
        except ClaimError as error:
            raise ClaimError(f"request {spelling.quote(request.name)}: {error}") from None
    return found


def _noted(claim: resource_claims.Claim) -> Amounts | None:
    try:
        return msgspec.json.decode(claim.metadata.annotations.get(names.CAPACITY, ""), type=Amounts)
    except msgspec.DecodeError:
        return None


def _checked(request: resource_claims.DeviceRequest) -> resource_claims.Exactly:
    if not request.is_ours:
        raise ClaimError(f"it is for another class than {names.DRA_DRIVER}; move it to a claim of its own")
    if not (exactly := request.exactly):
        raise ClaimError(
            "firstAvailable is not served; write `exactly`, with `in [...]` for a choice of models"
        )
    if exactly.allocation_mode not in ("", "ExactCount"):
        raise ClaimError(
            f"allocationMode: {spelling.quote(exactly.allocation_mode)} is not served; write a count"
        )
    if exactly.capacity and not exactly.capacity.requests:
        raise ClaimError("capacity has no requests; write the amounts under exactly.capacity.requests")
    if exactly.admin_access:
        raise ClaimError(
            "adminAccess is not served; for a monitoring pod, use `exempt` in gpuslice's Settings"
        )
    if exactly.count and not 1 <= exactly.count <= _MOST_CARDS:
        raise ClaimError(f"count: {exactly.count} is out of range; write 1 to {_MOST_CARDS}")
    return exactly


def _capacity(given: Mapping[str, str]) -> tuple[int, int | None]:
    values = {}
    for key, text in given.items():
        if (name := key.removeprefix(_OURS)) not in _CAPACITIES or name in values:
            fix = "keep one" if name in values else spelling.advice(name, _CAPACITIES)
            raise ClaimError(f"capacity.requests: {spelling.quote(key)} cannot be given; {fix}")
        try:
            values[name] = text, units.parse_quantity(text.strip())
        except units.QuantityError as error:
            raise ClaimError(f"capacity.requests.{name}: {error}") from error
    if "memory" in values and not units.MIB <= values["memory"][1] <= records.MAX_MIB * units.MIB:
        problem = "is not a size of GPU memory, as a plain number counts bytes; write one such as 4Gi"
        raise ClaimError(f"capacity.requests.memory: {spelling.quote(values['memory'][0])} {problem}")
    if "core" in values and values["core"][1] not in range(pod_allocations.WHOLE_CORE + 1):
        problem = "is not a whole percent of one card; write 0 to 100, and use `count` for more cards"
        raise ClaimError(f"capacity.requests.core: {spelling.quote(values['core'][0])} {problem}")
    memory_mib = math.ceil(values["memory"][1] / units.MIB) if "memory" in values else 0
    return memory_mib, int(values["core"][1]) if "core" in values else None


def _linked(request: str, devices: resource_claims.Devices) -> bool:
    """The cards of one request always differ, so that constraint holds by itself."""
    linked = False
    for constraint in devices.constraints:
        covered = constraint.requests or [its.name for its in devices.requests]
        if request not in covered:
            continue
        written = constraint.match_attribute, constraint.distinct_attribute
        if len(covered) > 1 or written not in ((f"{_OURS}nvlink", ""), ("", f"{_OURS}uuid")):
            raise ClaimError(
                f"constraints: {spelling.quote(''.join(written))} over {spelling.listing(covered, 3)} is not "
                f"served; write only matchAttribute: {_OURS}nvlink or distinctAttribute: {_OURS}uuid, "
                "for one request"
            )
        linked |= bool(constraint.match_attribute)
    return linked
