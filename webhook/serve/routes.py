"""The webhook's routes. All that Flask does is carry bytes to `reviews` and back."""

import functools
import time
from collections.abc import Callable, Mapping

import flask
import prometheus_client
from werkzeug import exceptions

from gpuslice.k8s import resource_quotas
from gpuslice.server import worker
from policies.api import policy_set
from webhook.mutate import attach_pods
from webhook.serve import card_cache, metrics, reviews

PATH = "/mutate"
POLICY_PATH = "/validate-policy"


def create(
    current_policies: Callable[[], policy_set.PolicySet],
    catalog: card_cache.CardCache | None = None,
    check_policy: reviews.Check | None = None,
    runtime_class: str | None = None,
    note: reviews.Note | None = None,
    attaching: attach_pods.Setup | None = None,
    block_scale_down: bool = False,
    migration: bool = False,
    quotas: resource_quotas.Quotas | None = None,
    claims: reviews.ReadClaim | None = None,
) -> flask.Flask:
    app = flask.Flask(__name__, static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = reviews.MAX_BYTES

    def mutator() -> reviews.Mutator:
        return reviews.Mutator(
            current_policies(),
            catalog,
            runtime_class,
            note,
            attaching,
            block_scale_down,
            migration,
            quotas,
            claims,
        )

    @app.post(PATH)
    def mutate() -> flask.Response:
        return _respond(mutator(), metrics.MUTATE)

    app.extensions[worker.PLAIN_HANDLERS] = {
        PATH: lambda body, _: _answer(lambda: body, mutator(), metrics.MUTATE)
    }

    if check_policy:

        @app.post(POLICY_PATH)
        def validate_policy() -> flask.Response:
            return _respond(
                functools.partial(reviews.validate_policies, check_policy, cards=catalog),
                metrics.VALIDATE_POLICY,
            )

    return app


def _respond(reviewer: reviews.Reviewer, timers: Mapping[str, prometheus_client.Histogram]) -> flask.Response:
    answer = _answer(lambda: flask.request.get_data(cache=False), reviewer, timers)
    return flask.Response(answer, content_type="application/json")


def _answer(
    read: Callable[[], bytes], reviewer: reviews.Reviewer, timers: Mapping[str, prometheus_client.Histogram]
) -> bytes:
    start = time.perf_counter()
    try:
        verdict = reviews.review(read(), reviewer)
    except exceptions.RequestEntityTooLarge:
        verdict = reviews.refused(f"the review is larger than the limit of {reviews.MAX_BYTES >> 20} MiB")
    answer = reviews.encode(verdict)
    timers[reviews.outcome_of(verdict)].observe(time.perf_counter() - start)
    return answer
