"""Checks what ResourceClaims need: the DeviceClass, the feature gate, each node's slice, and the rights."""

from collections.abc import Iterator

import msgspec

from cli.checks import facts, nodes
from gpuslice.api import names
from gpuslice.dra import resource_claims, resource_slices

# By account: a resource and a verb. The last of the scheduler's is asked for from Kubernetes 1.36.
RIGHTS = {
    "webhook": ("resourceclaims get", "resourceclaimtemplates get"),
    "scheduler": (
        "resourceclaims watch",
        "resourceclaims patch",
        "resourceclaims/status patch",
        "resourceclaims/binding update",
    ),
    "agent": ("resourceclaims get", "resourceslices watch", "resourceslices create", "resourceslices patch"),
}


def is_on(known: facts.Facts) -> bool:
    """By the webhook's rules, which are there also where the components are not pods."""
    return any(
        rule["name"].endswith("-claims.gpuslice.io") for rule in known.one("mutating").get("webhooks", ())
    )


def review(namespace: str, account: str, right: str) -> facts.Object:
    """A SubjectAccessReview."""
    path, verb = right.split()
    resource, _, subresource = path.partition("/")
    attributes = {"group": "resource.k8s.io", "resource": resource, "subresource": subresource, "verb": verb}
    return {
        "spec": {
            "user": f"system:serviceaccount:{namespace}:gpuslice-{account}",
            "resourceAttributes": attributes,
        }
    }


def claims(known: facts.Facts) -> Iterator[facts.Finding]:
    slices = [msgspec.convert(item, resource_slices.Slice) for item in known.all("slices")]
    faults = list(_other_drivers(known, slices))
    if not is_on(known):
        yield from faults or [
            facts.ok("ResourceClaims are off. The Helm value claims.enabled turns them on.")
        ]
        return
    if not known.one("device class"):
        faults.append(facts.fault(f"DeviceClass {names.DRA_DRIVER} is missing.", known.reinstall))
    ours = [its for its in slices if its.spec.driver == names.DRA_DRIVER]
    yield from (faults := [*faults, *_published(known, ours), *_gate(ours)])
    yield from (lacking := list(_rights(known)))
    if not (faults or lacking):
        yield facts.ok(f"ResourceClaims are served. The number of ResourceSlices is {len(ours)}.")


def _other_drivers(known: facts.Facts, slices: list[resource_slices.Slice]) -> Iterator[facts.Finding]:
    others = [its for its in slices if its.spec.driver != names.DRA_DRIVER]
    for node in nodes.gpu_nodes(known) if others else ():
        here = (its for its in others if its.spec.node_name == node.name)
        for driver in sorted(
            {its.spec.driver for its in here if any(map(its.names_card, node.inventory.cards))}
        ):
            yield facts.fault(
                f"Both gpuslice and the DRA driver {driver} offer the cards of {node.name}.",
                "Set the Helm value claims.enabled, with which the agent leaves such cards out.",
            )


def _published(known: facts.Facts, slices: list[resource_slices.Slice]) -> Iterator[facts.Finding]:
    devices = {its.spec.node_name: {device.name for device in its.spec.devices} for its in slices}
    for node in nodes.gpu_nodes(known):
        healthy = {resource_claims.device_name(card.uuid) for card in node.inventory.cards if card.healthy}
        if devices.get(node.name, set()) != healthy:
            yield facts.fault(
                f"The ResourceSlice of {node.name} is {'stale' if node.name in devices else 'missing'}.",
                "If this lasts, read the log of that node's agent. Pods with claims may not start there.",
            )


def _gate(slices: list[resource_slices.Slice]) -> Iterator[facts.Finding]:
    if not all(device.allow_multiple_allocations for its in slices for device in its.spec.devices):
        yield facts.warning(
            "The feature gate DRAConsumableCapacity is off. Shares are served from an annotation, "
            "but other tools read each claim as a whole card.",
            "Turn it on in the API server, the schedulers and the kubelets, and restart the agents.",
        )


def _rights(known: facts.Facts) -> Iterator[facts.Finding]:
    for account, rights in () if known.runs_outside() else RIGHTS.items():
        for right in rights:
            if not known.one(f"{account} {right}").get("status", {}).get("allowed"):
                resource, verb = right.split()
                yield facts.fault(
                    f"The account gpuslice-{account} may not {verb} {resource}.", known.reinstall
                )
