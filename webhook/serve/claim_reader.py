"""Reads the ResourceClaims and templates that a new pod names."""

import logging
import time

from gpuslice.api import objects
from gpuslice.dra import resource_claims
from gpuslice.k8s import kube

log = logging.getLogger(__name__)

# A controller may make its pods while `kubectl apply` is still on its way to the template.
_PATIENCE_SECONDS, _PAUSE_SECONDS = 0.6, 0.15
# For all of a pod's claims together. After 2 s the API server would let the pod in without its isolation.
_MOST_SECONDS = 1.0


def read(
    api: kube.Client, namespace: str, entry: objects.PodClaim, *, began: float, patient: bool
) -> resource_claims.Claim | None:
    """`began` is when the first of the pod's claims was asked for."""
    while time.monotonic() < began + _MOST_SECONDS:
        try:
            found = _find(api, namespace, entry)
        except kube.ApiError as error:  # it may be another driver's, whose pod must not be refused
            log.warning("cannot read claim %s of a new pod in %s: %s", entry.name, namespace, error)
            return None
        if found or not patient or time.monotonic() > began + _PATIENCE_SECONDS:
            return found
        time.sleep(_PAUSE_SECONDS)
    return None


def _find(api: kube.Client, namespace: str, entry: objects.PodClaim) -> resource_claims.Claim | None:
    if name := entry.resource_claim_name:
        return api.find(resource_claims.path(namespace, name), resource_claims.Claim)
    if name := entry.resource_claim_template_name:
        template = api.find(
            resource_claims.path(namespace, name, "resourceclaimtemplates"), resource_claims.Template
        )
        return template.spec if template else None
    return None
