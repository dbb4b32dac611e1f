"""Creates a holder, and returns once its card is usable. If that fails, no holder is left."""

import contextlib
import re

import click
import msgspec

from cli.hotplug import attach_pods
from gpuslice.api import attachments, names, objects, pod_allocations, reasons, records
from gpuslice.k8s import kube
from gpuslice.text import units

_SECOND_TRY_SECONDS = 2.5  # the scheduler may refuse once for a share that is just being freed


def attach(
    api: kube.Client, namespace: str, manifest: attach_pods.Manifest, node: str, seconds: float
) -> list[str]:
    """A line for each card."""
    try:
        created = msgspec.convert(
            api.create(kube.namespaced(namespace, "pods"), manifest), attach_pods.Holder
        )
    except kube.ApiError as error:
        # What the webhook or the admission policy says is the whole of it.
        raise click.ClickException(re.split(r"denied (?:the )?request: ", str(error))[-1]) from error
    try:
        return _lines(_attached(api, created, node, seconds))
    except BaseException:
        with contextlib.suppress(kube.ApiError):
            api.delete_pod(created.metadata)
        raise


def _attached(api: kube.Client, created: attach_pods.Holder, node: str, seconds: float) -> attach_pods.Holder:
    if not attachments.of(created):
        raise click.ClickException("gpuslice's webhook did not make it a holder; run `gpuslice doctor`")
    holder, refused_at = created, None
    for passed in attach_pods.ticks(seconds):
        holder = api.read(kube.pod_path(created.metadata), attach_pods.Holder)
        state = attachments.state_of(holder)
        if state.state == "attached":
            return holder
        if state.state or holder.finished or holder.metadata.deletion_timestamp:
            raise click.ClickException(state.problem or holder.status.message or "the holder has ended")
        if refusal := _refusal(holder):
            refused_at = passed if refused_at is None else refused_at
            if passed - refused_at > _SECOND_TRY_SECONDS:
                raise click.ClickException(f"no share on node {node}: {refusal}{_left_out(api, node)}")
    awaited = f"the agent of {node}" if holder.spec.node_name else "the scheduler"
    raise click.ClickException(f"gave up waiting for {awaited}; run `gpuslice doctor`, or raise --timeout")


def _refusal(holder: attach_pods.Holder) -> str:
    if (
        holder.spec.node_name
        or holder.status.nominated_node_name
        or names.NOMINATION in holder.metadata.annotations
    ):
        return ""
    said = reasons.tidy(
        "".join(each.message for each in holder.status.conditions if each.reason == "Unschedulable")
    )
    # The scheduler also counts the nodes that the pin rules out.
    parts = re.split(
        r", (?=\d+ (?:node\(s\)|gpuslice:|Insufficient|Too many))",
        said.partition("available: ")[2].rstrip("."),
    )
    kept = [re.sub(r"^\d+ (gpuslice: )?", "", each) for each in parts if "affinity" not in each.lower()]
    return "; ".join(filter(None, kept)) or said


def _left_out(api: kube.Client, node: str) -> str:
    with contextlib.suppress(kube.ApiError, records.RecordError):
        annotations = api.read(f"/api/v1/nodes/{node}", objects.Object).metadata.annotations
        if cards := records.decode(records.Inventory, annotations.get(names.INVENTORY, "")).left_out:
            return f". Its card {cards[0].uuid} is not gpuslice's: {cards[0].reason}"
    return ""


def _lines(holder: attach_pods.Holder) -> list[str]:
    attachment = attachments.of(holder)
    assert attachment
    shares = [share for each in pod_allocations.placement_of(holder).containers.values() for share in each]
    return [
        f"attached {units.format_mib(share.memory_mib)}{f' and {share.core}% of compute' * bool(share.core)} "
        f"of {share.uuid} to container {attachment.container} as {path}, held by pod/{holder.metadata.name}"
        for share, path in zip(shares, attachments.state_of(holder).devices, strict=True)
    ]
