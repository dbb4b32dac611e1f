"""Asks the agent to take back a pod's attached cards, since only it can see which processes use them."""

import contextlib
import secrets

import click

from cli.cluster import own_pods
from gpuslice.api import attachments, names, objects, records
from gpuslice.k8s import informer, kube
from gpuslice.text import spelling


def detach(
    api: kube.Client, target: objects.Metadata, container: str | None, *, force: bool, seconds: float
) -> list[str]:
    """Returns once the shares are free, with a line to print for each attach pod."""
    query = {"labelSelector": f"{names.HOLDER}={target.uid}"}

    def attach_pods() -> list[objects.Pod]:
        pods = informer.list_all(api, kube.namespaced(target.namespace, "pods"), objects.Pod, query)
        return [pod for pod in pods if (to := attachments.of(pod)) and container in (None, to.container)]

    if not (chosen := attach_pods()):
        where = f" to container {container}" if container else ""
        raise click.ClickException(f"pod {target.name} has no card attached{where}, so none can be detached")
    request = f"{'force ' * force}{secrets.token_hex(8)}"
    by_uid, remaining = {pod.metadata.uid: pod.metadata.name for pod in chosen}, chosen
    try:
        for pod in chosen:
            _send(api, pod, request)
        for _ in own_pods.poll(seconds):
            if not (remaining := [pod for pod in attach_pods() if pod.metadata.uid in by_uid]):
                return [
                    f"Detached a share from {target.name} (attach pod {name})." for name in by_uid.values()
                ]
            _raise_if_refused([attachments.state_of(pod) for pod in remaining], request)
        agent = f"the agent on node {remaining[0].spec.node_name}"
        raise click.ClickException(f"{agent} did not answer in {seconds:g} s; {own_pods.TIMEOUT_FIX}")
    except BaseException:
        for pod in remaining:  # or an agent that comes back would still act on the request
            with contextlib.suppress(kube.ApiError):
                api.annotate(kube.pod_path(pod.metadata), {names.DETACH: None}, uid=pod.metadata.uid)
        raise


def _send(api: kube.Client, pod: objects.Pod, request: str) -> None:
    with kube.ignoring(404):
        api.annotate(kube.pod_path(pod.metadata), {names.DETACH: request}, uid=pod.metadata.uid)
    if not pod.in_use:  # the agent has attached nothing for it
        api.delete_pod(pod.metadata)


def _raise_if_refused(states: list[records.Attached], request: str) -> None:
    answers = [state for state in states if state.answers == request]
    if problems := [answer.problem for answer in answers if answer.state == "failed"]:
        raise click.ClickException(f"the card could not be detached: {problems[0]}")
    if users := sorted({(user.pid, user.name) for answer in answers for user in answer.users}):
        who = spelling.listing([f"{name} (PID {pid})" for pid, name in users], len(users))
        fix = "stop those processes and try again, or add --force to kill them"
        raise click.ClickException(f"the card is in use by {who}; {fix}")
