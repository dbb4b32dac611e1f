"""Writes a pod's ResourceClaims as gpuslice's own resources, so that admission goes on as for any pod."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jsonpatch
import msgspec

from gpuslice.api import names, objects
from gpuslice.dra import device_requests, resource_claims
from gpuslice.text import spelling, units
from webhook.model import patches, pods, refusals
from webhook.mutate import admission
from webhook.parse import claim_selectors, native_resources

# The claim that an entry names, or that its template would make. None if there is no such object.
LookUp = Callable[[objects.PodClaim], resource_claims.Claim | None]


class Prepared(NamedTuple):
    pod: pods.Pod
    patch: list[patches.Operation]
    warnings: list[str]
    allocates: bool = False  # the extender is to allocate the pod's claims

    def completed(self, decision: admission.Decision) -> admission.Decision:
        """Takes the decision on `pod`."""
        return decision._replace(
            patch=[*self.patch, *decision.patch],
            warnings=[*self.warnings, *decision.warnings],
            scheduler=names.CLAIMS_SCHEDULER if self.allocates else decision.scheduler,
        )


def prepare(body: dict[str, Any], look_up: LookUp, *, stored: bool = True) -> Prepared:
    """Raises `Refusal`. `stored` is false for claims that are read from a file."""
    pod = msgspec.convert(body, pods.Pod)
    entries = pod.spec.resource_claims or []
    found = [(entry, look_up(entry)) for entry in entries]
    warnings = [
        f"{_label(entry)} was not found; if it is for {names.DRA_DRIVER}, create it before its pods"
        for entry, claim in found
        if not claim
    ]
    if not (ours := [(entry, claim) for entry, claim in found if claim and claim.is_ours]):
        return Prepared(pod, [], warnings)
    if missing := [entry for entry, claim in found if not claim]:
        raise refusals.Refusal(f"{_label(missing[0])} was not found; create it before the pod")
    if names.ATTACH_TO in pod.annotations:
        raise refusals.Refusal(f"an attach pod cannot use {_label(ours[0][0])}; request {names.MEMORY}")
    requests: dict[str, device_requests.Request] = {}
    for entry, claim in ours:
        _assign(requests, pod, entry, claim, stored=stored)
    choices = {name: claim_selectors.Choice(its.select, its.linked) for name, its in requests.items()}
    patch = list(patches.annotations(pod, {names.SELECTORS: claim_selectors.encode(choices)}))
    for member in pod.members():
        if request := requests.get(member.container.name):
            patch += _set_resources(member, request, again=names.INTENT in pod.annotations)
    if not (allocates := len(ours) == len(entries)):
        patch += _strip(pod, [entry for entry, _ in ours])
        warnings += (
            f"{_label(entry)} gives the pod its share, but no claim is made of it, since another driver's "
            "claim needs Kubernetes' own allocator"
            for entry, _ in ours
        )
    changed = msgspec.convert(jsonpatch.apply_patch(body, copy.deepcopy(patch)), pods.Pod)
    return Prepared(changed, patch, warnings, allocates)


def _label(entry: objects.PodClaim) -> str:
    kind = "ResourceClaim" if entry.resource_claim_name else "ResourceClaimTemplate"
    return f"{kind} {spelling.quote(entry.resource_claim_name or entry.resource_claim_template_name)}"


def _assign(
    requests: dict[str, device_requests.Request],
    pod: pods.Pod,
    entry: objects.PodClaim,
    claim: resource_claims.Claim,
    *,
    stored: bool,
) -> None:
    """Adds the claim's requests, by the container that names each."""
    try:
        read = device_requests.read(claim, stored=stored)
    except device_requests.ClaimError as error:
        raise refusals.Refusal(f"{_label(entry)}: {error}") from None
    uses = [
        (member, use.request)
        for member in pod.members()
        for use in (member.container.resources and member.container.resources.claims) or ()
        if use.name == entry.name
    ]
    for member, named in uses:
        if named and named not in read:
            fix = spelling.advice(named, read)
            raise refusals.Refusal(
                f"{member.label}: {_label(entry)} has no request {spelling.quote(named)}; {fix}"
            )
    for name, request in read.items():
        about = f"request {spelling.quote(name)} of {_label(entry)}"
        users = {member.container.name: member for member, named in uses if named in (None, "", name)}
        if not users:
            raise refusals.Refusal(
                f"no container uses {about}; list {entry.name} under one's resources.claims"
            )
        member, *others = users.values()
        if others:
            raise refusals.Refusal(
                f"{member.label} and {others[0].label} both use {about}, and a share is one container's; "
                "give each a request of its own, and name it in resources.claims[].request"
            )
        if member.container.name in requests:
            raise refusals.Refusal(
                f"{member.label} uses {about} and another; give it one, with `count` for several cards"
            )
        requests[member.container.name] = request


def _set_resources(
    member: pods.PodContainer, request: device_requests.Request, *, again: bool
) -> Iterator[patches.Operation]:
    """`again` is for a pod that has been admitted before, and so has the resources that were written then."""
    wanted, container = _totals(request), member.container
    if not again and (own := native_resources.read(container)):
        written = ", ".join(f"{name}: {text}" for name, text in own.written.items())
        raise refusals.Refusal(
            f"{member.label} requests a GPU with both {written} and a ResourceClaim; keep one"
        )
    changes = {
        name: wanted.get(name)
        for name in native_resources.RESOURCES
        if name not in container.limits or not native_resources.same(container.limits[name], wanted.get(name))
    }
    if again and request.core is None and not request.is_whole:
        del changes[names.CORE]  # a policy's default
    return patches.resources(member, changes)


def _totals(request: device_requests.Request) -> Mapping[str, str]:
    count = request.cards
    if request.is_whole:
        return {names.CARDS: str(count)}
    return {
        **(
            {names.MEMORY: units.format_mib(request.memory_mib * count)}
            if request.memory_mib
            else {names.MEMORY_PERCENT: str(100 * count)}
        ),
        **({} if request.core is None else {names.CORE: str(request.core * count)}),
        **({names.CARDS: str(count)} if count > 1 else {}),
    }


def _strip(pod: pods.Pod, ours: list[objects.PodClaim]) -> Iterator[patches.Operation]:
    """Kubernetes' allocator cannot be turned off for one claim of a pod, so it must not see ours."""
    for entry in ours:
        if entry.resource_claim_name:
            raise refusals.Refusal(
                f"{_label(entry)} cannot be used beside another driver's claim; make it a template"
            )
    gone = {entry.name for entry in ours}
    for member in pod.members():
        uses = (member.container.resources and member.container.resources.claims) or ()
        indexes = (index for index, use in enumerate(uses) if use.name in gone)
        yield from patches.remove_items(f"{member.pointer}/resources/claims", indexes)
    entries = enumerate(pod.spec.resource_claims or ())
    yield from patches.remove_items(
        "/spec/resourceClaims", (index for index, entry in entries if entry.name in gone)
    )
