"""`gpuslice doctor`"""

import pathlib
import sys

import click

from cli import options
from gpuslice import names


@click.command("doctor")
@click.option("--namespace", "-n", default=names.NAMESPACE, metavar="NS", help="Where gpuslice is installed.")
@options.kubeconfig
@options.context
def command(namespace: str, kubeconfig: pathlib.Path | None, context: str | None) -> None:
    """Check an install, and say how to fix each fault.

    It changes nothing. A fault exits 1; otherwise, a check that could not be made exits 3.
    """
    from cli.checkup import gathering, report
    from gpuslice import kube

    if not namespace.strip():
        raise click.BadParameter(f"it is empty; the usual one is {names.NAMESPACE}", param_hint="--namespace")
    results = report.judge(gathering.gather(kube.connect(kubeconfig, context), namespace))
    click.echo("\n".join(report.lines(results)))
    sys.exit(report.exit_status(results))
