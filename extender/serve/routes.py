"""The scheduler's extender protocol over HTTP."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

import flask
import msgspec
from werkzeug import exceptions

from extender.framework import pod_requests
from extender.scheduler import cycle
from extender.serve import main, metrics, refusal_details
from gpuslice.api import objects
from gpuslice.k8s import kube
from gpuslice.server import worker

T = TypeVar("T")

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 16 * 2**20
_UNREADABLE = (msgspec.DecodeError, RecursionError, UnicodeError)


class _Candidates(msgspec.Struct, rename="pascal"):
    pod: objects.Pod
    node_names: list[str]  # absent unless the scheduler's configuration has nodeCacheCapable


class _Victim(msgspec.Struct):
    uid: str = msgspec.field(name="UID")


class _Victims(msgspec.Struct, rename="pascal"):
    pods: list[_Victim] | None = None
    violations: int = msgspec.field(default=0, name="NumPDBViolations")


class _Preemption(msgspec.Struct, rename="pascal"):
    pod: objects.Pod
    node_name_to_meta_victims: dict[str, _Victims]


class _Binding(msgspec.Struct, rename="pascal"):
    node: str
    pod_uid: str = msgspec.field(name="PodUID")
    pod_namespace: str = ""
    pod_name: str = ""


def create_app(extender: main.Service) -> flask.Flask:
    app = flask.Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = MAX_BODY_BYTES

    details = refusal_details.Details(extender.scheduler)

    def filter_nodes(asked: _Candidates, query: str) -> object:
        with metrics.FILTER.time():
            try:
                request = _resolve(extender, asked.pod)
            except exceptions.ServiceUnavailable as error:
                return {"Error": error.description}
            if asked.pod.spec.has_our_claims and (obstacle := extender.claim_obstacle(asked.pod)):
                extender.scheduler.stop_waiting(asked.pod.metadata.uid)
                return _verdict([], dict.fromkeys(asked.node_names, obstacle))
            nodes, refused = extender.scheduler.filter(asked.pod, asked.node_names, time.monotonic(), request)
            if not nodes:
                extender.preemptor.consider(asked.pod, asked.node_names)
            if refused and "detail=true" in query.split("&"):
                details.add(asked.pod, refused, request)
            return _verdict(nodes, refused)

    def bind(asked: _Binding, _query: str) -> object:
        start = time.perf_counter()
        problem = _bind(extender, asked)
        (metrics.NOT_BOUND if problem else metrics.BOUND).observe(time.perf_counter() - start)
        return {"Error": problem} if problem else {}

    _add_plain_route(app, "/filter", _Candidates, filter_nodes)
    _add_plain_route(app, "/bind", _Binding, bind)

    @app.post("/prioritize")
    def prioritize() -> flask.Response:
        with metrics.PRIORITIZE.time():
            asked = _body(_Candidates)
            scores = extender.scheduler.prioritize(asked.pod, asked.node_names, _resolve(extender, asked.pod))
            return _reply(
                [{"Host": node, "Score": n} for node, n in zip(asked.node_names, scores, strict=True)]
            )

    @app.post("/preempt")
    def preempt() -> flask.Response:
        return _reply({"NodeNameToMetaVictims": _amended(extender, _body(_Preemption))})

    app.register_error_handler(exceptions.HTTPException, _error)
    return app


def _add_plain_route(app: flask.Flask, path: str, kind: type[T], answer: Callable[[T, str], object]) -> None:
    """For the calls that each pod makes. Flask gets only those that the worker does not answer itself."""
    decoder = msgspec.json.Decoder(kind)

    def plainly(body: bytes, query: str) -> bytes | None:
        try:
            asked = decoder.decode(body)
        except _UNREADABLE:
            return None
        return msgspec.json.encode(answer(asked, query))

    def view() -> flask.Response:
        return _reply(answer(_body(kind), flask.request.query_string.decode(errors="replace")))

    app.extensions.setdefault(worker.PLAIN_HANDLERS, {})[path] = plainly
    app.add_url_rule(path, answer.__name__, view, methods=["POST"])


def _verdict(nodes: list[str], refused: dict[str, str]) -> dict[str, object]:
    texts = {why: f"gpuslice: {why}" for why in set(refused.values())}
    failed = {node: texts[why] for node, why in refused.items()}
    return {"NodeNames": nodes, "FailedAndUnresolvableNodes": failed}


def _resolve(extender: main.Service, pod: objects.Pod) -> pod_requests.Request | None:
    """Resolves the pod's policy, and does all waiting on the API server before the scheduler is asked.

    None for a pod that cannot be placed, for which the scheduler gives the reason.
    """
    if problem := extender.behind():  # kube-scheduler ignores our readiness probe
        raise exceptions.ServiceUnavailable(problem)
    try:
        return extender.scheduler.resolve(pod)
    except pod_requests.UnknownNamespace as error:
        if problem := extender.fetch_namespace(pod.metadata.namespace):
            raise exceptions.ServiceUnavailable(problem) from error
    except pod_requests.Unplaceable:
        pass
    return None


def _bind(extender: main.Service, asked: _Binding) -> str | None:
    """Why the pod was not bound, or None."""
    if reason := extender.behind():
        return reason
    try:
        extender.bind(asked.pod_uid, asked.node, asked.pod_namespace, asked.pod_name)
    except cycle.Refusal as refusal:
        return f"gpuslice: {refusal}"
    return None


def _amended(extender: main.Service, asked: _Preemption) -> dict[str, _Victims]:
    _resolve(extender, asked.pod)
    # The scheduler deletes its victims without asking the budgets, so a node that would break one is out.
    proposed = {
        node: [victim.uid for victim in victims.pods]
        for node, victims in asked.node_name_to_meta_victims.items()
        if victims.pods and not victims.violations
    }
    try:
        amended = extender.preemptor.amend(asked.pod, proposed)
    except kube.ApiError as error:
        raise exceptions.ServiceUnavailable(str(error)) from error
    return {node: _Victims([_Victim(uid) for uid in uids]) for node, uids in amended.items()}


def _body(kind: type[T]) -> T:
    try:
        return msgspec.json.decode(flask.request.get_data(), type=kind)
    except _UNREADABLE as error:
        problem = f"the body is not what a kube-scheduler with nodeCacheCapable sends: {error}"
        raise exceptions.BadRequest(problem) from error


def _reply(body: object, status: int = 200) -> flask.Response:
    return flask.Response(msgspec.json.encode(body), status, content_type="application/json")


def _error(error: exceptions.HTTPException) -> flask.Response:
    return _reply({"Error": error.description}, error.code or 500)
