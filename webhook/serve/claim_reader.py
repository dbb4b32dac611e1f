"""Reads the ResourceClaims and templates that a new pod names."""

import logging
import time

from gpuslice.api import objects
from gpuslice.dra import resource_claims
from gpuslice.k8s import kube

log = logging.getLogger(__name__)

# A controller may make its pods while `kubectl apply` is still on its way to the template.
_PAUSES = (0.1, 0.2, 0.3, 0)


def read(
    api: kube.Client, namespace: str, entry: objects.PodClaim, *, patient: bool
) -> resource_claims.Claim | None:
    for pause in _PAUSES if patient else (0,):
        try:
            if found := _find(api, namespace, entry):
                return found
        except kube.ApiError as error:  # it may be another driver's, whose pod must not be refused
            log.warning("cannot read claim %s of a new pod in %s: %s", entry.name, namespace, error)
            return None
        time.sleep(pause)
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
