"""What the command line uses of the webhook. It imports no other module of this package."""

import pathlib
from collections.abc import Mapping
from typing import Any

import jsonpatch
import msgspec

from gpuslice.api import attachments, names, objects
from policies.api import policy_set
from webhook import dialects
from webhook.dialects import builtin, declarations
from webhook.kueue import transformations
from webhook.model import pods, refusals
from webhook.mutate import admission
from webhook.offline import describe
from webhook.offline import manifests as manifests
from webhook.parse import (
    container_request,
    native_resources,
    original_request,
    other_tools,
    requested_amounts,
)

Refusal = refusals.Refusal
Role = declarations.Role
Amounts = requested_amounts.Totals
RESOURCES = native_resources.RESOURCES

per_card = requested_amounts.to_asks
to_resources = native_resources.resources
same_quantity = native_resources.same
describe_decision = describe.describe
describe_requests = describe.describe_requests
describe_intent = describe.describe_intent
describe_policy = describe.describe_policy
kueue_configuration = transformations.configuration


def serve(kubeconfig: pathlib.Path | None, **options: Any) -> None:
    """Runs the webhook, with the options of `webhook.serve.main.run`."""
    from certs import controller
    from gpuslice.k8s import kube
    from gpuslice.server import logs
    from webhook.serve import main  # Flask is slow to load, and no other command needs it.

    logs.configure("webhook")
    if options["self_signed"]:
        # With a client of its own, since the server forks and must not inherit open connections.
        issuer = controller.Controller(kube.connect(kubeconfig), options["namespace"], options["tls_dir"])
        issuer.wait_for_files()
    main.run(api=kube.connect(kubeconfig), **options)


def admit_again(body: Mapping[str, Any], policies: policy_set.PolicySet) -> dict[str, Any]:
    """A stored pod as it would be stored if it were created again. Raises `Refusal`."""
    stored = msgspec.convert(body, objects.Pod)
    spec = {key: value for key, value in body["spec"].items() if key != "nodeName"}
    copy = {"metadata": body["metadata"], "spec": spec}

    decision = admission.decide(
        msgspec.convert(copy, pods.Pod),
        stored.metadata.namespace,
        policies,
        attach=attachments.of(stored),
        attaching=any(names.DRIVER in container.resources.limits for container in stored.spec.all_containers),
    )
    return dict(jsonpatch.apply_patch(copy, decision.patch))


def amounts_of(container: objects.Container) -> Amounts | None:
    """What an admitted container requests in gpuslice's own resources, with implied amounts filled in."""
    request = native_resources.read(msgspec.convert(msgspec.to_builtins(container), pods.Container))
    return requested_amounts.with_implied_amounts(request.totals) if request else None


def original_request_of(pod: objects.Object) -> original_request.Record:
    """The annotations and resources that the pod's author wrote, before admission translated them."""
    return original_request.decode(pod.metadata.annotations.get(names.ASKED))


def request_to_other_tool(pod: pods.Pod, policies: policy_set.PolicySet) -> list[str]:
    """The names by which a pod that is not written for gpuslice asks for a GPU."""
    enabled = dialects.enabled(policies.settings)
    return [] if other_tools.is_ours(pod) else other_tools.request_of(pod, enabled)


def tool_of(resource: str, policies: policy_set.PolicySet) -> declarations.Dialect | None:
    return dialects.enabled(policies.settings).dialect_of(resource)


def is_nvidia_resource(resource: str) -> bool:
    """Whether NVIDIA's device plugin serves this resource."""
    return bool(container_request.NVIDIA_PLUGIN.fullmatch(resource))


def synonyms(annotation: str) -> set[str]:
    """One of gpuslice's annotations, and those of other tools that mean the same."""
    choices = (choice for dialect in builtin.ALL for choice in dialect.choices.items())
    return {annotation, *(theirs for theirs, ours in choices if ours == annotation)}
