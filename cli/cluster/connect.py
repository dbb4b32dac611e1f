"""kubectl's options for choosing a cluster and a namespace."""

import pathlib
from collections.abc import Callable
from typing import Any

import click

from cli import options
from gpuslice.api import names

_OPTIONS = (
    options.kubeconfig,
    options.context,
    click.option(
        "--gpuslice-namespace",
        default=names.NAMESPACE,
        envvar="GPUSLICE_NAMESPACE",
        metavar="NS",
        help="Where gpuslice is installed.",
    ),
)


def cluster_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds `kubeconfig`, `context` and `gpuslice_namespace`."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def namespace(chosen: str | None, kubeconfig: pathlib.Path | None, context: str | None) -> str:
    """The one given with -n, or else the context's."""
    from gpuslice.k8s import kube

    return chosen or kube.default_namespace(kubeconfig, context)
