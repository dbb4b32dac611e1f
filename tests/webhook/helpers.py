"""Builds pods, and admits them through the same bytes that the API server would send and get."""

import base64
import json
from typing import Any

import jsonpatch

from gpuslice.api import names, records
from policies.api import policy_set
from webhook.serve import reviews

VOID = {"name": names.VISIBLE_DEVICES, "value": "void"}
NO_POLICIES = policy_set.PolicySet()


def bound(container_name="app"):
    """The entry by which a container that asks reads its cards from the pod."""
    path = f"metadata.annotations['devices.gpuslice.io/{container_name}']"
    return {"name": names.VISIBLE_DEVICES, "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": path}}}


def ours(short: dict[str, Any]) -> dict[str, str]:
    """`memory_percent=25` is `gpuslice.io/memory-percent: "25"`."""
    return {names.PREFIX + key.replace("_", "-"): str(value) for key, value in short.items()}


def container(name="app", *, env=None, sidecar=False, other=None, **amounts) -> dict[str, Any]:
    limits = ours(amounts) | (other or {})
    return {
        "name": name,
        "image": "local/box:1",
        "resources": {"limits": limits, "requests": dict(limits)} if limits else {},
        **({"env": env} if env is not None else {}),
        **({"restartPolicy": "Always"} if sidecar else {}),
    }


def pod(*containers, init=(), scheduler="default-scheduler", labels=None, **annotations) -> dict[str, Any]:
    metadata = {"name": "sample", "namespace": "team", "labels": labels, "annotations": ours(annotations)}
    spec = {"containers": list(containers), "initContainers": list(init), "schedulerName": scheduler}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {key: value for key, value in metadata.items() if value},
        "spec": {key: value for key, value in spec.items() if value},
    }


def review(subject: Any, **request) -> bytes:
    kind = {"group": "", "version": "v1", "kind": "Pod"}
    defaults = {"uid": "review-1", "kind": kind, "operation": "CREATE", "namespace": "team"}
    return json.dumps(
        {"kind": "AdmissionReview", "request": defaults | {"object": subject} | request}
    ).encode()


def respond(subject: Any, policies=NO_POLICIES, **request) -> dict[str, Any]:
    return json.loads(reviews.answer(review(subject, **request), policies))["response"]


def patch_of(response: dict[str, Any]) -> list[dict[str, Any]]:
    return json.loads(base64.b64decode(response["patch"])) if "patch" in response else []


def admit(subject: dict[str, Any], policies=NO_POLICIES) -> dict[str, Any]:
    response = respond(subject, policies)
    assert response["allowed"], response["status"]["message"]
    return jsonpatch.apply_patch(subject, patch_of(response))


def refusal(subject: dict[str, Any], policies=NO_POLICIES) -> str:
    response = respond(subject, policies)
    assert not response["allowed"]
    assert "patch" not in response
    return response["status"]["message"]


def intent_of(admitted: dict[str, Any]) -> records.Intent:
    return records.decode(records.Intent, admitted["metadata"]["annotations"][names.INTENT])


def mib(memory: int, core: int = 0) -> records.Ask:
    return records.Ask(memory_mib=memory, core=core)


def part(memory: int, core: int = 0) -> records.Ask:
    return records.Ask(memory_percent=memory, core=core)
