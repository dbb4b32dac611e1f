"""`gpuslice doctor`"""

import pathlib
import sys

import click

from cli import options
from cli.checks import facts
from gpuslice.api import names


@click.command("doctor")
@click.option("--namespace", "-n", default=names.NAMESPACE, metavar="NS", help="Where gpuslice is installed.")
@click.option("--probe", is_flag=True, help="Also prove on each kind of GPU node that a pod gets its card.")
@click.option(
    "--probe-namespace",
    default=facts.PROBE_NAMESPACE,
    metavar="NS",
    help="A user's namespace, for the dry-run pod and the pods of --probe.",
)
@options.duration("--timeout", "timeout", default="2m", help="How long to wait for each pod of --probe.")
@click.option("--report-to", hidden=True, type=click.Path(path_type=pathlib.Path))  # what those pods run
@options.kubeconfig
@options.context
def command(
    namespace: str,
    kubeconfig: pathlib.Path | None,
    context: str | None,
    probe: bool = False,
    probe_namespace: str = facts.PROBE_NAMESPACE,
    timeout: int = 120,
    report_to: pathlib.Path | None = None,
) -> None:
    """Check an install, and say how to fix each fault.

    Without --probe it changes nothing. A fault exits 1; otherwise, a check that could not be made exits 3.
    """
    if report_to:
        import msgspec

        from cli.checks import probe_container

        report_to.write_bytes(msgspec.json.encode(probe_container.inspect()))
        return

    from cli.checks import collect, probe_runner, report
    from gpuslice.k8s import kube

    if not namespace.strip():
        raise click.BadParameter(f"it is empty; the usual one is {names.NAMESPACE}", param_hint="--namespace")
    if not probe_namespace.strip() or (probe and probe_namespace == namespace):
        problem = f"{probe_namespace!r} is not a user's namespace; name one in which users run GPU pods"
        raise click.BadParameter(problem, param_hint="--probe-namespace")
    api = kube.connect(kubeconfig, context)
    known = collect.gather(api, namespace, probe_namespace)
    checks = {"probe": lambda known: probe_runner.probe(api, known, timeout)} if probe else {}
    results = report.run_checks(known, report.CHECKS | checks)
    click.echo("\n".join(report.lines(results)))
    sys.exit(report.exit_status(results))
