"""Answers an AdmissionReview. Whatever it holds, it gets a verdict.

An HTTP error would reach the user as "failed calling webhook", which says nothing about the cause.
"""

import copy
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jsonpatch
import msgspec

from gpuslice.api import names, objects, records
from gpuslice.text import yaml_reader
from policies.api import policy_set
from policies.cache import store
from webhook import dialects
from webhook.model import patches, pod_templates, pods, refusals
from webhook.mutate import admission, attach_pods, isolation
from webhook.parse import native_resources, pod_request
from webhook.serve import card_cache, metrics

MAX_BYTES = 8 * 2**20  # the API server itself takes no request over 3 MiB

log = logging.getLogger(__name__)

_UNREADABLE = (msgspec.DecodeError, RecursionError, UnicodeError)
_GPU_NAMES = (
    *native_resources.RESOURCES,
    names.SLOT,
    names.REQUEST,
    *dialects.RESOURCES,
    *dialects.ANNOTATIONS,
)

Verdict = dict[str, Any]
Note = Callable[[str, str, str, str], None]  # takes an admitted pod's namespace, name, intent and policy
Check = Callable[[store.ConfigMap], None]


class _Kind(objects.Fields):
    kind: str = "Pod"


class _Request(objects.Fields):
    uid: str = ""
    kind: _Kind = msgspec.field(default_factory=_Kind)
    operation: str = "CREATE"
    namespace: str = ""
    name: str = ""
    sub_resource: str = ""
    object: msgspec.Raw = msgspec.Raw(b"null")
    old_object: msgspec.Raw = msgspec.Raw(b"null")


class _Review(objects.Fields):
    request: _Request


_review_decoder = msgspec.json.Decoder(_Review)
_pod_decoder = msgspec.json.Decoder(pods.Pod)


def answer(
    body: bytes,
    policies: policy_set.PolicySet,
    catalog: card_cache.Catalog | None = None,
    runtime_class: str | None = None,
    note: Note | None = None,
    attaching: attach_pods.Setup | None = None,
) -> bytes:
    try:
        request = _review_decoder.decode(body).request
    except _UNREADABLE as error:
        return reject(f"the body is not an AdmissionReview: {error}")
    return _encode(
        request.uid,
        _verdict(request, policies, catalog or card_cache.Catalog(), runtime_class, note, attaching),
    )


def answer_edit(body: bytes, check: Check) -> bytes:
    """The verdict on a policy ConfigMap. `check` raises `DocumentError` for a bad one."""
    try:
        request = _review_decoder.decode(body).request
    except _UNREADABLE as error:
        return reject(f"the body is not an AdmissionReview: {error}")
    try:
        new, old = (_policy_config_map(raw) for raw in (request.object, request.old_object))
        # One that is already stored can still be annotated, or lose a finalizer.
        if new and not (old and (old.data, old.binary_data) == (new.data, new.binary_data)):
            check(new)
    except yaml_reader.DocumentError as error:
        return _encode(request.uid, _refused(str(error)))
    except _UNREADABLE as error:
        return _encode(request.uid, _allowed(warnings=[f"gpuslice cannot read this ConfigMap: {error}"]))
    except Exception:
        metrics.FAILURES.inc()
        log.exception("checking ConfigMap %s failed", request.name)
        problem = "gpuslice could not check these policies; the webhook's log has the cause"
        return _encode(request.uid, _allowed(warnings=[problem]))
    return _encode(request.uid, _allowed())


def _policy_config_map(raw: msgspec.Raw) -> store.ConfigMap | None:
    config_map: store.ConfigMap | None = msgspec.json.decode(raw, type=store.ConfigMap | None)
    return config_map if config_map and names.POLICY in config_map.metadata.labels else None


def reject(problem: str) -> bytes:
    """The answer to a body that cannot be read as a review."""
    return _encode("", _refused(problem))


def outcome(encoded: bytes) -> str:
    """Of an answer, without decoding it. A user's text cannot pass for a key, as its quotes are escaped."""
    if b'"allowed":false' in encoded:
        return "refused"
    return "patched" if b'"patchType":' in encoded else "allowed"


def _verdict(
    request: _Request,
    policies: policy_set.PolicySet,
    catalog: card_cache.Catalog,
    runtime_class: str | None,
    note: Note | None,
    attaching: attach_pods.Setup | None,
) -> Verdict:
    try:
        match request.kind.kind, request.sub_resource, request.operation:
            case "Pod", "", "CREATE":
                return _new_pod(request, policies, catalog, runtime_class, note, attaching)
            case "Pod", "ephemeralcontainers", "UPDATE":
                return _debugged_pod(request, policies)
            case kind, "", "CREATE" | "UPDATE" if kind in pod_templates.PATH_TO_TEMPLATE:
                return _workload(request, policies, catalog)
        return _allowed()
    except refusals.Refusal as refusal:
        log.info("refused a %s: %s", request.kind.kind, refusal, extra=_about(request))
        return _refused(str(refusal))
    except _UNREADABLE as error:
        return _undecided(request, policies, f"gpuslice cannot read this {request.kind.kind}: {error}")
    except Exception:
        metrics.FAILURES.inc()
        log.exception("admission failed", extra=_about(request))
        return _undecided(request, policies, "gpuslice failed on this pod; the webhook's log has the cause")


def _new_pod(
    request: _Request,
    policies: policy_set.PolicySet,
    catalog: card_cache.Catalog,
    runtime_class: str | None,
    note: Note | None,
    attaching: attach_pods.Setup | None,
) -> Verdict:
    pod = _pod_decoder.decode(request.object)
    if names.ATTACH_TO in pod.annotations and pod_request.read(pod, policies.settings).intent:
        decision = _holder(request, policies, attaching)
    else:
        decision = admission.decide(pod, request.namespace, policies, attaching=attaching is not None)
    if note and decision.intent and pod.metadata:
        name = pod.metadata.name or pod.metadata.generate_name or ""
        note(request.namespace, name, records.encode(decision.intent), decision.policy.name)
    needs_driver = not decision.intent.attach if decision.intent else decision.attachable
    if runtime_class and needs_driver and not pod.spec.runtime_class_name:
        decision.patch.append({"op": "add", "path": "/spec/runtimeClassName", "value": runtime_class})
    return _allowed(decision.patch, _warnings(decision, policies, catalog))


def _holder(
    request: _Request, policies: policy_set.PolicySet, attaching: attach_pods.Setup | None
) -> admission.Decision:
    raw = msgspec.json.decode(request.object)
    attach, patch = attach_pods.prepare(raw, request.namespace, attaching)
    pinned = msgspec.convert(jsonpatch.apply_patch(raw, copy.deepcopy(patch)), pods.Pod)
    decision = admission.decide(pinned, request.namespace, policies, attach=attach)
    return decision._replace(patch=[*patch, *decision.patch])


def _debugged_pod(request: _Request, policies: policy_set.PolicySet) -> Verdict:
    pod = _pod_decoder.decode(request.object)
    if policies.exempts(request.namespace, pod.labels):
        return _allowed()
    guarded = isolation.guard_debuggers(pod, _pod_decoder.decode(request.old_object))
    return _allowed(guarded.patch, guarded.warnings)


def _workload(request: _Request, policies: policy_set.PolicySet, catalog: card_cache.Catalog) -> Verdict:
    """Only checks: a changed template would start a rollout, and differ from the one in git."""
    kind = request.kind.kind
    new, old = (
        pod_templates.template(kind, msgspec.json.decode(raw, type=dict[str, Any] | None) or {})
        for raw in (request.object, request.old_object)
    )
    if new == old:  # scaling or deleting a workload must work, even if its template is now refused
        return _allowed()
    decision = admission.decide_template(kind, msgspec.convert(new, pods.Pod), request.namespace, policies)
    return _allowed(warnings=_warnings(decision, policies, catalog))


def _warnings(
    decision: admission.Decision, policies: policy_set.PolicySet, catalog: card_cache.Catalog
) -> list[str]:
    if not decision.intent:
        return decision.warnings
    return [
        *decision.warnings,
        *catalog.warnings(decision.intent, decision.policy.require.selector, policies),
        *catalog.over_limit(decision.intent, decision.policy, policies=policies),
    ]


def _undecided(request: _Request, policies: policy_set.PolicySet, problem: str) -> Verdict:
    """As when the webhook is down: a new pod that names a GPU request is refused, and all else passes."""
    text = bytes(request.object)
    ours = (*_GPU_NAMES, *dialects.spoken(policies.settings).by_resource)
    # Only as a key: many pods without a GPU tolerate the taint nvidia.com/gpu.
    asks = any(f'"{name}":'.encode() in text for name in ours)
    if asks and (request.kind.kind, request.operation) == ("Pod", "CREATE"):
        return _refused(problem)
    return _allowed(warnings=[problem])


def _allowed(patch: Sequence[patches.Operation] = (), warnings: Sequence[str] = ()) -> Verdict:
    verdict: Verdict = {"allowed": True}
    if patch:
        # msgspec writes bytes as base64, which is the form that the API server wants.
        verdict |= {"patchType": "JSONPatch", "patch": msgspec.json.encode(patch)}
    if warnings:
        verdict["warnings"] = warnings
    return verdict


def _refused(message: str) -> Verdict:
    return {"allowed": False, "status": {"code": 400, "reason": "BadRequest", "message": message}}


def _about(request: _Request) -> dict[str, str]:
    return {"pod": f"{request.namespace}/{request.name}"}


def _encode(uid: str, verdict: Verdict) -> bytes:
    response = {"uid": uid, **verdict}
    return msgspec.json.encode(
        {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
    )
