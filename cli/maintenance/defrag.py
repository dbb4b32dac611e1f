"""Asks the extender to move pods, and waits for its answer."""

import contextlib
from collections.abc import Iterator

import click
import msgspec

from cli.cluster import own_pods
from gpuslice.api import defrag_requests, objects
from gpuslice.k8s import kube


def ask(api: kube.Client, namespace: str, request: defrag_requests.Request) -> list[defrag_requests.Outcome]:
    config_maps = kube.namespaced(namespace, "configmaps")
    path = f"{config_maps}/{defrag_requests.NAME}"
    data = {defrag_requests.REQUEST: msgspec.json.encode(request).decode()}
    created = _create(api, config_maps, {"metadata": {"name": defrag_requests.NAME}, "data": data})
    try:
        for _ in own_pods.poll(defrag_requests.VALID_SECONDS):
            if (answer := defrag_requests.answer_in(api.read(path, objects.ConfigMap))) is not None:
                return answer
    finally:
        with contextlib.suppress(kube.ApiError):
            _delete(api, path, created)
    raise click.ClickException(
        f"the scheduler did not answer in {defrag_requests.VALID_SECONDS} s; run `gpuslice doctor`"
    )


def lines(outcome: defrag_requests.Outcome, *, dry_run: bool) -> Iterator[str]:
    if outcome.problem:
        yield f"Nothing is moved for {outcome.name}: {outcome.problem}"
        return
    yield f"{'Would make' if dry_run else 'Made'} room for {outcome.name}:"
    for move in outcome.moves:
        done, held = ("would be evicted", "would be") if dry_run else ("evicted", "is")
        place = f"{', '.join(move.to_cards)} of {move.to_node}"
        yield f"  {move.pod} {done} from {move.node}; {place} {held} held for its replacement"


def _create(api: kube.Client, config_maps: str, body: object) -> objects.Metadata:
    """One command at a time has the ConfigMap. One that stays was left by a command that was killed."""
    path, seen = f"{config_maps}/{defrag_requests.NAME}", dict[str, float]()
    for elapsed in own_pods.poll(2 * defrag_requests.VALID_SECONDS):
        with kube.ignoring(409):
            return msgspec.convert(api.create(config_maps, body), objects.Object).metadata
        if other := api.find(path, objects.ConfigMap):
            # A command that runs looks for its answer several times a second.
            patience = 2 if defrag_requests.ANSWER in other.data else defrag_requests.VALID_SECONDS
            if elapsed > seen.setdefault(other.metadata.resource_version, elapsed) + patience:
                _delete(api, path, other.metadata)
    raise click.ClickException("other `gpuslice defrag` commands keep the scheduler busy; try again")


def _delete(api: kube.Client, path: str, which: objects.Metadata) -> None:
    with kube.ignoring(404, 409):
        api.request("DELETE", path, {"preconditions": {"uid": which.uid}})
