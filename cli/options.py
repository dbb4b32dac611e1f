"""Options that mean the same in every command that has them."""

import pathlib
from collections.abc import Callable
from typing import Any

import click

from gpuslice.api import names
from gpuslice.server import addresses

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def _to_address(_context: click.Context, _option: click.Parameter, text: str) -> addresses.Address:
    try:
        return addresses.parse(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from error


def address(flag: str, *, default: str, help: str) -> Decorator:
    """An option whose value is an `addresses.Address`."""
    return click.option(flag, default=default, metavar="HOST:PORT", callback=_to_address, help=help)


def _to_seconds(_context: click.Context, _option: click.Parameter, text: str | None) -> int | None:
    from gpuslice.text import units

    try:
        seconds = None if text is None else units.parse_seconds(text)
    except units.QuantityError as error:
        raise click.BadParameter(str(error)) from error
    if seconds is not None and not 0 < seconds < 2**31:
        raise click.BadParameter(f"{text!r} is out of range; write one such as 30s or 2h")
    return seconds


def duration(flag: str, name: str, *, default: str | None, help: str) -> Decorator:
    """An option whose value is in seconds."""
    return click.option(flag, name, default=default, metavar="TIME", callback=_to_seconds, help=help)


def health_listen(*, default: str) -> Decorator:
    return address("--health-listen", default=default, help="Where to serve /healthz and /readyz.")


kubeconfig = click.option(
    "--kubeconfig",
    type=click.Path(dir_okay=False, path_type=pathlib.Path),
    help="Without it: KUBECONFIG, the user's kubeconfig, or the pod's service account.",
)
context = click.option("--context", metavar="NAME", help="Without it: the kubeconfig's current context.")
namespace = click.option(
    "--namespace", default=names.NAMESPACE, metavar="NS", help="The namespace of the policy ConfigMaps."
)


claims = click.option("--claims", is_flag=True, help="Serve ResourceClaims of the DeviceClass gpuslice.io.")


def pod_name(text: str) -> str:
    """`web` or, as kubectl prints it, `pod/web`."""
    kind, _, name = text.rpartition("/")
    if kind not in ("", "po", "pod", "pods") or not name.strip():
        fix = f"write `{name} -n {kind}` if that is its namespace" if kind and name else "give its name"
        raise click.BadParameter(f"{text!r} is not a pod; {fix}", param_hint="POD")
    return name
