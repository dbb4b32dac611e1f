"""Asks the agent to take a pod's attached cards back. Only it can see who has them open."""

import contextlib
import secrets

import click

from cli.hotplug import attach_pods
from gpuslice.api import attachments, names, objects, records
from gpuslice.k8s import informer, kube
from gpuslice.text import spelling


def detach(
    api: kube.Client, target: objects.Metadata, container: str | None, *, force: bool, seconds: float
) -> list[str]:
    """Returns once the shares are free, with a line for each holder."""
    query = {"labelSelector": f"{names.HOLDER}={target.uid}"}

    def listed() -> list[attach_pods.Holder]:
        found = informer.list_all(api, kube.namespaced(target.namespace, "pods"), attach_pods.Holder, query)
        return [
            each for each in found if (its := attachments.of(each)) and container in (None, its.container)
        ]

    if not (asked := listed()):
        raise click.ClickException(
            f"pod {target.name} has no card attached{f' to container {container}' * bool(container)}"
        )
    request = f"{'force ' * force}{secrets.token_hex(8)}"
    uids, left = {each.metadata.uid for each in asked}, asked
    try:
        for holder in asked:
            _ask(api, holder, request)
        for _ in attach_pods.ticks(seconds):
            if not (left := [each for each in listed() if each.metadata.uid in uids]):
                return [f"detached pod/{each.metadata.name} from {target.name}" for each in asked]
            _check_answers([attachments.state_of(each) for each in left], request)
        fix = "run `gpuslice doctor`, or raise --timeout"
        raise click.ClickException(f"gave up waiting for the agent of {left[0].spec.node_name}; {fix}")
    except BaseException:
        for holder in left:  # or an agent that comes back would still act on it
            with contextlib.suppress(kube.ApiError):
                api.annotate(kube.pod_path(holder.metadata), {names.DETACH: None}, uid=holder.metadata.uid)
        raise


def _ask(api: kube.Client, holder: attach_pods.Holder, request: str) -> None:
    try:
        api.annotate(kube.pod_path(holder.metadata), {names.DETACH: request}, uid=holder.metadata.uid)
    except kube.ApiError as error:
        if error.status != 404:
            raise
    if not holder.in_use:  # it has granted nothing
        api.delete_pod(holder.metadata)


def _check_answers(states: list[records.Attached], request: str) -> None:
    if failed := [each.problem for each in states if each.state == "failed" and each.answers == request]:
        raise click.ClickException(failed[0])
    if users := sorted(
        {(user.pid, user.name) for each in states if each.answers == request for user in each.users}
    ):
        who = spelling.listing([f"{name} (PID {pid})" for pid, name in users], len(users))
        raise click.ClickException(f"the card is in use by {who}; end that first, or pass --force")
