"""Runs the probe pods one at a time, so that they fit the smallest quota, and deletes them afterwards."""

import contextlib
import datetime
import secrets
import signal
from collections.abc import Iterator

from cli.checks import facts, node_groups, probe_results
from cli.cluster import own_pods
from gpuslice.k8s import kube

_OBSTACLE_SECONDS = 10.0  # a scheduler or a kubelet may fail once and then succeed
_DELETION_SECONDS = 60.0
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}


def probe(api: kube.Client, known: facts.Facts, seconds: int) -> Iterator[facts.Finding]:
    groups = node_groups.groups(known)
    if not groups:
        yield facts.unknown("There is no GPU node to probe.", facts.FIX_AGENTS)
    _delete_leftovers(api, known)
    for group in groups:
        if found := probe_results.reason_to_skip(group, known):
            yield group.label(found)
            continue
        findings = _run(api, known, group, seconds)
        yield from findings
        attaching = [node for node in group.nodes if node.inventory.attaches]
        if attaching and findings[0].level in ("ok", "warning"):
            yield from _run(api, known, node_groups.Group(group.kind, attaching, attachable=True), seconds)


def _run(api: kube.Client, known: facts.Facts, group: node_groups.Group, seconds: int) -> list[facts.Finding]:
    # Named here, so that it can be deleted even if the answer to its creation never comes.
    name = f"gpuslice-probe-{secrets.token_hex(4)}"
    pods, node, may_exist = kube.namespaced(known.probe_namespace, "pods"), "", True
    with _interruptible():
        try:
            try:
                with _uninterrupted():  # or the deletion could overtake it
                    api.create(pods, node_groups.manifest(group, name, seconds))
            except kube.ApiError as error:
                may_exist, found = not error.definite, probe_results.refused(str(error), known)
            else:
                node, found = _follow(api, f"{pods}/{name}", group, seconds)
        except kube.ApiError as error:
            found = facts.unknown(f"The probe pod could not be read: {error}", facts.RETRY)
        finally:
            problem = _remove(api, f"{pods}/{name}") if may_exist else ""
    findings = [group.label(found, node)]
    if problem:
        fix = f"Run `kubectl -n {known.probe_namespace} delete pod {name}`."
        findings.append(facts.warning(f"The probe pod {name} may still exist: {problem}", fix))
    return findings


def _follow(api: kube.Client, path: str, group: node_groups.Group, seconds: int) -> tuple[str, facts.Finding]:
    """Waits for the pod, and returns its node and the finding."""
    clear_at, found = 0.0, None
    for elapsed in own_pods.poll(seconds):
        pod = api.get(path)
        if found := probe_results.ended(group, pod):
            break
        events = _warnings(api, pod)
        if not (found := probe_results.obstacle(group, pod, events)):
            clear_at = elapsed
        elif elapsed - clear_at > _OBSTACLE_SECONDS:
            break
    return pod["spec"].get("nodeName", ""), found or probe_results.timed_out(pod, events, seconds)


def _warnings(api: kube.Client, pod: facts.Object) -> list[str]:
    """Only an Event tells why the pod has no sandbox."""
    query = {"fieldSelector": f"involvedObject.uid={pod['metadata']['uid']},type=Warning"}
    try:
        events = api.get(kube.namespaced(pod["metadata"]["namespace"], "events"), query)["items"]
    except kube.ApiError as error:
        return [f"its Events cannot be read: {error}"]
    return [event.get("message", "") for event in events]


def _remove(api: kube.Client, path: str) -> str:
    """Returns why the pod is not gone, if it is not."""
    try:
        with _uninterrupted():  # a second Ctrl-C ends only the wait
            api.delete(path)
        for _ in own_pods.poll(_DELETION_SECONDS):
            api.get(path)
    except kube.ApiError as error:
        return "" if error.status == 404 else str(error)
    return "it was deleted, but its kubelet has not stopped it yet"


def _delete_leftovers(api: kube.Client, known: facts.Facts) -> None:
    """Deletes the pods of earlier runs that were killed. A run that is still going is within its deadline."""
    pods = kube.namespaced(known.probe_namespace, "pods")
    with contextlib.suppress(kube.ApiError):
        for pod in api.get(pods, {"labelSelector": node_groups.LABEL})["items"]:
            age = known.now - datetime.datetime.fromisoformat(pod["metadata"]["creationTimestamp"])
            if age.total_seconds() > pod["spec"].get("activeDeadlineSeconds", float("inf")):
                api.delete(f"{pods}/{pod['metadata']['name']}")


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Makes every stop signal raise KeyboardInterrupt, unless it is ignored, as under nohup."""
    fatal = [number for number in _STOP_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
