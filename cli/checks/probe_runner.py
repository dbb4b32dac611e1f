"""Runs the probe pods, and leaves none behind. One at a time, so that the smallest quota will do."""

import contextlib
import datetime
import secrets
import signal
from collections.abc import Iterator

from cli.checks import facts, node_groups, probe_results
from cli.hotplug import attach_pods
from gpuslice.k8s import kube

PATIENCE_SECONDS = 10.0  # with an obstacle: a scheduler or a kubelet may fail once and then succeed
_ENDING_SECONDS = 60.0
_STOPPING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}


def probe(api: kube.Client, known: facts.Facts, seconds: int) -> Iterator[facts.Finding]:
    groups = node_groups.groups(known)
    if not groups:
        yield facts.Finding("unknown", "there is no GPU node to probe", "mend the agents first")
    _sweep(api, known)
    for group in groups:
        if found := probe_results.beforehand(group, known):
            yield found._replace(text=f"{group.describe()}: {found.text}")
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
            found = facts.Finding("unknown", f"lost sight of the pod: {error}", "try again")
        finally:
            problem = _remove(api, f"{pods}/{name}") if may_exist else ""
    findings = [found._replace(text=f"{group.describe(node)}: {found.text}")]
    if problem:
        fix = f"`kubectl -n {known.probe_namespace} delete pod {name}`"
        findings.append(facts.Finding("warning", f"pod {name} may be left: {problem}", fix))
    return findings


def _follow(api: kube.Client, path: str, group: node_groups.Group, seconds: int) -> tuple[str, facts.Finding]:
    """The pod's node, and the verdict."""
    clear_at, found = 0.0, None
    for passed in attach_pods.ticks(seconds):
        pod = api.get(path)
        if found := probe_results.ended(group, pod):
            break
        events = _warnings(api, pod)
        if not (found := probe_results.obstacle(group, pod, events)):
            clear_at = passed
        elif passed - clear_at > PATIENCE_SECONDS:
            break
    return pod["spec"].get("nodeName", ""), found or probe_results.timed_out(pod, events, seconds)


def _warnings(api: kube.Client, pod: facts.Object) -> list[str]:
    """Only an Event tells why the pod has no sandbox."""
    query = {"fieldSelector": f"involvedObject.uid={pod['metadata']['uid']},type=Warning"}
    try:
        events = api.get(kube.namespaced(pod["metadata"]["namespace"], "events"), query)["items"]
    except kube.ApiError as error:
        return [f"its Events cannot be read: {error}"]
    return [each.get("message", "") for each in events]


def _remove(api: kube.Client, path: str) -> str:
    """Returns why the pod is not gone, if it is not."""
    try:
        with _uninterrupted():  # a second Ctrl-C ends only the wait
            api.delete(path)
        for _ in attach_pods.ticks(_ENDING_SECONDS):
            api.get(path)
    except kube.ApiError as error:
        return "" if error.status == 404 else str(error)
    return "it is deleted, and its kubelet has not ended it yet"


def _sweep(api: kube.Client, known: facts.Facts) -> None:
    """Deletes the pods of runs that were killed. Those of a run that goes on are within their deadline."""
    pods = kube.namespaced(known.probe_namespace, "pods")
    with contextlib.suppress(kube.ApiError):
        for pod in api.get(pods, {"labelSelector": node_groups.LABEL})["items"]:
            age = known.now - datetime.datetime.fromisoformat(pod["metadata"]["creationTimestamp"])
            if age.total_seconds() > pod["spec"].get("activeDeadlineSeconds", float("inf")):
                api.delete(f"{pods}/{pod['metadata']['name']}")


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPPING)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Each signal to stop unwinds the stack, as Ctrl-C does. One that is ignored, as by nohup, stays so."""
    fatal = [each for each in _STOPPING if signal.getsignal(each) == signal.SIG_DFL]
    for each in fatal:
        signal.signal(each, signal.default_int_handler)
    try:
        yield
    finally:
        for each in fatal:
            signal.signal(each, signal.SIG_DFL)
