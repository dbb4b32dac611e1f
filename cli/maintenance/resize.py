"""Asks for another size with an annotation, and waits for the extender's answer."""

import contextlib
import math
import secrets

import click

from cli.cluster import own_pods
from gpuslice.api import attachments, names, objects, pod_allocations, records
from gpuslice.k8s import kube
from gpuslice.text import spelling, units


def mib_of(text: str) -> int:
    try:
        size = units.parse_quantity(units.size_as_quantity(text.strip()))
    except units.QuantityError:
        size = None
    if size is None or not text.strip()[-1].isalpha() or not units.MIB <= size <= records.MAX_MIB * units.MIB:
        raise click.BadParameter(
            f"{spelling.quote(text)} is not a size; write one with its unit, such as 16Gi",
            param_hint="--memory",
        )
    return math.ceil(size / units.MIB)


def resize(api: kube.Client, pod: objects.Pod, container: str | None, memory_mib: int, seconds: float) -> str:
    """Returns a line to print."""
    path, uid = kube.pod_path(pod.metadata), pod.metadata.uid
    request = records.Resize(secrets.token_hex(8), _container(pod, container), memory_mib)
    before = _size(pod, request.container)
    api.annotate(path, {names.RESIZE: records.encode(request)}, uid=uid)
    try:
        for _ in own_pods.poll(seconds):
            pod = api.read(path, objects.Pod)
            if pod.record(records.Resize) != request:
                break
    finally:
        pod = _withdraw(api, path, request) or pod
    answer = pod.record(records.Resized)
    if not (answer and answer.answers == request.id):
        raise click.ClickException(f"the scheduler did not answer in {seconds:g} s; {own_pods.TIMEOUT_FIX}")
    if answer.problem:
        raise click.ClickException(f"pod {pod.metadata.name} keeps its size: {answer.problem}")
    return (
        f"Resized container {request.container} of pod {pod.metadata.name} from {before} to "
        f"{_size(pod, request.container)}. Its variables keep the size that it was started with."
    )


def _withdraw(api: kube.Client, path: str, request: records.Resize) -> objects.Pod | None:
    """Or a scheduler that comes back would still act on it. Returns the pod, which may have an answer."""
    with contextlib.suppress(kube.ApiError):
        while (pod := api.read(path, objects.Pod)).record(records.Resize) == request:
            with kube.ignoring(409):
                api.annotate_unchanged(path, pod.metadata, {names.RESIZE: None})
        return pod
    return None


def _container(pod: objects.Pod, named: str | None) -> str:
    name = pod.metadata.name
    if attachments.of(pod) or not (running := pod_allocations.stages(pod.spec)[-1]):
        raise click.ClickException(
            f"pod {name} has no share of its own; change an attached one with `attach` and `detach`"
        )
    if pod.status.phase != "Running" or pod.metadata.deletion_timestamp:
        raise click.ClickException(f"pod {name} is not running; change its request, and create it again")
    if named not in running and (named or len(running) > 1):
        raise click.BadParameter(
            f"name one of the containers of pod {name} that have a share: {', '.join(running)}",
            param_hint="--container",
        )
    return named or running[0]


def _size(pod: objects.Pod, container: str) -> str:
    shares = pod_allocations.placement_of(pod).containers[container]
    return units.format_mib(sum(share.memory_mib for share in shares))
