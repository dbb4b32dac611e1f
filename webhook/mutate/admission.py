"""Decides how a new pod is changed: reads its request, applies its policy and isolates its containers.

Nothing that gpuslice wrote on the pod before is trusted, so a copied or restored pod is admitted afresh.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from gpuslice.api import names, objects, records
from gpuslice.text import spelling, units
from policies.api import limits, policy_set, schema
from webhook import dialects
from webhook.model import patches, pods, refusals
from webhook.mutate import gang_members, init_containers, isolation, model_servers
from webhook.parse import other_tools, pod_request

_DEFAULT_SCHEDULER = "default-scheduler"
_AT_RISK = "uses a card, so a restart of its node's kubelet can end the pod; use the card in a main container"
_ROOM_PER_SHARE = 1024  # bytes of annotations for the placement, a nomination and the variables
_NO_CHOICE = (None, "", _DEFAULT_SCHEDULER)


class Decision(NamedTuple):
    demands: Sequence[pod_request.ContainerRequest]
    intent: records.Intent | None  # None for a pod that requests no GPU
    policy: schema.PlacementPolicy
    patch: list[patches.Operation]
    warnings: list[str]
    scheduler: str | None
    attachable: bool = False
    left_alone: str = ""  # why the pod is not changed at all


def decide(
    pod: pods.Pod,
    namespace: str,
    policies: policy_set.PolicySet,
    *,
    kind: str = "Pod",
    attach: records.Attachment | None = None,
    attaching: bool = False,
    by_variable: Callable[[], bool] | None = None,
    largest_card: model_servers.LargestCard = lambda _: 0,
    allocates: bool = False,
) -> Decision:
    """Raises `Refusal` for a bad request, and never for a pod that requests no GPU.

    `by_variable` says whether this pod could get every card of the cluster by NVIDIA's variable alone.
    `allocates` says that the extender is to allocate its ResourceClaims.
    """
    # Only these two can call the API server, for the namespace's labels.
    policy = policies.placement_for(namespace, attach.labels if attach else pod.labels)
    exempt = policies.exempts(namespace, pod.labels)
    settings = policies.settings
    if other_tools.is_left_to_kai(pod, dialects.enabled(settings)) and not other_tools.is_ours(pod):
        return Decision((), None, policy, [], [], pod.spec.scheduler_name, left_alone="it is left to KAI")
    request = pod_request.read(pod, settings, policy.defaults.core)
    if names.ATTACH_TO in pod.annotations:
        request = _as_attach_pod(request, kind, attach)
    if request.intent and policy.name:
        _check_policy(request.intent, request.demands, policy)
    slotless: set[str] = set()
    if by_variable and init_containers.asking(request) and by_variable():
        request, slotless = init_containers.without_slot(request)
    edits = isolation.isolate(
        pod, request, exempt=exempt, taints=settings.tolerate_taints, attaching=attaching
    )
    attachable = isolation.is_attachable(pod, request)
    with_driver = attaching and attachable
    scheduler = names.CLAIMS_SCHEDULER if allocates and request.intent else _scheduler(pod, request, settings)
    # Only the default scheduler looks for a node that has the driver, or another plugin's resource.
    needs_default = with_driver or any(demand.served_elsewhere for demand in request.demands)
    # A pinned pod has no node to choose, and our scheduler cannot place itself.
    fixed = pod.spec.node_name or "DaemonSet" in (kind, *pod.owner_kinds) or namespace == names.NAMESPACE
    stays = needs_default or fixed or gang_members.is_member(pod)
    if policy.cpu_only_pods and scheduler in _NO_CHOICE and not stays:
        scheduler = names.SCHEDULER
    record = records.encode(request.intent) if request.intent else None
    annotations = {**request.annotations, **edits.annotations, names.INTENT: record}
    if request.intent and pod.spec.scheduler_name not in (
        *_NO_CHOICE,
        *names.SCHEDULERS,
        *dialects.SCHEDULERS,
    ):
        annotations[names.REPLACED_SCHEDULER] = pod.spec.scheduler_name
    _check_size(request, pod.annotations | annotations)
    flags, of_servers = model_servers.fit(request, policy, largest_card)
    # A pod with claims may have come by the second webhook rule, which must see it again after an injection.
    label = {names.GPU_POD: "true" if request.intent and not pod.spec.resource_claims else None}
    patch = [
        *patches.annotations(pod, annotations),
        *patches.labels(pod, label),
        *(patches.scheduler(pod, scheduler) if scheduler else ()),
        *(
            operation
            for demand in request.demands
            for operation in _set_resources(demand, with_driver, slotless)
        ),
        *edits.patch,
        *flags,
    ]
    for demand in init_containers.asking(request):
        if request.intent and demand.member.container.name in slotless:
            patch += init_containers.variables(demand, request.intent)
        elif by_variable:
            edits.warnings.append(f"{demand.member.label} {_AT_RISK}")
    warnings = [*request.warnings, *_warn_of_scheduler(pod.spec.scheduler_name, scheduler), *edits.warnings]
    warnings += (*gang_members.check(pod, kind, has_gpu=bool(request.intent)), *of_servers)
    warnings += _warn_of_replicas(request.intent, bare=kind == "Pod" and not pod.owner_kinds)
    if request.intent and policy.strategy and request.intent.strategy not in (None, policy.strategy):
        warnings.append(
            f"the pod's strategy {request.intent.strategy} is not used, "
            f"because policy {policy.name!r} sets {policy.strategy}"
        )
    return Decision(request.demands, request.intent, policy, patch, warnings, scheduler, attachable)


def decide_template(
    kind: str,
    pod: pods.Pod,
    namespace: str,
    policies: policy_set.PolicySet,
    largest_card: model_servers.LargestCard = lambda _: 0,
) -> Decision:
    """Decides for a workload's future pods. The API server validates its template before any pod exists."""
    decision = decide(pod, namespace, policies, kind=kind, largest_card=largest_card)
    for demand in decision.demands:
        stated = demand.member.container.limits
        rewrites = demand.reading.rewrites if demand.reading else {}
        if written := [f"{name}: {stated[name]}" for name in rewrites if _is_fraction(stated.get(name, 0))]:
            wanted = ", ".join(f"{name}: {text}" for name, text in rewrites.items() if text)
            raise refusals.Refusal(
                f"{demand.member.label}: Kubernetes takes only whole numbers in a {kind}, "
                f"not {', '.join(written)}; write {wanted}"
            )
    return decision


def _as_attach_pod(
    request: pod_request.Request, kind: str, attach: records.Attachment | None
) -> pod_request.Request:
    """Without `attach`, the target was not looked up, as in `gpuslice explain`."""
    if request.intent is None:
        ignored = f"annotation {names.ATTACH_TO} has no effect, because the pod requests no share of a card"
        return request._replace(warnings=[*request.warnings, ignored])
    if kind != "Pod":
        raise refusals.Refusal(
            f"annotation {names.ATTACH_TO} belongs on a bare Pod, not on a {kind}'s template"
        )
    if [demand.member.role for demand in request.demands if demand.asks] != ["container"]:
        raise refusals.Refusal(
            f"a pod with {names.ATTACH_TO} must request a share in exactly one container; use a pod for each"
        )
    if attach is None:
        unchecked = "this is an attach pod, and its target can be checked only in a cluster"
        return request._replace(warnings=[*request.warnings, unchecked])
    return request._replace(intent=msgspec.structs.replace(request.intent, attach=attach))


def _check_size(request: pod_request.Request, annotations: Mapping[str, str | None]) -> None:
    """A Binding may take a pod's annotations past Kubernetes' limit, which makes every later write fail."""
    if shares := sum(len(demand.asks) for demand in request.demands):
        most = objects.MOST_ANNOTATION_BYTES - min(_ROOM_PER_SHARE * (shares + 1), 160 * 2**10)
        if (size := objects.annotation_bytes(annotations)) > most:
            raise refusals.Refusal(
                f"the pod's annotations have {size} bytes, and this pod may have {most}, because gpuslice "
                "needs the rest of Kubernetes' 256 KiB for its placement; shorten them"
            )


def _is_fraction(quantity: object) -> bool:
    try:
        return units.parse_quantity(str(quantity).strip()).denominator > 1
    except units.QuantityError:
        return False


def _check_policy(
    intent: records.Intent, demands: Sequence[pod_request.ContainerRequest], policy: schema.PlacementPolicy
) -> None:
    if {intent.arrangement, policy.containers} == {"together", "apart"}:
        raise refusals.Refusal(
            f"the pod's containers are {intent.arrangement!r}, which contradicts policy {policy.name!r}: "
            f"it keeps them {policy.containers}; set the annotation {names.CONTAINERS} to 'any'"
        )
    for demand in demands:
        if demand.asks and (problem := limits.excess(demand.asks, policy)):
            raise refusals.Refusal(f"{demand.member.label} {problem}")


def _scheduler(pod: pods.Pod, request: pod_request.Request, settings: schema.Settings) -> str | None:
    named = pod.spec.scheduler_name
    if request.intent:
        return names.SCHEDULER
    # A copy of a GPU pod with the request taken out must not depend on our scheduler.
    was_ours = named == names.CLAIMS_SCHEDULER or (
        named == names.SCHEDULER and names.INTENT in pod.annotations
    )
    tool = dialects.SCHEDULERS.get(named or "")
    replaced = tool and (settings.dialects is None or tool in settings.dialects)
    return _DEFAULT_SCHEDULER if was_ours or replaced else named


def _set_resources(
    demand: pod_request.ContainerRequest, with_driver: bool, slotless: set[str]
) -> Iterator[patches.Operation]:
    rewrites = demand.reading.rewrites if demand.reading else {}
    slot = names.INIT_SLOT if demand.member.container.name in slotless else names.SLOT
    given = {slot: bool(demand.asks), names.DRIVER: with_driver and isolation.needs_driver(demand)}
    ours = {name: "1" if given.get(name) else None for name in names.NODE_RESOURCES}
    return patches.resources(demand.member, {**rewrites, **ours})


def _warn_of_replicas(intent: records.Intent | None, *, bare: bool) -> Iterator[str]:
    if bare and intent and intent.replicas != "any":
        yield f"annotation {names.REPLICAS} has no effect, because a pod without a controller has no replicas"


def _warn_of_scheduler(named: str | None, chosen: str | None) -> Iterator[str]:
    if named not in (*_NO_CHOICE, chosen, *names.SCHEDULERS):
        yield f"schedulerName {spelling.quote(named)} is replaced by {chosen}, as gpuslice assigns the cards"
