"""The scheduler's extender protocol over HTTP."""

import functools
import logging
import time
from collections.abc import Callable
from typing import TypeVar

import flask
import msgspec
import prometheus_client
from werkzeug import exceptions

from extender.allocator import messages
from extender.framework import pod_requests
from extender.scheduler import cycle
from extender.serve import main, metrics
from gpuslice.api import objects
from gpuslice.k8s import kube
from gpuslice.server import logs

T = TypeVar("T")
_Route = Callable[[], flask.Response]

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 16 * 2**20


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

    # The scheduler ignores readiness, so each route checks for itself that the ledger has caught up.
    @app.post("/filter")
    @_timed(metrics.FILTER)
    def filter_nodes() -> flask.Response:
        asked = _body(_Candidates)
        if reason := _cannot_judge(extender, asked.pod):
            return _reply({"Error": reason})
        verdict = extender.scheduler.filter(asked.pod, asked.node_names, time.monotonic())
        if not verdict.nodes:
            extender.preemptor.consider(asked.pod, asked.node_names)
        told = verdict.refused
        if told and flask.request.args.get("detail") == "true":
            told = told | _explained(extender.scheduler, asked.pod, told)
        refused = {node: f"gpuslice: {why}" for node, why in told.items()}
        return _reply({"NodeNames": verdict.nodes, "FailedAndUnresolvableNodes": refused})

    @app.post("/prioritize")
    @_timed(metrics.PRIORITIZE)
    def prioritize() -> flask.Response:
        asked = _body(_Candidates)
        if reason := _cannot_judge(extender, asked.pod):
            raise exceptions.ServiceUnavailable(reason)
        scores = extender.scheduler.prioritize(asked.pod, asked.node_names)
        return _reply([{"Host": node, "Score": n} for node, n in zip(asked.node_names, scores, strict=True)])

    @app.post("/bind")
    def bind() -> flask.Response:
        start = time.perf_counter()
        problem = _bind(extender, _body(_Binding))
        (metrics.NOT_BOUND if problem else metrics.BOUND).observe(time.perf_counter() - start)
        return _reply({"Error": problem} if problem else {})

    @app.post("/preempt")
    def preempt() -> flask.Response:
        return _reply({"NodeNameToMetaVictims": _amended(extender, _body(_Preemption))})

    app.register_error_handler(exceptions.HTTPException, _error)
    return app


def _timed(histogram: prometheus_client.Histogram) -> Callable[[_Route], _Route]:
    def wrap(route: _Route) -> _Route:
        @functools.wraps(route)
        def timed() -> flask.Response:
            start = time.perf_counter()
            try:
                return route()
            finally:
                histogram.observe(time.perf_counter() - start)

        return timed

    return wrap


def _cannot_judge(extender: main.Service, pod: objects.Pod) -> str | None:
    """Why this pod cannot be judged now, or None. Fetches what its policy needs before the lock is taken."""
    if reason := extender.behind():
        return reason
    try:
        pod_requests.policy_of(pod, extender.scheduler.planner.policies())
    except pod_requests.Unplaceable:
        return extender.fetch_namespace(pod.metadata.namespace)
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


def _explained(scheduler: cycle.Scheduler, pod: objects.Pod, refused: dict[str, str]) -> dict[str, str]:
    with scheduler.lock, scheduler.nominations.usable_by(pod.metadata.uid):
        told = messages.short_form(scheduler.planner, pod, refused)
    text = next(iter((told or refused).values()))
    if scheduler.waiting.is_news(pod.metadata.uid, text):
        log.info("waits: %s", text, extra=logs.about(pod))
    return told


def _amended(extender: main.Service, asked: _Preemption) -> dict[str, _Victims]:
    if reason := _cannot_judge(extender, asked.pod):
        raise exceptions.ServiceUnavailable(reason)
    # The scheduler deletes its victims without asking the budgets, so a node that would break one is out.
    proposed = {
        node: [each.uid for each in victims.pods]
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
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        problem = f"the body is not what a kube-scheduler with nodeCacheCapable sends: {error}"
        raise exceptions.BadRequest(problem) from error


def _reply(body: object, status: int = 200) -> flask.Response:
    return flask.Response(msgspec.json.encode(body), status, content_type="application/json")


def _error(error: exceptions.HTTPException) -> flask.Response:
    return _reply({"Error": error.description}, error.code or 500)
