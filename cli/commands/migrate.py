"""`gpuslice migrate`"""

import json
import pathlib

import click

from cli.cluster import connect


@click.group("migrate")
def command() -> None:
    """Plan a move from HAMi, NVIDIA's plugin or another tool."""


@command.command("plan")
@connect.cluster_options
@click.option("-o", "--output", type=click.Choice(["text", "json"]), default="text")
def make_plan(
    kubeconfig: pathlib.Path | None, context: str | None, gpuslice_namespace: str, output: str
) -> None:
    """Read the cluster, and print the steps of the move and of the way back.

    It changes nothing, and gpuslice need not be installed yet.
    """
    from cli.migration import plan, printer
    from gpuslice.k8s import kube

    found = plan.make(kube.connect(kubeconfig, context), gpuslice_namespace)
    click.echo(
        json.dumps(printer.as_json(found), indent=2) if output == "json" else "\n".join(printer.lines(found))
    )
