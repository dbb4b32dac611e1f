"""The options that `nodes`, `pods` and `top` share with kubectl."""

import pathlib
from collections.abc import Callable
from typing import Any, NamedTuple

import click

from cli.cluster import completion, connect


class Asked(NamedTuple):
    namespace: str | None
    all_namespaces: bool
    selector: str
    output: str | None
    watch: bool
    no_headers: bool
    kubeconfig: pathlib.Path | None
    context: str | None
    gpuslice_namespace: str


_OPTIONS = (
    click.option(
        "--namespace",
        "-n",
        metavar="NS",
        shell_complete=completion.namespaces,
        help="Whose pods to show. Without it: the context's.",
    ),
    click.option("--all-namespaces", "-A", is_flag=True, help="Show the pods of every namespace."),
    click.option(
        "--selector", "-l", default="", metavar="LABELS", help="Only what has these labels: a=b,c!=d."
    ),
    click.option("--output", "-o", type=click.Choice(["wide", "json", "yaml"]), help="Without it: a table."),
    click.option("--watch", "-w", is_flag=True, help="Keep showing changes."),
    click.option("--no-headers", is_flag=True, help="Leave out the header and the totals."),
    connect.cluster_options,
)


def options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the fields of `Asked`."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command
