"""Answers an AdmissionReview. Whatever it holds, it gets a verdict.

An HTTP error would reach the user as "failed calling webhook", which says nothing about the cause.
"""

import logging
from typing import Any

import msgspec

from gpuslice import objects
from policies import policyset
from webhook import admission, native, pods, refusals

MAX_BYTES = 8 * 2**20  # the API server itself takes no request over 3 MiB

log = logging.getLogger(__name__)

_UNREADABLE = (msgspec.DecodeError, RecursionError, UnicodeError)


class _Kind(objects.Fields):
    kind: str = "Pod"


class _Request(objects.Fields):
    uid: str = ""
    kind: _Kind = msgspec.field(default_factory=_Kind)
    operation: str = "CREATE"
    namespace: str = ""
    sub_resource: str = ""
    object: msgspec.Raw = msgspec.Raw(b"null")


class _Review(objects.Fields):
    request: _Request


_review_decoder = msgspec.json.Decoder(_Review)
_pod_decoder = msgspec.json.Decoder(pods.Pod)


def answer(body: bytes, policies: policyset.PolicySet) -> bytes:
    try:
        request = _review_decoder.decode(body).request
    except _UNREADABLE as error:
        return reject(f"the body is not an AdmissionReview: {error}")
    return _encode(request.uid, _verdict(request, policies))


def reject(problem: str) -> bytes:
    """The answer to a body that cannot be read as a review."""
    return _encode("", _refused(problem))


def _verdict(request: _Request, policies: policyset.PolicySet) -> dict[str, Any]:
    # A pod's containers are fixed once it exists, and by then its placement is the extender's own.
    if request.operation != "CREATE" or request.kind.kind != "Pod" or request.sub_resource:
        return {"allowed": True}
    try:
        pod = _pod_decoder.decode(request.object)
    except _UNREADABLE as error:
        return _undecided(request, f"gpuslice cannot read this pod: {error}")
    try:
        decision = admission.decide(pod, request.namespace, policies)
    except refusals.Refusal as refusal:
        log.info("refused: %s", refusal, extra=_about(request, pod))
        return _refused(str(refusal))
    except Exception:
        log.exception("admission failed", extra=_about(request, pod))
        return _undecided(request, "gpuslice failed on this pod; the webhook's log has the cause")
    verdict: dict[str, Any] = {"allowed": True}
    if decision.patch:
        # msgspec writes bytes as base64, which is the form that the API server wants.
        verdict |= {"patchType": "JSONPatch", "patch": msgspec.json.encode(decision.patch)}
    if decision.warnings:
        verdict["warnings"] = decision.warnings
    return verdict


def _undecided(request: _Request, problem: str) -> dict[str, Any]:
    """As when the webhook is down: a pod that names a GPU resource is refused, and any other passes."""
    text = bytes(request.object)
    if any(f'"{name}"'.encode() in text for name in native.RESOURCES):
        return _refused(problem)
    return {"allowed": True, "warnings": [problem]}


def _refused(message: str) -> dict[str, Any]:
    return {"allowed": False, "status": {"code": 400, "reason": "BadRequest", "message": message}}


def _about(request: _Request, pod: pods.Pod) -> dict[str, str]:
    metadata = pod.metadata or pods.Metadata()
    return {"pod": f"{request.namespace}/{metadata.name or metadata.generate_name or ''}"}


def _encode(uid: str, verdict: dict[str, Any]) -> bytes:
    response = {"uid": uid, **verdict}
    return msgspec.json.encode(
        {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
    )
