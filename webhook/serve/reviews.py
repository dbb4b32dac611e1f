"""Answers the API server's AdmissionReviews. Even a body that cannot be read is allowed or refused.

An HTTP error would reach the user as "failed calling webhook", which says nothing about the cause.
"""

import copy
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import jsonpatch
import msgspec

from gpuslice.api import disruptions, names, objects, records
from gpuslice.dra import resource_claims
from gpuslice.k8s import resource_quotas
from gpuslice.text import yaml_reader
from policies.api import policy_set
from policies.cache import store
from policies.codec import loader
from webhook import dialects
from webhook.kueue import miscounts
from webhook.model import patches, pod_templates, pods, refusals
from webhook.mutate import admission, attach_pods, claim_objects, claim_pods, isolation
from webhook.parse import misplaced, native_resources, other_tools, pod_request
from webhook.serve import card_cache, metrics

MAX_BYTES = 8 * 2**20  # the API server itself takes no request over 3 MiB

log = logging.getLogger(__name__)

_UNREADABLE = (msgspec.DecodeError, RecursionError, UnicodeError)
_OUR_NAMES = (*native_resources.RESOURCES, names.SLOT, names.REQUEST)

Verdict = dict[str, Any]  # an AdmissionResponse
Note = Callable[[str, str, str, str], None]  # takes an admitted pod's namespace, name, intent and policy
ReadClaim = Callable[..., resource_claims.Claim | None]  # as `claim_reader.read`, without its client
Check = Callable[[store.ConfigMap], None]  # raises `DocumentError` for bad policies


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


class _Workload(objects.Fields):
    metadata: pods.Metadata = msgspec.field(default_factory=pods.Metadata)


class _Review(objects.Fields):
    request: _Request


_review_decoder = msgspec.json.Decoder(_Review)
_pod_decoder = msgspec.json.Decoder(pods.Pod)


@dataclasses.dataclass(frozen=True)
class Mutator:
    """Reviews pods and workloads under one set of policies."""

    policies: policy_set.PolicySet
    cards: card_cache.CardCache | None = None
    runtime_class: str | None = None
    note: Note | None = None  # for programs that embed the webhook; gpuslice passes none
    attaching: attach_pods.Setup | None = None
    block_scale_down: bool = False
    migration: bool = False
    quotas: resource_quotas.Quotas | None = None
    claims: ReadClaim | None = None  # without it, ResourceClaims are left alone

    def __call__(self, request: _Request) -> Verdict:
        kind, about = request.kind.kind, {"pod": f"{request.namespace}/{request.name}"}
        try:
            match kind, request.sub_resource, request.operation:
                case "Pod", "", "CREATE":
                    return self._new_pod(request)
                case "Pod", "ephemeralcontainers", "UPDATE":
                    return self._debugged_pod(request)
                case _, "", "CREATE" | "UPDATE" if kind in pod_templates.PATH_TO_TEMPLATE:
                    return self._workload(request)
                case _, "", "CREATE" | "UPDATE" if kind in claim_objects.KINDS:
                    raws = (request.object, request.old_object)
                    new, old = (msgspec.json.decode(raw, type=dict[str, Any] | None) for raw in raws)
                    copied = [] if old else list(claim_objects.warn_of_note(kind, new or {}))
                    return _allowed(claim_objects.admit(kind, new or {}, old), copied)
            return _allowed()
        except (refusals.Refusal, resource_quotas.Exceeded) as refusal:
            log.info("refused a %s: %s", kind, refusal, extra=about)
            return refused(str(refusal))
        except _UNREADABLE as error:
            return self._undecided(request, f"gpuslice cannot read this {kind}: {error}")
        except Exception:
            metrics.FAILURES.inc()
            log.exception("admission failed", extra=about)
            return self._undecided(request, "gpuslice failed on this pod; the webhook's log has the cause")

    def _new_pod(self, request: _Request) -> Verdict:
        pod, namespace = _pod_decoder.decode(request.object), request.namespace
        claimed = self._with_claims(pod, lambda: msgspec.json.decode(request.object), namespace, patient=True)
        pod = claimed.pod
        if verdict := self._leave_alone(pod, namespace):
            return verdict
        if names.ATTACH_TO in pod.annotations and pod_request.read(pod, self.policies.settings).intent:
            decision = self._attach_pod(msgspec.json.decode(request.object), namespace)
        else:
            decision = admission.decide(
                pod,
                namespace,
                self.policies,
                attaching=self.attaching is not None,
                by_variable=self._by_variable(pod),
                largest_card=self._largest_card,
                allocates=claimed.allocates,
            )
        decision = claimed.completed(decision)
        if self.quotas and decision.intent and (quotas := self.quotas.of(namespace)):
            admitted = jsonpatch.apply_patch(
                msgspec.json.decode(request.object), copy.deepcopy(decision.patch)
            )
            others = functools.partial(self.quotas.pods, namespace)
            resource_quotas.check(
                msgspec.convert(admitted, resource_quotas.Pod),
                quotas,
                others,
                dict(self.policies.settings.resource_names.items()),
            )
        if self.note and decision.intent and pod.metadata:
            name = pod.metadata.name or pod.metadata.generate_name or ""
            self.note(namespace, name, records.encode(decision.intent), decision.policy.name)
        needs_driver = not decision.intent.attach if decision.intent else decision.attachable
        if self.runtime_class and needs_driver and not pod.spec.runtime_class_name:
            decision.patch.append(patches.add("/spec/runtimeClassName", self.runtime_class))
        if self.block_scale_down and decision.intent:  # the patch has made the map by now, for the intent
            missing = {
                key: value for key, value in disruptions.DO_NOT_EVICT.items() if key not in pod.annotations
            }
            missing |= {names.BLOCKS_SCALE_DOWN: ",".join(missing)} if missing else {}
            decision.patch.extend(patches.fields("/metadata/annotations", {}, missing))
        decision.warnings.extend(miscounts.warnings(pod, decision, self.policies.settings))
        return _allowed(decision.patch, self._warnings(decision))

    def _with_claims(
        self, pod: pods.Pod, body: Callable[[], dict[str, Any]], namespace: str, *, patient: bool
    ) -> claim_pods.Prepared:
        if not (self.claims and pod.spec.resource_claims):
            return claim_pods.Prepared(pod, [], [])
        look_up = functools.partial(self.claims, namespace, began=time.monotonic(), patient=patient)
        return claim_pods.prepare(body(), look_up)

    def _leave_alone(self, pod: pods.Pod, namespace: str) -> Verdict | None:
        """The verdict for a pod that stays with another tool."""
        no_cards = self.cards is not None and not self.cards.has_cards()
        if not (self.migration or no_cards) or other_tools.is_ours(pod):
            return None
        enabled = dialects.enabled(self.policies.settings)
        migrating = self.migration and other_tools.belongs_to_one(pod, enabled)
        if migrating and self.policies.all_labels_of(namespace).get(names.MOVED) != "true":
            return _allowed()
        # With a nodeName it would pass no scheduler, and keep its own variable on a node that lacks the tool.
        signs = (
            self.cards.signs_of_other_tools() if self.cards and no_cards and not pod.spec.node_name else ()
        )
        if tool := other_tools.serving(pod, enabled, signs):
            return _allowed(warnings=[f"gpuslice has no card yet, so this pod is left to {tool}"])
        return None

    def _by_variable(self, pod: pods.Pod) -> Callable[[], bool] | None:
        """The agents have tried the variable only under the runtime class that GPU pods usually get."""
        usual = pod.spec.runtime_class_name in (None, "", self.runtime_class)
        return (self.cards.all_by_variable if usual else lambda: False) if self.cards else None

    def _attach_pod(self, body: dict[str, Any], namespace: str) -> admission.Decision:
        attach, patch = attach_pods.prepare(body, namespace, self.attaching)
        pinned = msgspec.convert(jsonpatch.apply_patch(body, copy.deepcopy(patch)), pods.Pod)
        decision = admission.decide(pinned, namespace, self.policies, attach=attach)
        return decision._replace(patch=[*patch, *decision.patch])

    def _debugged_pod(self, request: _Request) -> Verdict:
        pod = _pod_decoder.decode(request.object)
        if self.policies.exempts(request.namespace, pod.labels) or self._leave_alone(pod, request.namespace):
            return _allowed()
        edits = isolation.isolate_debug_containers(pod, _pod_decoder.decode(request.old_object))
        return _allowed(edits.patch, edits.warnings)

    def _workload(self, request: _Request) -> Verdict:
        """Only checks it: a changed template would start a rollout, and differ from the one in git."""
        kind = request.kind.kind
        workload, before = (
            msgspec.json.decode(raw, type=dict[str, Any] | None) or {}
            for raw in (request.object, request.old_object)
        )
        new, old = pod_templates.template(kind, workload), pod_templates.template(kind, before)
        pod = msgspec.convert(new, pods.Pod)
        own = msgspec.json.decode(request.object, type=_Workload | None) or _Workload()
        warnings = list(misplaced.on_workload(kind, own.metadata, pod))
        if new == old:  # scaling or deleting a workload must work, even if its template is now refused
            return _allowed(warnings=warnings)
        claimed = self._with_claims(pod, lambda: new, request.namespace, patient=False)
        if verdict := self._leave_alone(claimed.pod, request.namespace):
            return verdict
        decision = claimed.completed(
            admission.decide_template(kind, claimed.pod, request.namespace, self.policies, self._largest_card)
        )
        queued = miscounts.queued_as(kind, workload)
        warnings += miscounts.warnings(pod, decision, self.policies.settings, queued)
        return _allowed(warnings=[*warnings, *self._warnings(decision)])

    def _largest_card(self, selectors: Sequence[records.Selector]) -> int:
        return self.cards.largest_mib(selectors, self.policies) if self.cards else 0

    def _warnings(self, decision: admission.Decision) -> list[str]:
        if not (decision.intent and self.cards):
            return decision.warnings
        return [
            *decision.warnings,
            *self.cards.warnings(decision.intent, decision.policy.require.selector, self.policies),
            *self.cards.over_limit(decision.intent, decision.policy, policies=self.policies),
        ]

    def _undecided(self, request: _Request, problem: str) -> Verdict:
        """As when the webhook is down: a new pod that requests a GPU is refused, and all else passes."""
        text, resources = bytes(request.object), dialects.enabled(self.policies.settings).by_resource
        gpu_names = (*_OUR_NAMES, *dialects.RESOURCES, *dialects.ANNOTATIONS, *resources)
        # Only as a key: many pods without a GPU tolerate the taint nvidia.com/gpu.
        wants_gpu = any(f'"{name}":'.encode() in text for name in gpu_names)
        wants_gpu |= self.policies.settings.take_over_nvidia_gpu and b'"nvidia.com/mig-' in text
        is_claim = request.kind.kind in claim_objects.KINDS  # its rule lets only ours come here
        if request.operation == "CREATE" and (is_claim or (wants_gpu and request.kind.kind == "Pod")):
            return refused(problem)
        return _allowed(warnings=[problem])


def validate_policies(check: Check, request: _Request, cards: card_cache.CardCache | None = None) -> Verdict:
    """Reviews a new or edited ConfigMap of policies."""
    try:
        new, old = (_policy_config_map(raw) for raw in (request.object, request.old_object))
        # One that is already stored can still be annotated, or lose a finalizer.
        if new and not (old and (old.data, old.binary_data) == (new.data, new.binary_data)):
            check(new)
            found = (located.policy for located in loader.locate(new.data, "the ConfigMap"))
            return _allowed(warnings=list(policy_set.unmatched_uuids(found, cards.uuids() if cards else ())))
    except yaml_reader.DocumentError as error:
        return refused(str(error))
    except _UNREADABLE as error:
        return _allowed(warnings=[f"gpuslice cannot read this ConfigMap: {error}"])
    except Exception:
        metrics.FAILURES.inc()
        log.exception("checking ConfigMap %s failed", request.name)
        return _allowed(warnings=["gpuslice could not check these policies; the webhook's log has the cause"])
    return _allowed()


def _policy_config_map(raw: msgspec.Raw) -> store.ConfigMap | None:
    config_map: store.ConfigMap | None = msgspec.json.decode(raw, type=store.ConfigMap | None)
    return config_map if config_map and names.POLICY in config_map.metadata.labels else None


Reviewer = Callable[[_Request], Verdict]


def review(body: bytes, reviewer: Reviewer) -> Verdict:
    try:
        request = _review_decoder.decode(body).request
    except _UNREADABLE as error:
        return refused(f"the body is not an AdmissionReview: {error}")
    return reviewer(request) | {"uid": request.uid}


def _allowed(patch: Sequence[patches.Operation] = (), warnings: Sequence[str] = ()) -> Verdict:
    verdict: Verdict = {"allowed": True}
    if patch:
        # msgspec writes bytes as base64, which is the form that the API server wants.
        verdict |= {"patchType": "JSONPatch", "patch": msgspec.json.encode(patch)}
    if warnings:
        verdict["warnings"] = warnings
    return verdict


def refused(message: str) -> Verdict:
    return {"uid": "", "allowed": False, "status": {"code": 400, "reason": "BadRequest", "message": message}}


def outcome_of(verdict: Verdict) -> str:
    """The label under which the metrics count this verdict."""
    return "refused" if not verdict["allowed"] else "patched" if "patch" in verdict else "allowed"


def encode(verdict: Verdict) -> bytes:
    envelope = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": verdict}
    return msgspec.json.encode(envelope)


# The same reviews from bytes to bytes, for callers that have no server.


def answer(
    body: bytes,
    policies: policy_set.PolicySet,
    catalog: card_cache.CardCache | None = None,
    runtime_class: str | None = None,
    note: Note | None = None,
    attaching: attach_pods.Setup | None = None,
) -> bytes:
    return encode(review(body, Mutator(policies, catalog, runtime_class, note, attaching)))


def answer_edit(body: bytes, check: Check) -> bytes:
    return encode(review(body, lambda request: validate_policies(check, request)))


def reject(problem: str) -> bytes:
    return encode(refused(problem))


def outcome(encoded: bytes) -> str:
    return outcome_of(msgspec.json.decode(encoded)["response"])
