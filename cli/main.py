"""The `gpuslice` command. Each subcommand is the `command` of a module, loaded when it is named."""

import importlib
import re

import click

from gpuslice import errors

_FOR_PEOPLE = (
    "attach",
    "cordon",
    "defrag",
    "detach",
    "doctor",
    "drain",
    "explain",
    "kueue-config",
    "migrate",
    "nodes",
    "pods",
    "policy",
    "queues",
    "report",
    "resize",
    "simulate",
    "top",
    "ui",
    "uncordon",
    "why",
)
_FOR_PODS = ("agent", "extender", "hold", "mps", "webhook")
_MODULES = {name: f"cli.commands.{name.replace('-', '_')}" for name in _FOR_PEOPLE}
_MODULES |= {name: f"cli.components.{name}" for name in _FOR_PODS}
_SHORT_WITH_EQUALS = re.compile(r"^(-[nolc])=(?=.)")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        command: click.Command = importlib.import_module(_MODULES[cmd_name]).command
        command.name = cmd_name
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        """kubectl reads `-n=team` as `-n team`, where click would see the namespace `=team`."""
        name, command, rest = super().resolve_command(ctx, args)
        return name, command, [_SHORT_WITH_EQUALS.sub(r"\1", word) for word in rest]

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly when the reader, such as `head`, has had enough
        except (errors.UserError, OSError) as error:
            raise click.ClickException(" ".join(str(error).splitlines())) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="gpuslice", message="gpuslice %(version)s")
def main() -> None:
    """GPU sharing for Kubernetes: a container gets exactly its share of exactly its card."""
