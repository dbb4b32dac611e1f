"""Finds the pods in a YAML or JSON file, and fills them in as the API server would before admission."""

import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jsonpatch
import msgspec

from gpuslice.api import objects
from gpuslice.dra import device_requests, resource_claims
from gpuslice.text import spelling, yaml_reader
from policies.api import policy_set
from webhook.kueue import miscounts
from webhook.model import pod_templates, pods
from webhook.mutate import admission, claim_objects, claim_pods
from webhook.offline import custom_resources
from webhook.parse import misplaced

_RESOURCE_FIELDS = {"limits", "requests", "claims"}
_CLAIM_FIELDS = (
    ("name", "exactly", "firstAvailable"),
    ("deviceClassName", "count", "capacity", "selectors", "allocationMode", "adminAccess", "tolerations"),
    ("requests",),
)
_PATH_TO_POD = {"Pod": (), **pod_templates.PATH_TO_TEMPLATE}


class FoundPod(NamedTuple):
    """A pod, and the object that it is or comes from."""

    kind: str
    name: str
    namespace: str
    body: dict[str, Any]
    pod: pods.Pod
    path: str = ""  # to the pod, in an object of another project
    warnings: tuple[str, ...] = ()
    queued: str | None = None  # what Kueue reads of the object

    def __str__(self) -> str:
        return f"{self.kind} {self.namespace}/{self.name}" + f" at {self.path}" * bool(self.path)


class FoundClaim(NamedTuple):
    """A ResourceClaim or a template."""

    kind: str
    name: str
    namespace: str
    body: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.kind} {self.namespace}/{self.name}"

    def requests(self) -> dict[str, device_requests.Request]:
        """None if it is another driver's. Raises `Refusal`."""
        return claim_objects.check(self.kind, self.body)


def find_claims(content: bytes, source: str) -> list[FoundClaim]:
    found = []
    for item in _objects(content, source):
        if (kind := str(item.get("kind"))) not in claim_objects.KINDS:
            continue
        try:
            owner = msgspec.convert(item.get("metadata", {}), pods.Metadata)
            claim = claim_objects.claim_in(kind, item)
        except msgspec.ValidationError as error:
            raise yaml_reader.DocumentError(
                source, None, f"not a valid {kind}: {error}; check the indentation"
            ) from error
        devices = (
            (item if kind == claim_objects.CLAIM else item.get("spec", {})).get("spec", {}).get("devices", {})
        )
        _check_claim_fields(devices, f"{kind} {owner.name!r}", source)
        if not claim.spec.devices.requests:
            where = "spec.devices.requests" if kind == claim_objects.CLAIM else "spec.spec.devices.requests"
            raise yaml_reader.DocumentError(
                source, None, f"{kind} {owner.name!r} has no requests; add {where}"
            )
        found.append(FoundClaim(kind, owner.name or "", owner.namespace or "default", item))
    return found


def _check_claim_fields(devices: dict[str, Any], about: str, source: str) -> None:
    """kubectl refuses a misplaced `capacity`, and here it would read as a whole card."""
    for request in devices.get("requests", ()):
        exactly = request.get("exactly", {})
        places = {"the request": request, "exactly": exactly, "capacity": exactly.get("capacity", {})}
        for (place, fields), known in zip(places.items(), _CLAIM_FIELDS, strict=True):
            for key in sorted(fields.keys() - known):
                problem = f"{about}: {place} has no field {key!r}; {spelling.advice(key, known)}"
                raise yaml_reader.DocumentError(source, None, problem)


def find(content: bytes, source: str) -> list[FoundPod]:
    """Objects without a pod, such as Services, are skipped."""
    found = []
    for item in _objects(content, source):
        if _has_pod(item, source):
            found.append(_found_pod(item, source))
        elif _is_custom(item):
            found += _pods_of_custom(item, source)
    if not found and not find_claims(content, source):
        problem = f"it holds no pod; give an object with containers, such as a {', '.join(_PATH_TO_POD)}"
        raise yaml_reader.DocumentError(source, None, problem)
    return found


def of_object(item: dict[str, Any]) -> FoundPod:
    """The pod of a Pod or of one of Kubernetes' own workloads."""
    return _found_pod(_plain(item), "the cluster")


def namespace_labels(content: bytes, source: str) -> dict[str, dict[str, str]]:
    """The labels of the Namespace objects in a file."""
    items = [item for item in _objects(content, source) if item.get("kind") == "Namespace"]
    try:
        found = [msgspec.convert(item.get("metadata", {}), pods.Metadata) for item in items]
    except msgspec.ValidationError as error:
        problem = f"not a valid Namespace: {error}; put the values of labels in quotes"
        raise yaml_reader.DocumentError(source, None, problem) from error
    return {metadata.name: metadata.labels or {} for metadata in found if metadata.name}


def decide(
    subject: FoundPod, policies: policy_set.PolicySet, claims: Sequence[FoundClaim] = ()
) -> admission.Decision:
    def look_up(entry: objects.PodClaim) -> resource_claims.Claim | None:
        named = {
            (claim_objects.CLAIM, entry.resource_claim_name),
            (claim_objects.TEMPLATE, entry.resource_claim_template_name),
        }
        found = (
            its for its in claims if (its.kind, its.name) in named and its.namespace == subject.namespace
        )
        return next((claim_objects.claim_in(its.kind, its.body) for its in found), None)

    claimed = claim_pods.prepare(subject.body, look_up, stored=False)
    if subject.kind == "Pod" or subject.path:  # Kubernetes does not check another project's templates
        decision = admission.decide(claimed.pod, subject.namespace, policies, allocates=claimed.allocates)
    else:
        decision = admission.decide_template(subject.kind, claimed.pod, subject.namespace, policies)
    decision = claimed.completed(decision)
    miscounted = miscounts.warnings(subject.pod, decision, policies.settings, subject.queued)
    return decision._replace(warnings=[*subject.warnings, *decision.warnings, *miscounted])


def admitted(subject: FoundPod, decision: admission.Decision) -> Any:
    return jsonpatch.apply_patch(subject.body, decision.patch)


def _objects(content: bytes, source: str) -> list[dict[str, Any]]:
    return [item for document in yaml_reader.load(content, source) for item in _items(_plain(document))]


def _pods_of_custom(item: dict[str, Any], source: str) -> Iterator[FoundPod]:
    """What only looks like a pod, such as a pattern in a policy, is an error only if it names a GPU."""
    for path, template in custom_resources.templates(item):
        try:
            yield _found_pod(item, source, path, template)
        except yaml_reader.DocumentError:
            if "gpu" in str(template):
                raise


def _is_custom(item: dict[str, Any]) -> bool:
    """Whether it is of another project's kind, which may be called Job too."""
    return "." in str(item.get("apiVersion", "")).partition("/")[0]


def _has_pod(item: dict[str, Any], source: str) -> bool:
    """A typo in `kind` is an error, since skipping the object would hide its pod."""
    kind = str(item.get("kind", ""))
    if _is_custom(item):
        return False
    if kind in _PATH_TO_POD:
        return True
    meant = spelling.nearest(unicodedata.normalize("NFKC", kind).strip(" ."), (*_PATH_TO_POD, "List"), 0.85)
    if meant or not kind:
        fix = f"did you mean {meant!r}?" if meant else "add one, such as `kind: Pod`"
        raise yaml_reader.DocumentError(source, None, f"an object has the kind {spelling.quote(kind)}; {fix}")
    return False


def _plain(value: Any) -> Any:
    """JSON's types only, without empty fields, and with no two places sharing a YAML anchor's value."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value if isinstance(value, str | int | float | None) else str(value)


def _items(document: Any) -> Iterator[dict[str, Any]]:
    if isinstance(document, list):
        for item in document:
            yield from _items(item)
    elif isinstance(document, dict) and str(document.get("kind")).endswith("List"):
        yield from _items(document.get("items"))
    elif isinstance(document, dict):
        yield document


def _found_pod(
    item: dict[str, Any], source: str, path: str = "", template: dict[str, Any] | None = None
) -> FoundPod:
    kind = str(item.get("kind"))
    try:
        owner = msgspec.convert(item.get("metadata", {}), pods.Metadata)
        name, namespace = owner.name or owner.generate_name or "", owner.namespace or "default"
        is_pod = kind == "Pod" and not template
        body = (
            item
            if is_pod
            else _from_template(template or pod_templates.template(kind, item), name, namespace)
        )
        if not msgspec.convert(body, pods.Pod).spec.containers:
            where = ".".join((*_PATH_TO_POD[kind], "spec", "containers"))
            raise yaml_reader.DocumentError(source, None, f"{kind} {name!r} has no containers; add {where}")
    except msgspec.ValidationError as error:
        problem = f"not a valid {kind}: {error}; check the indentation, and quote numbers where text belongs"
        raise yaml_reader.DocumentError(source, None, problem) from error
    _check_places(body["spec"], f"{kind} {name!r}", source)
    for container in (*body["spec"].get("initContainers", ()), *body["spec"]["containers"]):
        for key in container.get("resources", {}).keys() - _RESOURCE_FIELDS:
            where = f"{kind} {name!r}, container {spelling.quote(container.get('name'))}"
            fix = "put it under limits" if "/" in key else spelling.advice(key, sorted(_RESOURCE_FIELDS))
            raise yaml_reader.DocumentError(source, None, f"{where}: resources has no field {key!r}; {fix}")
        _default_resources(container.get("resources", {}))
    pod = msgspec.convert(body, pods.Pod)
    warnings = () if is_pod or template else tuple(misplaced.on_workload(kind, owner, pod))
    return FoundPod(kind, name, namespace, body, pod, path, warnings, miscounts.queued_as(kind, item))


def _check_places(spec: dict[str, Any], about: str, source: str) -> None:
    """kubectl refuses an unknown field, but a chart or an operator may drop it, and the GPU with it."""
    resources = spec.get("resources")
    places = {
        "the pod's spec": spec,
        "the pod's spec.resources": resources if isinstance(resources, dict) else {},
        **{
            f"container {spelling.quote(container.get('name'))}": container
            for container in spec["containers"]
        },
    }
    for place, fields in places.items():
        amounts = (fields.get(side) for side in ("limits", "requests"))
        for name in (name for side in amounts if isinstance(side, dict) for name in side if "/" in name):
            problem = (
                f"{about}: {name} stands directly in {place}; put it under a container's resources.limits"
            )
            raise yaml_reader.DocumentError(source, None, problem)


def _from_template(template: dict[str, Any], name: str, namespace: str) -> dict[str, Any]:
    metadata = msgspec.convert(template.get("metadata", {}), dict[str, Any])
    inherited = {key: metadata[key] for key in ("labels", "annotations") if key in metadata}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"generateName": f"{name}-", "namespace": namespace, **inherited},
        "spec": template.get("spec", {}),
    }


def _default_resources(resources: dict[str, Any]) -> None:
    """Quantities become text, and a limit without a request is its own request."""
    if resources.get("limits"):
        resources["requests"] = resources["limits"] | resources.get("requests", {})
    for side in resources.keys() & {"limits", "requests"}:
        resources[side] = {name: str(quantity) for name, quantity in resources[side].items()}
