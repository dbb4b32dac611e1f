"""`gpuslice policy`"""

import json
import sys

import click

from cli.commands import explain


@click.group("policy")
def command() -> None:
    """Check policy files, without a cluster."""


@command.command("check")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
def check(files: tuple[str, ...]) -> None:
    """Check policies, and show how they are read.

    Each FILE holds bare policies, ConfigMaps or a List; - is standard input. The files are checked
    as one cluster's, so a name may be used once in all. A fault exits 1.
    """
    from gpuslice.text import yaml_reader
    from policies.codec import loader, printer

    accepted: list[loader.Located] = []
    failed = False
    for file in dict.fromkeys(files):
        try:
            found, warnings = loader.read(*explain.read_file(file))
            if not found:
                raise yaml_reader.DocumentError(
                    file, None, "it holds no policy; add one, or leave the file out"
                )
            loader.unique([*accepted, *found])
            for index in loader.card_indexes(found):
                raise index
        except (yaml_reader.DocumentError, click.ClickException) as error:
            click.echo(f"Error: {error}", err=True)
            failed = True
            continue
        accepted += found
        for located in found:
            title = f"{type(located.policy).__name__} {located.policy.name} is valid"
            click.echo("\n  ".join([title, *printer.fields(located.policy)]))
        for warning in warnings:
            click.echo(f"Warning: {warning}", err=True)
    if failed:
        sys.exit(1)


@command.command("schema")
def schema() -> None:
    """Print the JSON Schema of policies, for editors."""
    from policies.codec import json_schema

    click.echo(json.dumps(json_schema.json_schema(), indent=2))
