"""Creates an attach pod, and returns once its card is usable. If that fails, the attach pod is deleted."""

import contextlib
import re

import click
import msgspec

from cli.cluster import fields, own_pods
from cli.hotplug import attach_pods
from gpuslice.api import attachments, names, objects, pod_allocations, reasons, records
from gpuslice.k8s import kube
from gpuslice.text import units

_SECOND_TRY_SECONDS = 2.5  # the scheduler may refuse once for a share that is just being freed
_NEXT_REASON = re.compile(r", (?=\d+ (?:node\(s\)|gpuslice:|Insufficient|Too many))")


def attach(
    api: kube.Client, namespace: str, manifest: attach_pods.Manifest, node: str, seconds: float
) -> list[str]:
    """Returns a line to print for each card."""
    try:
        created = msgspec.convert(api.create(kube.namespaced(namespace, "pods"), manifest), fields.Pod)
    except kube.ApiError as error:
        # The words of the webhook or the admission policy are clear without the API server's preamble.
        raise click.ClickException(re.split(r"denied (?:the )?request: ", str(error))[-1]) from error
    try:
        if not (target := attachments.of(created)):
            raise click.ClickException("gpuslice's webhook did not handle the request; run `gpuslice doctor`")
        return _describe(_wait_until_attached(api, created, node, seconds), target.container)
    except BaseException:
        with contextlib.suppress(kube.ApiError):
            api.delete_pod(created.metadata)
        raise


def _wait_until_attached(api: kube.Client, pod: fields.Pod, node: str, seconds: float) -> fields.Pod:
    refused_at = None
    for elapsed in own_pods.poll(seconds):
        pod = api.read(kube.pod_path(pod.metadata), fields.Pod)
        state = attachments.state_of(pod)
        if state.state == "attached":
            return pod
        if state.state or pod.finished or pod.metadata.deletion_timestamp:
            cause = state.problem or pod.status.message or f"attach pod {pod.metadata.name} ended; try again"
            raise click.ClickException(f"the card could not be attached: {cause}")
        if refusal := _refusal(pod):
            refused_at = elapsed if refused_at is None else refused_at
            if elapsed - refused_at > _SECOND_TRY_SECONDS:
                excluded = _excluded_card(api, node)
                raise click.ClickException(f"node {node} cannot provide this share: {refusal}{excluded}")
    awaited = f"the agent on node {node}" if pod.spec.node_name else "the scheduler"
    raise click.ClickException(f"{awaited} did not answer in {seconds:g} s; {own_pods.TIMEOUT_FIX}")


def _refusal(pod: fields.Pod) -> str:
    """Why the scheduler refuses the attach pod on its target's node, if it does."""
    if pod.spec.node_name or pod.status.nominated_node_name or names.NOMINATION in pod.metadata.annotations:
        return ""
    refusals = (condition for condition in pod.status.conditions if condition.reason == "Unschedulable")
    message = reasons.tidy("".join(refusal.message for refusal in refusals))
    causes = _NEXT_REASON.split(message.partition("available: ")[2].rstrip("."))
    # The scheduler also counts all the other nodes, which the pod's affinity rules out.
    kept = [re.sub(r"^\d+ (gpuslice: )?", "", cause) for cause in causes if "affinity" not in cause.lower()]
    return "; ".join(filter(None, kept)) or message


def _excluded_card(api: kube.Client, node: str) -> str:
    with contextlib.suppress(kube.ApiError, records.RecordError):
        annotations = api.read(f"/api/v1/nodes/{node}", objects.Object).metadata.annotations
        if cards := records.decode(records.Inventory, annotations.get(names.INVENTORY, "")).left_out:
            return f". gpuslice does not use the node's card {cards[0].uuid}: {cards[0].reason}"
    return ""


def _describe(pod: fields.Pod, container: str) -> list[str]:
    shares = [share for shares in pod_allocations.placement_of(pod).containers.values() for share in shares]
    return [
        f"Attached {units.format_mib(share.memory_mib)}{f' and {share.core}% of compute' * bool(share.core)} "
        f"of {share.uuid} to container {container} as {path} (attach pod {pod.metadata.name})."
        for share, path in zip(shares, attachments.state_of(pod).devices, strict=True)
    ]
