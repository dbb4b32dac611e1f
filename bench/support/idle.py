"""The baselines: a Flask extender and a Flask webhook that decide nothing, on our server, as Flask routes."""

import pathlib
import random
import sys
from wsgiref.types import WSGIApplication

import click
import flask
import msgspec

from certs import rotation
from gpuslice.api import objects
from gpuslice.k8s import kube
from gpuslice.server import addresses, wsgi


def _reply(body: object) -> flask.Response:
    return flask.Response(msgspec.json.encode(body), content_type="application/json")


def create_app(api: kube.Client | None) -> WSGIApplication:
    app = flask.Flask(__name__)

    @app.post("/filter")
    def keep_one() -> flask.Response:
        return _reply(
            {"NodeNames": [random.choice(msgspec.json.decode(flask.request.get_data())["NodeNames"])]}
        )

    @app.post("/bind")
    def bind() -> flask.Response:
        asked = msgspec.json.decode(flask.request.get_data())
        assert api is not None
        api.bind(
            objects.Metadata(asked["PodName"], asked["PodNamespace"], asked["PodUID"]), asked["Node"], {}
        )
        return _reply({})

    @app.post("/mutate")
    def allow() -> flask.Response:
        response = {"uid": msgspec.json.decode(flask.request.get_data())["request"]["uid"], "allowed": True}
        return _reply({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})

    return app


def command_line(port: int, *options: str | pathlib.Path) -> list[str]:
    return [sys.executable, "-m", "bench.support.idle", str(port), *map(str, options)]


@click.command()
@click.argument("port", type=int)
@click.option("--kubeconfig")
@click.option("--tls-dir", type=pathlib.Path)
def main(port: int, kubeconfig: str | None, tls_dir: pathlib.Path | None) -> None:
    tls = rotation.Rotation(tls_dir).gunicorn_settings() if tls_dir else {}
    api = kube.connect(kubeconfig) if kubeconfig else None
    wsgi.serve(lambda: create_app(api), addresses.Address("127.0.0.1", port), **tls)


if __name__ == "__main__":
    main()
