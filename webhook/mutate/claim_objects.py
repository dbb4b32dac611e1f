"""Checks a ResourceClaim or a template as it is applied, and notes the amounts that it may lose."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from gpuslice.api import names
from gpuslice.dra import device_requests, resource_claims
from gpuslice.text import spelling
from webhook.model import patches, refusals

CLAIM, TEMPLATE = KINDS = ("ResourceClaim", "ResourceClaimTemplate")


def claim_in(kind: str, body: Mapping[str, Any]) -> resource_claims.Claim:
    """Raises `msgspec.ValidationError`."""
    return msgspec.convert(_part(kind, body), resource_claims.Claim)


def check(kind: str, body: Mapping[str, Any]) -> dict[str, device_requests.Request]:
    """Its requests, or none if it is another driver's. Raises `Refusal`."""
    claim = claim_in(kind, body)
    try:
        return device_requests.read(claim, stored=False) if claim.is_ours else {}
    except device_requests.ClaimError as error:
        raise refusals.Refusal(f"{_label(kind, body)}: {error}") from None


def admit(kind: str, body: Mapping[str, Any], old: Mapping[str, Any] | None) -> list[patches.Operation]:
    """Raises `Refusal`."""
    claim, metadata = claim_in(kind, body), _part(kind, body).get("metadata")
    if not claim.is_ours:
        return []
    if old is None:
        check(kind, body)
        note: str | None = device_requests.note(claim)
    else:
        note = _kept_note(kind, body, claim_in(kind, old))
    root, patch = "/metadata" if kind == CLAIM else "/spec/metadata", list[patches.Operation]()
    if metadata is None:
        return [patches.add(root, {"annotations": {names.CAPACITY: note}})] if note else []
    patch += patches.fields(f"{root}/annotations", metadata.get("annotations"), {names.CAPACITY: note})
    # Now, which spares the extender a write at each bind. Kubernetes removes it when the claim is deleted.
    if kind == CLAIM and old is None and resource_claims.FINALIZER not in claim.metadata.finalizers:
        patch.append(
            patches.add(f"{root}/finalizers", [*claim.metadata.finalizers, resource_claims.FINALIZER])
        )
    return patch


def warn_of_note(kind: str, body: Mapping[str, Any]) -> Iterator[str]:
    """For a new object that was copied from a stored one. Kubernetes' own copies of a template are meant."""
    claim = claim_in(kind, body)
    for request in () if claim.metadata.controller else claim.spec.devices.requests:
        if request.exactly and not request.exactly.capacity and device_requests.amounts(claim)[request.name]:
            yield f"request {spelling.quote(request.name)} has amounts from the annotation {names.CAPACITY}"


def _kept_note(kind: str, body: Mapping[str, Any], old: resource_claims.Claim) -> str | None:
    """Where the API server drops the amounts, it would take an edit of them without a word."""
    note = old.metadata.annotations.get(names.CAPACITY)
    claim = claim_in(kind, body)
    claim.metadata.annotations = old.metadata.annotations
    try:
        changed = note and device_requests.read(claim) != device_requests.read(old)
    except device_requests.ClaimError:
        changed = device_requests.amounts(claim) != device_requests.amounts(old)
    if changed:
        raise refusals.Refusal(f"{_label(kind, body)} cannot be changed; delete it, and create it again")
    return note


def _part(kind: str, body: Mapping[str, Any]) -> Mapping[str, Any]:
    return body if kind == CLAIM else msgspec.convert(body.get("spec") or {}, dict[str, Any])


def _label(kind: str, body: Mapping[str, Any]) -> str:
    metadata = body.get("metadata") or {}
    return f"{kind} {spelling.quote(metadata.get('name') or metadata.get('generateName', ''))}"
