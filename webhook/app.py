"""The webhook's one route. All that Flask does is carry bytes to `reviews` and back."""

from collections.abc import Callable

import flask
from werkzeug import exceptions

from policies import policyset
from webhook import catalogs, reviews

PATH = "/mutate"


def create(
    current_policies: Callable[[], policyset.PolicySet], catalog: catalogs.Catalog | None = None
) -> flask.Flask:
    app = flask.Flask(__name__, static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = reviews.MAX_BYTES

    @app.post(PATH)
    def mutate() -> flask.Response:
        try:
            answer = reviews.answer(flask.request.get_data(cache=False), current_policies(), catalog)
        except exceptions.RequestEntityTooLarge:
            answer = reviews.reject(f"the review is larger than the limit of {reviews.MAX_BYTES >> 20} MiB")
        return flask.Response(answer, content_type="application/json")

    return app
