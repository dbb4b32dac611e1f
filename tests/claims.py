"""Builds ResourceClaims and the pods that use them, and admits both as the API server would."""

import copy
import json

import jsonpatch
import msgspec

from gpuslice.api import names
from gpuslice.dra import resource_claims
from tests.webhook import helpers
from webhook.serve import reviews

MODEL = "device.attributes['gpuslice.io'].model"
MEMORY = "device.capacity['gpuslice.io'].memory"


def request(name="gpu", *, where=(), exactly=None, **amounts):
    fields = {"deviceClassName": names.DRA_DRIVER}
    fields |= (
        {"capacity": {"requests": {key: str(value) for key, value in amounts.items()}}} if amounts else {}
    )
    fields |= {"selectors": [{"cel": {"expression": text}} for text in where]} if where else {}
    return {"name": name, "exactly": fields | (exactly or {})}


def claim(*requests, name="share", **devices):
    spec = {"devices": {"requests": list(requests), **devices}}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaim",
        "metadata": {"name": name},
        "spec": spec,
    }


def template(*requests, **options):
    made = claim(*requests, **options)
    return made | {"kind": "ResourceClaimTemplate", "spec": {"spec": made["spec"]}}


def using(pod, *claims):
    """Its first container uses them all."""
    pod = copy.deepcopy(pod)
    pod["spec"]["resourceClaims"] = [
        {"name": its["metadata"]["name"], f"r{its['kind'][1:]}Name": its["metadata"]["name"]}
        for its in claims
    ]
    pod["spec"]["containers"][0]["resources"]["claims"] = [
        {"name": its["metadata"]["name"]} for its in claims
    ]
    return pod


def respond(subject, *stored, policies=helpers.NO_POLICIES, **fields):
    def read(_, entry, **_options):
        for its in stored:
            if its["metadata"]["name"] in (entry.resource_claim_name, entry.resource_claim_template_name):
                return msgspec.convert(
                    its["spec"] if entry.resource_claim_template_name else its, resource_claims.Claim
                )
        return None

    body = helpers.review(subject, kind={"kind": subject["kind"]}, **fields)
    return json.loads(reviews.encode(reviews.review(body, reviews.Mutator(policies, claims=read))))[
        "response"
    ]


def admit(subject, *stored, **options):
    response = respond(subject, *stored, **options)
    assert response["allowed"], response["status"]["message"]
    return jsonpatch.apply_patch(subject, helpers.patch_of(response))


def store(subject, *, gate=True):
    """Without the feature gate, the API server drops the amounts after the webhook has seen them."""
    stored = admit(subject)
    for its in () if gate else stored["spec"].get("spec", stored["spec"])["devices"]["requests"]:
        its["exactly"].pop("capacity", None)
    return stored
