"""The webhook's routes. All that Flask does is carry bytes to `reviews` and back."""

import time
from collections.abc import Callable, Mapping

import flask
import prometheus_client
from werkzeug import exceptions

from policies.api import policy_set
from webhook.mutate import attach_pods
from webhook.serve import card_cache, metrics, reviews

PATH = "/mutate"
POLICY_PATH = "/validate-policy"


def create(
    current_policies: Callable[[], policy_set.PolicySet],
    catalog: card_cache.Catalog | None = None,
    check_policy: reviews.Check | None = None,
    runtime_class: str | None = None,
    note: reviews.Note | None = None,
    attaching: attach_pods.Setup | None = None,
) -> flask.Flask:
    app = flask.Flask(__name__, static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = reviews.MAX_BYTES

    @app.post(PATH)
    def mutate() -> flask.Response:
        return _respond(
            lambda body: reviews.answer(body, current_policies(), catalog, runtime_class, note, attaching),
            metrics.MUTATE,
        )

    if check_policy:

        @app.post(POLICY_PATH)
        def validate_policy() -> flask.Response:
            return _respond(lambda body: reviews.answer_edit(body, check_policy), metrics.VALIDATE_POLICY)

    return app


def _respond(
    answer_to: Callable[[bytes], bytes], timers: Mapping[str, prometheus_client.Histogram]
) -> flask.Response:
    start = time.perf_counter()
    try:
        answer = answer_to(flask.request.get_data(cache=False))
    except exceptions.RequestEntityTooLarge:
        answer = reviews.reject(f"the review is larger than the limit of {reviews.MAX_BYTES >> 20} MiB")
    timers[reviews.outcome(answer)].observe(time.perf_counter() - start)
    return flask.Response(answer, content_type="application/json")
