"""`gpuslice report`"""

import re
import sys

import click

from cli import options

_BY = re.compile(r"namespace|queue|label:([a-z0-9.-]+/)?[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?", re.ASCII)


def _checked(_context: click.Context, _option: click.Parameter, by: str) -> str:
    if not _BY.fullmatch(by):
        raise click.BadParameter(f"{by!r} is not namespace, queue or a label's key, as in label:team")
    return by


@click.command("report")
@options.duration("--since", "since", default="7d", help="How far back to look.")
@click.option(
    "--by",
    default="namespace",
    metavar="namespace|queue|label:KEY",
    callback=_checked,
    help="What to add up card-hours by. KEY is a label of the pods.",
)
@click.option(
    "--output", "-o", type=click.Choice(["table", "csv", "json"]), default="table", help="The format."
)
@click.option(
    "--prometheus",
    "url",
    required=True,
    metavar="URL",
    envvar="GPUSLICE_PROMETHEUS",
    show_envvar=True,
    help="The Prometheus that has gpuslice's recording rules, such as http://localhost:9090.",
)
def command(since: int, by: str, output: str, url: str) -> None:
    """Show card-hours granted and used, and each workload's peak against its request."""
    from cli.printers import text
    from cli.report import history, printer, prometheus

    report = history.read(prometheus.Client(url), since, by)
    encoding = sys.stdout.encoding or "ascii"
    click.echo(
        printer.FORMATS[output](report).encode(encoding, "backslashreplace").decode(encoding), nl=False
    )
    for warning in report.warnings:
        click.echo(f"Warning: {text.plain(warning)}", err=True)
